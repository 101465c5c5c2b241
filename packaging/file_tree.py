"""The files that every package holds: a trimmed Python from conda-forge, the product, and its locked dependencies."""

import asyncio
import json
import platform
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import rattler
from native_code import GLIBC, check_glibc, elf_files, libraries_to_ship

from reconciler.sandbox.binaries import cache_folder

NAME = "consul-reconciler"
PREFIX = Path("/opt", NAME)
COMMAND = Path("/usr/bin", NAME)

_CHECKOUT = Path(__file__).resolve().parents[1]
_VERSION = "3.11"  # The one that the whole test suite runs on. Each build takes its newest patch release.
_PYTHON = Path(f"bin/python{_VERSION}")
_STANDARD_LIBRARY = Path(f"lib/python{_VERSION}")
_SITE = _STANDARD_LIBRARY / "site-packages"
_UNUSED = (
    *("__pycache__", "site-packages", "config-3*", "*.orig", "ensurepip", "venv", "distutils", "lib2to3", "pydoc_data"),
    *("test", "_test*", "*_test.*", "xx*", "_xx*", "idlelib", "turtle*", "*tkinter*", "*curses*", "readline.*"),
    *("nis.*", "_crypt.*", "_uuid.*", "_dbm.*", "_gdbm.*"),
)
# OpenSSL and zoneinfo look below the prefix. A link that leads nowhere on a host is ignored there.
_LINKS = {
    "ssl/certs": "/etc/ssl/certs",  # Debian, Ubuntu, SUSE, Arch
    "ssl/cert.pem": "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # RHEL, Fedora, Amazon Linux
    "share/zoneinfo": "/usr/share/zoneinfo",
}
# -I: the host's PYTHON* variables and user packages are not for this Python.
_LAUNCHER = f"#!{PREFIX / _PYTHON} -IB\nfrom reconciler.cli.main import main\n\nmain()\n"
# python-hcl2 accepts a cache only if it was made for the path that it is read from.
_WARM_GRAMMAR = """
import importlib, sys, lark.utils
hcl2 = importlib.import_module("hcl2.parser")
here, hcl2.PARSER_FILE = hcl2.PARSER_FILE, f"{sys.argv[1]}/hcl2/{hcl2.PARSER_FILE.name}"
lark.utils.FS.open = lambda _, mode: open(here, mode)
hcl2.parser()
"""


def run(*argv: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(argv, cwd=cwd, capture_output=True, text=True, check=True).stdout


def build_tree(work: Path) -> Path:
    """Returns a folder in `work` that stands for the host's `/`."""
    conda, root = work / "conda", work / "root"
    prefix = root / PREFIX.relative_to("/")
    asyncio.run(_fetch_python(conda))
    _copy_python(conda, prefix)
    _install_product(conda / _PYTHON, prefix / _SITE, work / "wheel")
    libraries = _copy_libraries(conda, prefix)
    _copy_licences(conda, prefix, [conda / _PYTHON, *libraries])
    run("strip", "--strip-unneeded", *elf_files(prefix))
    check_glibc(elf_files(prefix))

    python = (prefix / _PYTHON, "-IB")
    run(*python, "-c", _WARM_GRAMMAR, PREFIX / _SITE)
    # Bytecode that is checked by time would be stale wherever a packager rounds or resets the times.
    run(*python, "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", "-s", root, "-p", "/", prefix / "lib")

    (prefix / "bin" / NAME).write_text(_LAUNCHER)
    for path in prefix.rglob("*"):
        path.chmod(0o755 if path.is_dir() or path.parent == prefix / "bin" else 0o644)
    links = {prefix / name: target for name, target in _LINKS.items()}
    for link, target in (links | {root / COMMAND.relative_to("/"): f"{PREFIX}/bin/{NAME}"}).items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    return root


async def _fetch_python(conda: Path) -> None:
    oldest_host = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in (("__glibc", GLIBC), ("__unix", "0"))
    ]
    records = await rattler.solve(
        ["conda-forge"],
        [f"python {_VERSION}.* *_cpython"],
        gateway=rattler.Gateway(cache_dir=cache_folder() / "repodata"),
        virtual_packages=oldest_host,
    )
    packages = cache_folder() / "packages"
    await rattler.install(records, conda, packages, alternative_target_prefix=PREFIX, show_progress=False)


def _copy_python(conda: Path, prefix: Path) -> None:
    """Copies, because conda's files are hard links into the cache, and `strip` would change them there."""
    shutil.copytree(conda / _STANDARD_LIBRARY, prefix / _STANDARD_LIBRARY, ignore=shutil.ignore_patterns(*_UNUSED))
    (prefix / "bin").mkdir()
    shutil.copy(conda / _PYTHON, prefix / _PYTHON)


def _install_product(python: Path, site: Path, wheels: Path) -> None:
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", wheels, _CHECKOUT)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, int(GLIBC.split(".")[1]) + 1))]
    run(
        *(sys.executable, "-m", "pip", "--python", python, "install", "--target", site, "--no-compile"),
        *("--only-binary=:all:", *(f"--platform={tag}_{platform.machine()}" for tag in tags)),
        f"--constraint={_CHECKOUT / 'requirements.lock'}",
        *wheels.glob("*.whl"),
    )
    # These name the build's folders.
    shutil.rmtree(site / "bin")
    for path in site.glob("*.dist-info/direct_url.json"):
        path.unlink()


def _missing_libraries(prefix: Path) -> set[str]:
    files = elf_files(prefix)
    return libraries_to_ship(files) - {file.name for file in files}


def _copy_libraries(conda: Path, prefix: Path) -> list[Path]:
    """Copies the shared libraries that something in the tree links to, and returns their originals."""
    copied = []
    while missing := _missing_libraries(prefix):
        for name in missing:
            copied.append(conda / "lib" / name)
            shutil.copy(copied[-1], prefix / "lib" / name)
    return copied


def _copy_licences(conda: Path, prefix: Path, originals: list[Path]) -> None:
    """One folder for each component, and a list of them with their versions."""
    folder, rows = prefix / "licenses", []
    folder.mkdir()
    shipped = {str(path.relative_to(conda)) for path in originals}
    for record in (json.loads(path.read_text()) for path in conda.glob("conda-meta/*.json")):
        if shipped.intersection(record["files"]):
            rows.append((record["name"], record["version"], record["license"]))
            if record["license"] != "blessing":  # SQLite is in the public domain.
                shutil.copytree(Path(record["extracted_package_dir"], "info/licenses"), folder / record["name"])
    for wheel in distributions(path=[str(prefix / _SITE)]):
        rows.append((wheel.name, wheel.version, wheel.metadata["License-Expression"] or "see its folder"))
        for file in wheel.files or ():
            if file.parts[0].endswith(".dist-info") and file.parts[1].lower().startswith(
                ("licen", "copying", "notice")
            ):
                copy = folder.joinpath(wheel.name, *(file.parts[2:] or file.parts[1:]))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(str(file.locate()), copy)
    (folder / "components.tsv").write_text("".join("\t".join(row) + "\n" for row in sorted(rows)))
