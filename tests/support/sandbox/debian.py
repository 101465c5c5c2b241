"""A minimal Debian, made once and kept in the cache."""

import shutil
import subprocess
from pathlib import Path

from reconciler.sandbox import binaries
from reconciler.sandbox.wait import SandboxError

SUITE = "bookworm"


def minimal_root() -> Path:
    """A root folder with dpkg and apt, and no Python. All tests share it: change only a copy or an overlay."""
    return binaries.cached(f"debian-{SUITE}", _bootstrap) / "root"


def _bootstrap(prefix: Path) -> None:
    root = prefix / "root"
    root.mkdir(parents=True)
    # In a mount namespace, so that an interrupted run leaves no /proc mounted in the cache.
    argv = ["unshare", "--mount", "debootstrap", "--variant=minbase", SUITE, root]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SandboxError(f"debootstrap failed: {(done.stdout + done.stderr)[-1000:]}")
    shutil.rmtree(root / "var/cache/apt/archives")
