"""Other Pythons from conda-forge, each with the product's locked dependencies and without the product."""

import hashlib
import subprocess
import sys
import tomllib
from pathlib import Path

from reconciler.sandbox import binaries

_ROOT = Path(__file__).parents[3]
OLDEST = "3.11"


def python_with_dependencies(version: str | None) -> Path:
    """`None` is the newest that conda-forge had when the cache was filled."""
    if version == f"3.{sys.version_info.minor}":
        return Path(sys.executable)
    python = binaries.fetch("python", version and f"{version}.*")
    needed = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lock = _ROOT / "requirements.lock"
    digest = hashlib.sha256(f"{python.resolve()}{needed}{lock.read_text()}".encode()).hexdigest()[:12]

    def install(prefix: Path) -> None:
        subprocess.run([python, "-m", "venv", prefix], check=True)
        subprocess.run([prefix / "bin/pip", "install", "--quiet", "--constraint", lock, *needed], check=True)

    return binaries.cached(f"venv-{digest}", install) / "bin/python"
