"""`make packages`: a .deb, an .rpm and a tar archive of one tree, for this machine's architecture.

This folder has no `__init__.py`, which would hide PyPI's `packaging` from pip and pytest.
"""

import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from string import Template

import click
from file_tree import COMMAND, NAME, PREFIX, build_tree, run
from native_code import GLIBC

from reconciler import __version__

_HERE = Path(__file__).resolve().parent
_DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_PROGRAMS = {"dpkg-deb": "dpkg", "rpmbuild": "rpm", "readelf": "binutils", "strip": "binutils", "tar": "tar"}


@click.command()
@click.option("--output", type=click.Path(file_okay=False, path_type=Path, resolve_path=True), default="dist")
@click.option("--release", type=click.IntRange(1), default=1, help="Raise it to build the same version again.")
def main(output: Path, release: int) -> None:
    """Build the packages."""
    if missing := sorted({package for program, package in _PROGRAMS.items() if not shutil.which(program)}):
        raise click.ClickException(f"some build tools are missing; install {' and '.join(missing)}")
    os.umask(0o022)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        try:
            root = build_tree(work)
            size = sum(path.lstat().st_size for path in root.rglob("*") if not path.is_dir())
            fields = {"version": __version__, "release": release, "glibc": GLIBC, "kibibytes": size // 1024}
            # The .deb comes last, because it adds its own folder to the tree.
            packages = [_tar(root, work, release), _rpm(root, work, fields), _deb(root, work, fields)]
        except subprocess.CalledProcessError as error:
            raise click.ClickException(f"{error}\n{error.stdout}{error.stderr}") from error
        for package in packages:
            click.echo(f"{output / package.name}: {package.stat().st_size / 1e6:.0f} MB, {size / 1e6:.0f} MB unpacked")
            shutil.move(package, output / package.name)


def _tar(root: Path, work: Path, release: int) -> Path:
    archive = work / f"{NAME}-{__version__}-{release}.{platform.machine()}.tar.gz"
    # It holds no /opt or /usr/bin, whose owner and mode would replace the host's.
    members = [path.relative_to("/") for path in (PREFIX, COMMAND)]
    as_root = ["--owner=root:0", "--group=root:0"]
    run("tar", "--create", "--gzip", "--sort=name", *as_root, "-f", archive, "-C", root, *members)
    return archive


def _rpm(root: Path, work: Path, fields: dict[str, object]) -> Path:
    macros = {"_topdir": work / "rpm", "_sourcedir": _HERE / "scripts", "tree": root}
    macros_and_fields = macros | {f"package_{name}": value for name, value in fields.items()}
    defines = [f"--define={name} {value}" for name, value in macros_and_fields.items()]
    run("rpmbuild", "-bb", *defines, _HERE / f"{NAME}.spec")
    [package] = (work / "rpm/RPMS").glob("*/*.rpm")
    return package


def _deb(root: Path, work: Path, fields: dict[str, object]) -> Path:
    files = sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    control = root / "DEBIAN"
    control.mkdir()
    (control / "md5sums").write_text(run("md5sum", *files, cwd=root))  # For `dpkg --verify`.
    template = Template((_HERE / "control").read_text())
    (control / "control").write_text(
        template.substitute(fields, architecture=_DEBIAN_ARCHITECTURES[platform.machine()])
    )
    for script in (_HERE / "scripts").iterdir():
        shutil.copyfile(script, control / script.name).chmod(0o755)
    run("dpkg-deb", "--build", "--root-owner-group", "-Zgzip", "-z6", root, work)
    [package] = work.glob("*.deb")
    return package


if __name__ == "__main__":
    main()
