"""What `make packages` builds."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path(__file__).parents[3]


@dataclass(frozen=True)
class Packages:
    deb: Path
    rpm: Path
    tar: Path


def build_packages(folder: Path) -> Packages:
    """`SANDBOX_PACKAGES` names a folder of packages to take instead."""
    if built := os.environ.get("SANDBOX_PACKAGES"):
        folder = Path(built).absolute()
    else:
        subprocess.run([sys.executable, _ROOT / "packaging/make_packages.py", "--output", folder], check=True)
    [deb], [rpm], [tar] = (folder.glob(f"*.{suffix}") for suffix in ("deb", "rpm", "tar.gz"))
    return Packages(deb, rpm, tar)
