"""What the ELF files of a tree need from the host."""

import re
import subprocess
from pathlib import Path

import click

GLIBC = "2.28"  # RHEL 8 and Debian 10.
_FROM_HOST = re.compile(r"(lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so\.\d")


def elf_files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink() and _is_elf(path)]


def libraries_to_ship(files: list[Path]) -> set[str]:
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", _readelf("--dynamic", *files))
    return {name for name in needed if not _FROM_HOST.fullmatch(name)}


def check_glibc(files: list[Path]) -> None:
    for file in files:
        for version in re.findall(r"Name: GLIBC_(\S+)", _readelf("--version-info", file)):
            # A name such as ABI_DT_RELR is newer than any number allowed here.
            if not version[0].isdigit() or _numbers(version) > _numbers(GLIBC):
                raise click.ClickException(f"{file} needs GLIBC_{version}; lock a release that runs on glibc {GLIBC}")


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _readelf(*arguments: str | Path) -> str:
    return subprocess.run(
        ["env", "LC_ALL=C", "readelf", "--wide", *arguments], capture_output=True, text=True, check=True
    ).stdout


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
