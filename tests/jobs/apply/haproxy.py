"""The shipped HAProxy job under Docker on three clients, each with a daemon."""

import re
import shutil
import subprocess
import tarfile
from contextlib import closing

from tests.jobs.apply.edited_job import Operator, client_tokens
from tests.jobs.templates.traffic import get
from tests.support.cli import ROOT, Cli
from tests.support.needs import needs
from tests.support.sandbox.jobs import group, job, service
from tests.support.wait import eventually, retry_unless

PORT = 8080
SHIPPED = (ROOT / "deploy/nomad/haproxy.nomad.hcl").read_text()
SPEC = {"ID": "haproxy"}


class RootCli(Cli):
    """As `setup --templates` runs the daemon."""

    def _command(self, args):
        state = ["--state-dir", self.folder / "root-state"] if args[0] in {"run", "render"} else []
        return [self.python, "-P", "-m", "reconciler", *map(str, [*args, *state])]


def import_haproxy(host, archive):
    """No registry is reachable, so the image holds this machine's HAProxy."""
    needs("haproxy", "ldd")
    if not archive.exists():
        program = shutil.which("haproxy")
        libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True))
        with tarfile.open(archive, "w", dereference=True) as tar:
            for path in (program, *libraries):
                tar.add(path)
    image = re.search('image += "(.*)"', SHIPPED)[1]
    host.machine.docker.request("POST", f"/images/create?fromSrc=-&repo={image}", archive.read_bytes())


class Haproxy:
    """`stack` is an ExitStack. `edits` are pairs of old and new text for the shipped file."""

    def __init__(self, box, stack, *edits):
        self.box, self._stack, self.file = box, stack, box.folder / "haproxy.nomad.hcl"
        self.operator = Operator(box, lambda *args, **options: stack.enter_context(closing(Cli(*args, **options))))
        self.store, self._text, self._clis, self.daemons = "consul" if box.layout.consul else "nomad", SHIPPED, {}, {}
        if not box.layout.consul:
            edits = ((':= service "api"', ':= nomadService "api"'), ("consul {}", ""), *edits)
        for old, new in edits:
            assert old in self._text
            self._text = self._text.replace(old, new)
        for host in box.hosts:
            self.prepare(host)

    def prepare(self, host):
        import_haproxy(host, self.box.folder / "image.tar")
        self._clis[host.name] = self._stack.enter_context(closing(RootCli(self.box, host, env=client_tokens(self.box))))

    def start_daemon(self, host):
        flags = [] if self.box.layout.consul else ["--no-consul"]
        self.daemons[host.name] = self._clis[host.name].daemon("--templates", "--interval", "2s", *flags)

    def run_backends(self, count):
        backends = job("api", group(services=[service("api", Provider=self.store)], count=count), host="host1")
        return [allocation["ID"] for allocation in self.box.run_job(backends)]

    def write(self, version, more=""):
        """The file answers /version with that word."""
        route = f'http-request return status 200 content-type text/plain string "{version}" if {{ path /version }}'
        self.file.write_text(
            self._text.replace("default_backend api", f"{route}\n              {more}default_backend api")
        )
        return self.file

    def run(self, version):
        self.operator.nomad("job", "run", "-detach", self.write(version))
        self.serves(version)

    def apply(self, version, more=""):
        return self.operator.apply(self.write(version, more), "--yes")

    def versions(self):
        return [get(PORT, "/version", host.address)[1] for host in self.box.hosts]

    def serves(self, version):
        def it_does():
            retry_unless(set(self.versions()) == {version}, self.versions())
            status = {
                each["ClientStatus"] for each in self.box.nomad.allocations(SPEC) if each["DesiredStatus"] == "run"
            }
            return status == {"running"}

        eventually(it_does, f"every client to serve {version}", timeout=180)

    def allocations(self):
        """What a restart or a new allocation would change."""
        return {
            each["ID"]: each["TaskStates"]["haproxy"]["StartedAt"]
            for each in self.box.nomad.allocations(SPEC, "running")
        }
