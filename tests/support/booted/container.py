"""A machine under systemd-nspawn. It boots in seconds, and has version 1 cgroups and a network with no way out."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path
from uuid import uuid4

from reconciler.sandbox.wait import until
from tests.support.booted import disks
from tests.support.sandbox import cgroups

# No mount is seen outside. Docker cannot put its overlays on one, so its folder is beside the root.
_BOOT = """
set -e
while read -r cgroup; do echo $$ >"$cgroup/cgroup.procs"; done <cgroups
mount -t tmpfs run /run
umount --quiet /sys/fs/cgroup/unified || true
mount -t overlay -o "lowerdir=$0,upperdir=changes,workdir=work" overlay root
exec systemd-nspawn --directory=root --machine=host --boot --private-network --register=no --keep-unit \
    --resolv-conf=off --timezone=off --link-journal=no --console=read-only --bind="$PWD/docker:/var/lib/docker" \
    --capability=CAP_IPC_LOCK --system-call-filter='keyctl add_key bpf'
"""
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


class Container:
    """Files that are put in `changes` before the first boot are on its disk."""

    NEEDS = ("root", "systemd-nspawn", "debootstrap", "nsenter", "unshare", "setpriv")
    slowness = 1  # A factor for every timeout.

    def __init__(self, folder):
        self.folder = Path(folder)
        self.changes = self.folder / "changes"
        self._base, self._nspawn, self._init = disks.container_root(), None, None
        for name in ("changes", "work", "root", "docker"):
            (self.folder / name).mkdir(parents=True)
        self._cgroups = [own / f"reconciler-test-{uuid4().hex}" for own in cgroups.hierarchies().values()]
        (self.folder / cgroups.CGROUP_LIST).write_text("".join(f"{path}\n" for path in self._cgroups))

    @property
    def running(self):
        return self._nspawn is not None and self._nspawn.poll() is None

    def power_on(self):
        for folder in self._cgroups:
            cgroups.create(folder)
        argv = ["setpriv", "--pdeathsig=KILL", "unshare", "--mount", "sh", "-c", _BOOT, self._base]
        with (self.folder / "console.log").open("a") as log:
            self._nspawn = subprocess.Popen(
                argv, cwd=self.folder, env=_ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._init = until(self._find_init, "systemd to start", interval=0.05)

    def cut_power(self):
        """Also clears up after a shutdown."""
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._init or self._nspawn.pid, signal.SIGKILL)

        def ended():
            for folder in self._cgroups:
                cgroups.thaw(folder)
            return not self.running

        until(ended, "the container's processes to end", interval=0.05)
        self._init = None
        cgroups.remove(self.folder)

    close = cut_power

    def command(self, argv):
        """What runs `argv` inside, as root."""
        variables = [f"{name}={value}" for name, value in _ENVIRONMENT.items()]
        return ["nsenter", f"--target={self._init}", "--all", "env", "-i", *variables, *argv]

    def _find_init(self):
        assert self.running, f"it did not boot: {(self.folder / 'console.log').read_text()[-2000:]}"
        for procs in (path for top in self._cgroups for path in top.glob("payload/init.scope/cgroup.procs")):
            if pids := procs.read_text().split():
                return min(map(int, pids))
        return None
