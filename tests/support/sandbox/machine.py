"""The machine of a host with containers. It has its own namespaces, cgroups, address and Docker daemon."""

import contextlib
import itertools
import os
import shlex
import shutil
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from reconciler.sandbox import processes
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.wait import SandboxError, until
from tests.support.sandbox import cgroups, docker, namespaces
from tests.support.sandbox.api import Api
from tests.support.sandbox.network import Network

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ("--mount", "--net", "--uts", "--ipc", "--cgroup")
_TOOLS = ("ip", "nft", "nsenter", "unshare", "setpriv", "apt-get", "dpkg")


def lacking() -> list[str]:
    """What machines need and this system does not have."""
    found = {"root": os.geteuid() == 0, "cgroups of version 1": "freezer" in cgroups.hierarchies()}
    return [name for name, has in (found | {tool: shutil.which(tool) for tool in _TOOLS}).items() if not has]


class Machine:
    """`folder` is its disk, which outlasts a power cut."""

    def __init__(self, name: str, folder: Path, network: Network) -> None:
        self.name = name
        self.folder = folder
        self.address = network.new_address()
        self.boot_file = folder / "boot_id"
        self.log_file = folder / "machine.log"
        self._network = network
        cgroup = f"{folder.parent.name}-{name}"
        self._cgroups = {option: own / cgroup for option, own in cgroups.hierarchies().items()}
        self._init: subprocess.Popen[bytes] | None = None
        self._children: list[subprocess.Popen[Any]] = []
        self._boots = itertools.count()
        self._lock = threading.RLock()
        folder.mkdir()
        (folder / cgroups.CGROUP_LIST).write_text("".join(f"{path}\n" for path in self._cgroups.values()))

    @property
    def running(self) -> bool:
        return self._init is not None

    @property
    def pid(self) -> int:
        """Its PID 1, as seen from outside."""
        if not self._init:
            raise SandboxError(f"{self.name} is switched off")
        return self._init.pid

    @property
    def docker(self) -> Api:
        return Api(f"unix:///proc/{self.pid}/root{docker.SOCKET}")

    def boot(self, *, wait: bool = True) -> None:
        """Start PID 1 and Docker under a new boot ID, unless they run already."""
        with self._lock:
            if not self.running:
                self._start_init()
                self._network.attach(self.address, self.pid)
                self._start_docker()
        if wait:
            until(lambda: self.docker.request("GET", "/_ping"), f"{self.name}'s Docker", tolerate=(ApiError,))
            docker.import_images(self.docker)

    def _start_docker(self) -> None:
        argv = ["dockerd", f"--data-root={self.folder}/docker", f"--host=unix://{docker.SOCKET}"]
        with self.log_file.open("ab") as log:
            self._dockerd = self.popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)

    def restart_docker(self) -> None:
        """As `systemctl restart docker`: its containers stop."""
        self._dockerd.terminate()
        self._dockerd.wait(60)
        self._start_docker()
        self.boot()

    def _start_init(self) -> None:
        self.boot_file.unlink(missing_ok=True)
        self.boot_file.write_text(f"{uuid4()}\n")
        for folder in self._cgroups.values():
            cgroups.create(folder)
        script = [Path(__file__).with_name("boot.sh"), self.name, self.boot_file, docker.programs(), next(self._boots)]
        with self.log_file.open("ab") as log, namespaces.entered("pid"):
            self._init = subprocess.Popen(
                self._in_cgroups(["unshare", *_NAMESPACES, "sh", *map(str, script), *self._cgroups]),
                env=self.environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        assert self._init.stdout
        with self._init.stdout as output:
            if not output.readline():
                self.power_cut()
                raise SandboxError(f"{self.name} did not boot:\n{self.log_file.read_text()[-1000:]}")

    def power_cut(self) -> None:
        """Kill PID 1, and with it every process, mount and network rule of the machine."""
        with self._lock:
            init, self._init = self._init, None
            if not init:
                return
            init.kill()
            # PID 1 ends only once all the others are reaped, and some are children of this process.
            ending = [*self._children, init]
            self._children = []

            def ended() -> bool:
                cgroups.thaw(self._cgroups["freezer"])
                return None not in [process.poll() for process in ending]

            until(ended, f"{self.name}'s processes to end", interval=0.02)
            self._network.detach(self.address)
            cgroups.remove(self.folder)

    def unplug(self) -> None:
        """Cut the machine off from everything, the test included, until `plug_in` or its next boot."""
        self._network.set_plugged(self.address, False)

    def plug_in(self) -> None:
        self._network.set_plugged(self.address, True)

    def popen(self, argv: Sequence[str], **options: Any) -> "subprocess.Popen[Any]":
        """Start a program inside, as root. No wrapper stays in between: the PID and the signals are the program's."""
        options.setdefault("env", self.environment)
        with self._lock:
            enter = ["nsenter", f"--target={self.pid}", *_NAMESPACES, *argv]
            with namespaces.entered("pid", Path(f"/proc/{self.pid}/ns/pid")):
                process = subprocess.Popen(self._in_cgroups(enter), **options)
            self._children = [*(child for child in self._children if child.returncode is None), process]
        return process

    def argv(self, argv: Sequence[str]) -> list[str]:
        """A command that runs `argv` inside, for a caller that starts it by itself. It passes no signal on."""
        return self._in_cgroups(["nsenter", f"--target={self.pid}", "--pid", *_NAMESPACES, *argv])

    def run(self, *argv: str) -> str:
        """The output of a program run inside as root, such as `run("docker", "ps")`."""
        process = self.popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        output, errors = process.communicate(timeout=120)
        if process.returncode:
            raise SandboxError(f"`{shlex.join(argv)}` failed on {self.name}: {errors.strip()}")
        return str(output)

    def pids(self) -> set[int]:
        """Its processes, those in containers too, as seen from outside."""
        found: set[int] = set()
        for folder, _, _ in os.walk(self._cgroups["freezer"]):
            with contextlib.suppress(OSError):
                found.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
        return found

    @property
    def environment(self) -> dict[str, str]:
        """Only Go's tuning variables are inherited. Others, such as DOCKER_HOST, could point outside the machine."""
        tuning = {name: os.environ[name] for name in ("GOGC", "GOMAXPROCS") if name in os.environ}
        return tuning | {"PATH": PATH, processes.MARK: str(self.folder)}

    def _in_cgroups(self, argv: list[str]) -> list[str]:
        joins = [f"echo 0 >{shlex.quote(str(folder / 'tasks'))}" for folder in self._cgroups.values()]
        return ["/bin/sh", "-c", " && ".join([*joins, 'exec "$@"']), "sh", *argv]
