"""Stand-ins for the registry's images that the Dockerfile and docker-compose.yml name. No registry is reachable."""

import hashlib
import shutil
import subprocess
import sys
import tarfile
import tomllib
from collections.abc import Mapping
from pathlib import Path

from reconciler.sandbox import binaries
from reconciler.sandbox.wait import SandboxError
from tests.support.sandbox import debian, docker
from tests.support.sandbox.machine import Machine

_PROJECT = Path(__file__).parents[3]
_PATH = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What conda-forge's Nomad links to.
_GLIBC = ("ld-linux*", "libc.so.6", "libpthread.so.0", "libresolv.so.2")


def download() -> None:
    """Fill the cache. Call it before entering a sandbox's network, which has no way out."""
    _python_root()
    _wheels()


def import_python(machine: Machine) -> None:
    """The Dockerfile's base: Debian with its own Python 3.11, and the locked wheels in place of PyPI."""
    name = (_PROJECT / "Dockerfile").read_text().split()[1]
    sources = ["-C", _python_root(), ".", "-C", _wheels().parent, "wheels"]
    script = 'name=$1 path=$2 pip=$3; shift 3; tar -c "$@" | docker import --change "$path" --change "$pip" - "$name"'
    machine.run("sh", "-c", script, "sh", name, _PATH, "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels", *map(str, sources))


def import_busybox(machine: Machine, name: str, files: Mapping[str, Path], *instructions: str) -> None:
    """An image of busybox, glibc and `files`, by their paths in it. `instructions` are a Dockerfile's."""
    busybox, archive = docker.programs() / "bin" / "busybox", machine.folder / "image.tar"
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    root = debian.minimal_root()
    libraries = {str(path.relative_to(root)): path for name in _GLIBC for path in root.glob(f"lib/*-linux-gnu/{name}")}
    loaders = {f"lib64/{Path(name).name}": path for name, path in libraries.items() if "ld-linux" in name}
    accounts = {name: root / name for name in ("etc/passwd", "etc/group")}
    with tarfile.open(archive, "w", dereference=True) as tar:
        for inside, source in {"bin/busybox": busybox, **libraries, **loaders, **accounts, **files}.items():
            tar.add(source, inside, filter=_owned_by_nobody if source.is_dir() else None)
        tar.add(root / "tmp", "tmp", recursive=False)
        for applet in set(applets) - {"busybox"}:
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    machine.run("docker", "import", *(f"--change={line}" for line in (_PATH, *instructions)), str(archive), name)
    archive.unlink()


def _owned_by_nobody(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=65534, gid=65534, uname="", gname="", deep=False)


def _python_root() -> Path:
    def install(prefix: Path) -> None:
        prefix.mkdir()
        _run("cp", "--archive", debian.minimal_root(), root := prefix / "root")
        (root / "var/cache/apt/archives/partial").mkdir(parents=True, exist_ok=True)
        script = "apt-get update && apt-get install --yes --no-install-recommends python3-venv python-is-python3"
        _run("chroot", root, "env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", script)
        for unused in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale", "usr/share/man"):
            shutil.rmtree(root / unused)

    return binaries.cached(f"debian-{debian.SUITE}-python", install) / "root"


def _wheels() -> Path:
    project, lock = tomllib.loads((_PROJECT / "pyproject.toml").read_text()), _PROJECT / "requirements.lock"
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]

    def install(prefix: Path) -> None:
        options = ["--python-version=3.11", "--only-binary=:all:", "--constraint", lock, "--dest", prefix / "wheels"]
        _run(sys.executable, "-m", "pip", "download", *options, *wanted)

    key = hashlib.sha256(f"{wanted}{lock.read_text()}".encode()).hexdigest()[:12]
    return binaries.cached(f"image-wheels-{key}", install) / "wheels"


def _run(*argv: str | Path) -> None:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SandboxError(f"cannot make the base image: {(done.stdout + done.stderr)[-1000:]}")
