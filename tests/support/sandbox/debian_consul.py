"""Debian 11's Consul, which has the JWT auth method that conda-forge's lacks. It is unpacked, and never installed."""

import os
import shutil
import subprocess
from pathlib import Path

from reconciler.sandbox import binaries
from reconciler.sandbox.wait import SandboxError

_SUITE = "bullseye"  # No later Debian has Consul.
_KEYRINGS = sorted(Path("/usr/share/keyrings").glob("debian-archive-*keyring.gpg"))
_FIX = "it needs Debian and `apt-get update`; or set SANDBOX_CONSUL to a Consul of 1.8 or later"


def binary() -> Path:
    if os.environ.get("SANDBOX_CONSUL"):
        return binaries.fetch("consul")
    return binaries.cached(f"consul-{_SUITE}", _unpack) / "usr" / "bin" / "consul"


def _unpack(prefix: Path) -> None:
    # Sources and lists of its own leave the machine's alone. Its proxy and credentials still apply.
    apt = prefix / "apt"
    (apt / "lists" / "partial").mkdir(parents=True)
    (apt / "sources.list").write_text(f"deb [signed-by={','.join(map(str, _KEYRINGS))}] {_mirror()} {_SUITE} main\n")
    options = {
        "Dir::Etc::SourceList": apt / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": apt / "lists",
        "Dir::Cache": apt,
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
    }
    apt_get = ["apt-get", *(f"-o{name}={value}" for name, value in options.items())]
    _run(*apt_get, "update", "--error-on=any")
    _run(*apt_get, "download", f"consul/{_SUITE}", cwd=apt)
    _run("dpkg", "-x", *apt.glob("consul_*.deb"), prefix)
    shutil.rmtree(apt)


def _mirror() -> str:
    """The one that this machine takes Debian's own packages from."""
    found = _run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", "Component: main").split()
    if not found:
        raise SandboxError(f"cannot fetch Debian's Consul: apt knows no Debian mirror; {_FIX}")
    return found[0]


def _run(*argv: str | Path, cwd: Path | None = None) -> str:
    try:
        return subprocess.run(argv, cwd=cwd, capture_output=True, text=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", str(error)).strip()
        raise SandboxError(f"cannot fetch Debian's Consul: {cause}; {_FIX}") from error
