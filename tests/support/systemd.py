"""A machine with a real systemd, in namespaces of its own. Nothing is installed on the host that runs the tests.

The manager is a user manager, as PID 1 is taken: it honours ordering, ExecStop, sandboxing and `is-system-running`,
and `systemctl exit` is its power-off. The machine shares the host's loopback and /tmp. Its /etc, /opt, /usr and
/var/lib are overlays that survive a reboot, and this checkout is installed in /opt/consul-reconciler.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import uuid
from pathlib import Path

import pytest

import reconciler

PROGRAM = "/opt/consul-reconciler/bin/consul-reconciler"
CONFIG = "/etc/consul-reconciler/config.toml"
DAEMON, HOOKS, DRAIN = (f"consul-reconciler{part}.service" for part in ("", "-hooks", "-drain"))
HOOKS_ORDER, DAEMON_ORDER = (f"consul-reconciler-{part}-order.target" for part in ("hooks", "daemon"))

_ENVIRONMENT = {"PATH": "/opt/consul-reconciler/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8", "HOME": "/root"}
_USER_UNITS = Path("/usr/lib/systemd/user")
_BORROWED = [f"{name}.target" for name in ("basic", "shutdown", "exit", "sockets", "timers", "paths")]
_LEGACY = Path("/sys/fs/cgroup/systemd")
_CGROUPS = _LEGACY if _LEGACY.is_dir() else Path("/sys/fs/cgroup")
_PYTHON = f"python3.{sys.version_info.minor}"
_PATIENCE = 120
_POSSIBLE = os.geteuid() == 0 and _USER_UNITS.is_dir() and os.access(_CGROUPS / "cgroup.procs", os.W_OK)

needs_systemd = pytest.mark.skipif(
    not _POSSIBLE and os.environ.get("CI", "").lower() not in ("true", "1"),  # CI must run them.
    reason="a real systemd needs root, the systemd package and a writable cgroup hierarchy",
)


class Machine:
    """As a context manager it boots, and has its power cut at the end."""

    def __init__(self, disk, *, private_network=False):
        self.disk = Path(disk)
        self._namespaces = ["--mount", "--pid", "--cgroup", "--ipc", *(["--net"] if private_network else [])]
        self._cgroup = _CGROUPS / f"reconciler-test-{uuid.uuid4().hex}"
        self._unshare = self._init = None
        self._format_disk()

    def __enter__(self):
        try:
            self.boot()
        except BaseException:
            self.cut_power()
            raise
        return self

    def __exit__(self, *exception):
        self.cut_power()
        print(self.logs())  # pytest shows it if the test failed.

    def boot(self, *, wait=True):
        """With a new boot ID. Returns once every enabled unit has started, unless `wait` is false."""
        (self.disk / "boot_id").write_text(f"{uuid.uuid4()}\n")
        self._cgroup.mkdir()
        enter = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self._cgroup, "setpriv", "--pdeathsig=KILL"]
        unshare = ["unshare", *self._namespaces, "--kill-child", "--mount-proc"]
        mounts = [Path(reconciler.__file__).parents[1], sysconfig.get_path("purelib"), sys.base_prefix]
        init = ["sh", Path(__file__).with_name("systemd_init.sh"), self.disk]
        with (self.disk / "log/systemd.log").open("a") as log:
            self._unshare = subprocess.Popen(
                [*enter, *unshare, *init, "legacy" if _CGROUPS == _LEGACY else "unified", *mounts],
                env=_ENVIRONMENT,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._wait(self._manager_is_up, "systemd to start")
        self.path("/run/manager/systemd/notify").chmod(0o666)  # For units with User=.
        if "--net" in self._namespaces:
            self.run("ip", "link", "set", "lo", "up")
        self.systemctl("start", *([] if wait else ["--no-block"]), "multi-user.target")

    def power_off(self):
        """An orderly shutdown. Whatever outlives it is killed, as on a real machine."""
        self.systemctl("--no-block", "start", "--job-mode=replace-irreversibly", "exit.target", check=False)
        self._wait(lambda: self._unshare.poll() is not None, "the machine to power off")
        self.cut_power()

    def cut_power(self):
        if self._unshare and self._unshare.poll() is None:
            # The kernel kills a PID namespace with its first process, and `unshare` returns once it is empty.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._init or self._unshare.pid, signal.SIGKILL)
            self._unshare.wait(_PATIENCE)
        self._unshare = self._init = None
        self._wait(self._remove_cgroup, "the machine's processes to end")

    def run(self, *argv, check=True, timeout=_PATIENCE, env=None):
        """As root, inside. `consul-reconciler` is on the PATH."""
        done = subprocess.run(
            ["nsenter", f"--target={self._init}", *self._namespaces, "--", *map(str, argv)],
            env=_ENVIRONMENT | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        assert not check or done.returncode == 0, f"{argv} exited {done.returncode}: {done.stdout}{done.stderr}"
        return done

    def systemctl(self, *arguments, check=True):
        return self.run("systemctl", *arguments, check=check).stdout.strip()

    def show(self, unit, name):
        return self.systemctl("show", "--value", f"--property={name}", unit)

    def path(self, inside):
        """How the test reaches a path of the running machine."""
        assert self._init, "the machine is off"
        return Path(f"/proc/{self._init}/root") / str(inside).lstrip("/")

    def write(self, inside, text, mode=0o644):
        path = self.path(inside)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)

    def add_unit(self, name, text, *, enable=False):
        """A unit, or a drop-in such as `x.service.d/test.conf`."""
        self.write(f"/etc/systemd/system/{name}", text)
        if enable:
            self.enable(name)
        self.systemctl("daemon-reload")

    def enable(self, unit):
        """A user manager's own `enable` writes to another folder."""
        link = self.path("/etc/systemd/system/multi-user.target.wants") / unit
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(f"/etc/systemd/system/{unit}")

    def install_units(self, *arguments, config):
        """The shipped units, not yet started. `config` must name the test's own agents."""
        done = self.run(PROGRAM, "install-units", *arguments)
        self.path(CONFIG).write_text(config)
        return done

    def log(self, unit):
        """All that the unit printed, over every boot."""
        path = self.disk / f"log/{unit}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def logs(self):
        units = sorted(path.stem for path in (self.disk / "log").glob("*.log"))
        return "\n".join(f"--- {unit}\n{self.log(unit)[-5000:]}" for unit in units)

    def _format_disk(self):
        files = {f"base/{name}": (_USER_UNITS / name).read_text() for name in [*_BORROWED, "systemd-exit.service"]}
        files["base/default.target"] = "[Unit]\nRequires=basic.target\n"
        files["base/multi-user.target"] = "[Unit]\nRequires=basic.target\n"
        # There is no journal.
        files["base/service.d/log.conf"] = "[Service]\nStandardOutput=append:/var/log/%n.log\nStandardError=inherit\n"

        # A virtual environment that an unprivileged unit can reach, wherever the tests' own lies.
        venv = "opt/consul-reconciler"
        home = "/usr/bin" if shutil.which(_PYTHON, path="/usr/bin") else "/run/test/interpreter/bin"
        files[f"{venv}/pyvenv.cfg"] = f"home = {home}\ninclude-system-site-packages = false\n"
        files[f"{venv}/lib/{_PYTHON}/site-packages/test.pth"] = "/run/test/checkout\n/run/test/libraries\n"
        files[PROGRAM[1:]] = f"#!/{venv}/bin/python\nfrom reconciler.cli.main import main\nraise SystemExit(main())\n"
        for name, text in files.items():
            (self.disk / name).parent.mkdir(parents=True, exist_ok=True)
            (self.disk / name).write_text(text)
        (self.disk / PROGRAM[1:]).chmod(0o755)
        (self.disk / venv / "bin/python").symlink_to(f"{home}/{_PYTHON}")
        for name in ("units", "log"):
            (self.disk / name).mkdir()
        self.disk.chmod(0o755)

    def _manager_is_up(self):
        assert self._unshare.poll() is None, f"the machine did not boot: {self.log('systemd')}"
        for procs in self._cgroup.rglob("cgroup.procs") if not self._init else ():
            with contextlib.suppress(OSError):
                for pid in procs.read_text().split():
                    if f"\nPPid:\t{self._unshare.pid}\n" in Path(f"/proc/{pid}/status").read_text():
                        self._init = int(pid)
        if not (self._init and self.path("/run/manager/systemd/private").exists()):
            return False
        return self.systemctl("is-active", "default.target", check=False) == "active"

    def _remove_cgroup(self):
        with contextlib.suppress(OSError):
            for folder, _, _ in os.walk(self._cgroup, topdown=False):
                Path(folder).rmdir()
        return not self._cgroup.exists()

    def _wait(self, condition, what):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain for {what}\n{self.logs()}"
            time.sleep(0.05)
