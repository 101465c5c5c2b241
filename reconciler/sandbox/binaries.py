"""Programs from conda-forge, kept in the user's cache folder."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path

from reconciler.sandbox.wait import SandboxError

CONSUL_VERSION = "1.7.3"
NOMAD_VERSION = "1.11.3"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "consul-reconciler"


def fetch(package: str, version: str | None = None, *, program: str | None = None) -> Path:
    """Return the path of a conda-forge package's program. `SANDBOX_<PROGRAM>` names one to use instead."""
    program = program or package
    variable = f"SANDBOX_{program.upper().replace('-', '_')}"
    if own := os.environ.get(variable):
        if not (found := shutil.which(own)):
            raise SandboxError(f"{variable}={own} is not a program; give the path of a {program} binary, or unset it")
        return Path(found).absolute()

    spec = f"{package}=={version}" if version else package
    return cached(f"{package}-{version or 'any'}", lambda prefix: _install(spec, prefix, variable)) / "bin" / program


def cached(name: str, install: Callable[[Path], None]) -> Path:
    """A folder of the cache, which `install` fills once, however many processes ask."""
    prefix = cache_folder() / name
    complete = prefix / ".complete"
    if not complete.exists():
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            with (prefix.parent / f"{name}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not complete.exists():
                    shutil.rmtree(prefix, ignore_errors=True)
                    install(prefix)
                    complete.touch()
        except OSError as error:
            raise SandboxError(f"cannot install {name}: {error}; set XDG_CACHE_HOME to a writable folder") from error
    return prefix


def _install(spec: str, prefix: Path, variable: str) -> None:
    try:
        import rattler
    except ImportError:
        raise SandboxError(
            f"fetching {spec} needs the demo extra; install 'consul-reconciler[demo]' ('.[demo]' in a checkout), "
            f"or set {variable} to a binary"
        ) from None

    async def install() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=cache_folder() / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=cache_folder() / "packages", show_progress=False)

    try:
        asyncio.run(install())
    except Exception as error:  # rattler's exceptions share no base class.
        cause = " ".join(str(error).split())
        raise SandboxError(f"cannot fetch {spec} from conda-forge: {cause}; or set {variable} to a binary") from error


@cache
def version_of(binary: Path) -> tuple[int, ...]:
    output = subprocess.run([binary, "version"], capture_output=True, text=True, check=False, timeout=60).stdout
    if not (match := re.search(r"v(\d+)\.(\d+)\.(\d+)", output)):
        raise SandboxError(f"`{binary} version` printed no version; is it Consul or Nomad?")
    return tuple(int(part) for part in match.groups())
