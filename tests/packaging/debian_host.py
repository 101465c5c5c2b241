"""A minimal Debian with no Python, for commands that run to their end."""

import subprocess
from pathlib import Path

from tests.support.sandbox.debian import minimal_root

_ENTER = """
cd "$1" && mount -t overlay -o "lowerdir=$2,upperdir=changes,workdir=work,$3" overlay root && shift 3 &&
mount -t proc proc root/proc && mount --bind /dev/null root/dev/null && exec "$@"
"""
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


class DebianHost:
    """Every command has namespaces of its own, and what it writes lands in `changes`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.changes = self.folder / "changes"
        for name in ("changes", "work", "root"):
            (self.folder / name).mkdir(parents=True)

    def run(self, *argv, user="root", **options):
        """Inside the root folder. With a `user`, that is read-only."""
        return self.beside("chroot", f"--userspec={user}", "root", *argv, writable=user == "root", **options)

    def beside(self, *argv, network=False, writable=True, env=None, check=True):
        """Runs one of this machine's programs, which finds the root folder at `./root`."""
        unshare = ["unshare", "--mount", "--pid", "--kill-child", *([] if network else ["--net"])]
        enter = ["sh", "-c", _ENTER, "sh", self.folder, minimal_root(), "rw" if writable else "ro"]
        done = subprocess.run(
            [*unshare, *enter, *argv], env=_ENVIRONMENT | (env or {}), capture_output=True, text=True, check=False
        )
        assert not check or done.returncode == 0, f"{argv} exited {done.returncode}: {done.stdout}{done.stderr}"
        return done

    def write(self, path, content):
        file = self.changes / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.read_bytes() if isinstance(content, Path) else content.encode())
        return path

    def has(self, path):
        return self.run("sh", "-c", 'test -e "$0" || test -L "$0"', path, check=False).returncode == 0
