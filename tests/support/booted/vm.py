"""A machine under qemu, with its own kernel and version 2 cgroups. It is emulated, so a boot takes minutes."""

import shlex
import subprocess
from pathlib import Path

from reconciler.sandbox.ports import Ports
from tests.support.booted import disks

_PACK = """
mount -t overlay -o "lowerdir=$0,upperdir=changes,workdir=work" overlay root && mkfs.ext4 -q -d root disk.img 6G
"""
_KERNEL_ARGUMENTS = "root=/dev/vda rw console=ttyS0 net.ifnames=0 apparmor=0 mitigations=off quiet"


class VirtualMachine:
    """It has the methods of `Container`. Its only connection is SSH, from a port on loopback."""

    NEEDS = ("root", "qemu-system-x86_64", "debootstrap", "mkfs.ext4", "ssh", "ssh-keygen", "unshare", "setpriv")
    slowness = 8

    def __init__(self, folder):
        self.folder = Path(folder)
        self.changes = self.folder / "changes"
        self._base, self._qemu, self._ports = disks.vm_root(), None, Ports()
        self._port = self._ports.one()
        for name in ("changes/root/.ssh", "work", "root"):
            (self.folder / name).mkdir(parents=True)
        disks.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / "key")
        (self.folder / "key.pub").rename(self.changes / "root/.ssh/authorized_keys")

    @property
    def running(self):
        return self._qemu is not None and self._qemu.poll() is None

    def power_on(self):
        if not (self.folder / "disk.img").exists():
            disks.run("unshare", "--mount", "sh", "-c", _PACK, self._base, cwd=self.folder)
        [kernel], [initrd] = (self._base.glob(f"boot/{name}-*") for name in ("vmlinuz", "initrd.img"))
        argv = [
            *("setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", "-accel", "tcg", "-smp", "2", "-m", "3G"),
            *("-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"),
            *("-kernel", kernel, "-initrd", initrd, "-append", _KERNEL_ARGUMENTS),
            *("-drive", "file=disk.img,format=raw,if=virtio,cache=unsafe", "-device", "virtio-rng-pci"),
            *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{self._port}-:22"),
        ]
        with (self.folder / "console.log").open("a") as log:
            self._qemu = subprocess.Popen(argv, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def cut_power(self):
        """As with a reset, all that the guest had not yet written to its disk is lost."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()

    def close(self):
        self.cut_power()
        self._ports.close()
        (self.folder / "disk.img").unlink(missing_ok=True)

    def command(self, argv):
        options = [
            *("BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none", "ConnectTimeout=20", "LogLevel=ERROR"),
            *("StrictHostKeyChecking=accept-new", f"UserKnownHostsFile={self.folder}/known_hosts"),
            # A login takes seconds under emulation. The shared connection ends with qemu.
            *("ControlMaster=auto", f"ControlPath={self.folder}/ssh", "ControlPersist=60"),
            "KexAlgorithms=curve25519-sha256",
        ]
        ssh = ["ssh", "-F", "none", "-i", self.folder / "key", "-p", str(self._port), *(f"-o{o}" for o in options)]
        return [*ssh, "root@127.0.0.1", shlex.join(argv)]
