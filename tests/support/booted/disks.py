"""The root folders that hosts boot from, and the packages that they install. What is slow to make is cached."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from reconciler.sandbox import binaries
from reconciler.sandbox.wait import SandboxError
from tests.support.sandbox import debian

CHECKOUT = Path(__file__).parents[3]
_BUILD = "packaging/make_packages.py"
# Python is for the judge. The package brings its own.
_HOST = "systemd-sysv dbus docker.io containernetworking-plugins busybox-static iptables iproute2 procps python3"
_VM = "udev linux-image-cloud-amd64 openssh-server podman"
PACKAGES_NEED = ("git", "dpkg-deb", "rpmbuild", "readelf", "strip")


def container_root() -> Path:
    """All tests share it: change only a copy or an overlay."""
    return _with_packages(debian.minimal_root(), _HOST)


def vm_root() -> Path:
    """The same, with a kernel, an SSH server and Podman."""
    return _with_packages(container_root(), _VM)


def _with_packages(base: Path, packages: str) -> Path:
    def install(prefix: Path) -> None:
        prefix.mkdir()
        run("cp", "--archive", base, root := prefix / "root")
        (root / "var/cache/apt/archives/partial").mkdir(parents=True, exist_ok=True)
        apt = "apt-get --yes --no-install-recommends -o Dpkg::Options::=--force-unsafe-io"
        script = f"mount -t proc proc /proc && apt-get update && {apt} install {packages}"
        run("unshare", "--mount", "chroot", root, "env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", script)
        for unused in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
            shutil.rmtree(root / unused, ignore_errors=True)

    key = hashlib.sha256(f"{base.parent.name} {packages}".encode()).hexdigest()[:12]
    return binaries.cached(f"booted-{key}", install) / "root"


def package_of(commit: str) -> Path:
    """The .deb that `make packages` built at that commit."""

    def build(prefix: Path) -> None:
        with tempfile.TemporaryDirectory() as source:
            run("git", "-C", CHECKOUT, "archive", "--output", archive := Path(source, "source.tar"), commit)
            run("tar", "--extract", "--file", archive, "--directory", source)
            run(sys.executable, Path(source, _BUILD), "--output", prefix, env=os.environ | {"PYTHONPATH": source})

    [deb] = binaries.cached(f"package-{commit}", build).glob("*.deb")
    return deb


def current_package(folder: Path) -> Path:
    """The .deb of this checkout. Only the product's own files are packed afresh, unless the packaging has changed."""
    inputs = ["requirements.lock", "pyproject.toml", "reconciler/__init__.py", "packaging/*", "packaging/scripts/*"]
    files = sorted(path for pattern in inputs for path in CHECKOUT.glob(pattern) if path.is_file())
    key = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
    built = binaries.cached(f"package-{key}", lambda prefix: run(sys.executable, CHECKOUT / _BUILD, "--output", prefix))
    with tempfile.TemporaryDirectory() as name:
        run("dpkg-deb", "--raw-extract", *built.glob("*.deb"), tree := Path(name, "tree"))
        [product] = tree.glob("opt/*/lib/python*/site-packages/reconciler")
        shutil.rmtree(product)
        shutil.copytree(CHECKOUT / "reconciler", product, ignore=shutil.ignore_patterns("__pycache__"))
        for shipped in ("deploy/systemd", "deploy/policies"):
            shutil.copytree(CHECKOUT / shipped, product / shipped)
        [python] = tree.glob("opt/*/bin/python*")
        run(python, "-IB", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", "-s", tree, "-p/", product)
        (tree / "DEBIAN/md5sums").unlink()
        run("dpkg-deb", "--build", "--root-owner-group", "-Znone", tree, deb := folder / "current.deb")
    return deb


def run(*argv: str | Path, **options) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise SandboxError(f"{' '.join(map(str, argv))} failed: {(done.stdout + done.stderr)[-2000:]}")
    return done.stdout
