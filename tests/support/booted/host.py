"""A Debian host with Consul, Nomad, Docker, ACLs and mutual TLS, on a `Container` or a `VirtualMachine`."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from tests.support.booted import agents
from tests.support.booted.judge import Record
from tests.support.sandbox import docker
from tests.support.sandbox.jobs import SECOND, shaped_job
from tests.support.systemd import DAEMON, HOOKS
from tests.support.wait import eventually, retry_unless

SHAPES = ("exec", "docker_ports", "bridge")
_RESTART_AT_ONCE = {"Attempts": 50, "Delay": SECOND, "Interval": 600 * SECOND, "Mode": "delay"}
# A starved Nomad misses a CNI plugin that is slow to give its version. These replace the constraints that it would add.
_ANY_CNI = [
    {"LTarget": f"${{attr.plugins.cni.version.{plugin}}}", "Operand": "!=", "RTarget": "none"}
    for plugin in ("bridge", "firewall", "host-local", "loopback", "portmap")
]
_LINKS = {
    "etc/systemd/system/sysinit.target.wants/test-hardware.service": "../test-hardware.service",
    **{f"etc/alternatives/{name}": f"/usr/sbin/{name}-legacy" for name in ("iptables", "ip6tables")},
}


class BootedHost:
    """As a context manager it boots and starts the agents. The product is not installed until `install`."""

    def __init__(self, machine):
        self.machine = machine
        self.operator = agents.operator_environment()
        self.boot_id = ""
        self._services = 0
        self._lay_files()

    def __enter__(self):
        try:
            self.boot()
            self.run("test-install", docker.IMAGE, docker.PAUSE_IMAGE)
            token = self.operator["NOMAD_TOKEN"]
            self.eventually(lambda: self.succeeds("nomad", "acl", "bootstrap", "-", stdin=token), "Nomad's ACLs")
        except BaseException:
            print(self.logs())
            self.machine.close()
            raise
        return self

    def __exit__(self, *exception):
        self.machine.close()

    def boot(self):
        """Returns as soon as systemd answers."""
        self.machine.power_on()
        self.eventually(lambda: self.succeeds("systemctl", "is-active", "basic.target"), "the host to boot")
        self.boot_id = self.run("cat", "/proc/sys/kernel/random/boot_id").strip()

    def shut_down(self):
        self.run("systemctl", "reboot", check=False)
        self.eventually(lambda: not self.machine.running, "the host to go down")
        self.machine.cut_power()

    def cut_power(self):
        self.run("sync")  # What the test has set up must be on the disk.
        self.machine.cut_power()

    @contextmanager
    def slow(self, program):
        """At a boot inside this block, the unit of "docker" or "consul" is starting until the block ends."""
        self.write(hold := f"/etc/hold-{program}", "")
        try:
            yield
        finally:
            if self.machine.running:
                self.run("rm", hold)

    def run(self, *argv, stdin=b"", check=True):
        """The output of a command in the operator's root shell."""
        done = self._run(argv, stdin)
        assert not check or done.returncode == 0, f"{argv} exited {done.returncode}: {done.stdout}{done.stderr}"
        return done.stdout

    def succeeds(self, *argv, stdin=b""):
        return self._run(argv, stdin).returncode == 0

    def write(self, path, content):
        self.run("sh", "-c", 'mkdir -p "${0%/*}" && cat >"$0"', path, stdin=content)

    def show(self, unit, name="ActiveState"):
        return self.run("systemctl", "show", "--value", f"--property={name}", unit).strip()

    def journal(self, *filters, boot=None):
        """The entries of this boot, or of another, as journalctl's JSON."""
        chosen = (boot or self.boot_id).replace("-", "")
        lines = self.run("journalctl", "--output=json", "--all", f"--boot={chosen}", *filters).splitlines()
        return [json.loads(line) for line in lines]

    def logs(self):
        """For a failure's report."""
        if not self.machine.running:
            return (self.machine.folder / "console.log").read_text(errors="replace")[-5000:]
        units = ("nomad", "consul", "docker", "consul-reconciler*")
        return "\n".join(self.run("journalctl", "--lines=40", f"--unit={unit}", check=False) for unit in units)

    def install_package(self, deb):
        self.write("/root/package.deb", deb.read_bytes())
        self.run("dpkg", "--force-unsafe-io", "--install", "/root/package.deb")

    def install(self, deb, *setup_flags):
        """The manual's three commands."""
        self.install_package(deb)
        # A Nomad that started before Consul had a leader looks for it again later. Until then, `doctor` finds a fault.
        status = ("nomad", "node", "status", "-self", "-json")
        self.eventually(lambda: '"consul.version"' in self.run(*status, check=False), "Nomad to find Consul")
        self.run("consul-reconciler", "setup", "--yes", *setup_flags)
        self.run("systemctl", "start", HOOKS, DAEMON)

    def run_jobs(self, shapes=SHAPES):
        """Each job has a service with a check, and one without."""
        for shape in shapes:
            job = shaped_job(shape)
            [group] = job["TaskGroups"]
            group |= {"RestartPolicy": _RESTART_AT_ONCE, "Constraints": [*group["Constraints"], *_ANY_CNI]}
            self.run("nomad", "job", "run", "-detach", "-json", "-", stdin=json.dumps({"Job": job}))
        self._services += 2 * len(shapes)
        return self.wait_until_serving()

    def wait_until_serving(self):
        """Waits until every job answers and is offered, and the catalog has nothing else. Returns the entries."""

        def serving():
            now = self.record().of_boot(self.boot_id).samples[-1:]
            retry_unless(now and now[0].listed == now[0].offered == now[0].answering, now)
            retry_unless(len(now[0].listed) == self._services, now)
            return now[0].listed

        return self.eventually(serving, "the catalog to list just what answers")

    def record(self):
        return Record.parse(self.run("cat", "/var/log/witness.jsonl", check=False))

    def harmed(self):
        """The entries that have ever left the catalog while their services went on answering."""
        now = float(self.run("python3", "-ISc", "import time; print(time.monotonic())"))
        return self.record().harmed(now, grace=3 * self.machine.slowness)

    def eventually(self, probe, what):
        return eventually(probe, what, timeout=180 * self.machine.slowness, interval=self.machine.slowness / 2)

    def _run(self, argv, stdin):
        variables = [f"{name}={value}" for name, value in self.operator.items()]
        done = subprocess.run(
            self.machine.command(["env", *variables, *map(str, argv)]),
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            capture_output=True,
            timeout=180 * self.machine.slowness,
            check=False,
        )
        done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        return done

    def _lay_files(self):
        disk = self.machine.changes
        shutil.copytree(Path(__file__).with_name("files"), disk, dirs_exist_ok=True)
        for name, program in zip(("consul", "nomad"), agents.programs(), strict=True):
            shutil.copy(program, disk / "usr/local/bin" / name)
        files = agents.config_files(self.operator) | {
            "etc/test-witness.json": json.dumps(self.operator | {"interval": 0.25 * self.machine.slowness}),
            "etc/machine-id": f"{uuid4().hex}\n",
            "etc/hostname": "host\n",
            "etc/hosts": "127.0.0.1 localhost host\n",
            "etc/resolv.conf": "",
        }
        for name in (*files, *_LINKS):
            (disk / name).parent.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (disk / name).write_text(text)
        for name, target in _LINKS.items():
            (disk / name).symlink_to(target)
