"""The units' copies of files that only root or an agent may read, and the links to their originals.

A group or an ACL on the original is lost when rotation renames a new file over it. A default ACL on its folder is
masked by the new file's mode of 0600. So root copies the original whenever it changes, and leaves it as it is.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from reconciler.host.atomic_write import replace_file
from reconciler.install.steps import InstallStep, delete, link, make_folder
from reconciler.install.units import CONFIG, USER
from reconciler.model.errors import ReconcilerError

COPIES, ORIGINALS = CONFIG.parent / "copies", CONFIG.parent / "originals"
_FOLDER_MODE = 0o2750  # Each copy takes the folder's group.
# Once a file there is gone, any user could put another in its place.
_TEMPORARY = tuple(map(Path, ("/tmp", "/var/tmp", "/dev/shm")))
_LIMIT = 1024 * 1024
_MAX_LINKS = 40
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def is_temporary(original: Path) -> bool:
    return any(original.is_relative_to(folder) for folder in _TEMPORARY)


def copy_steps(name: str, original: Path) -> Iterator[InstallStep]:
    """The original may not exist yet."""
    copy, pointer = COPIES / name, ORIGINALS / name
    if not COPIES.is_dir() or stat.S_IMODE(COPIES.stat().st_mode) != _FOLDER_MODE:
        yield make_folder(COPIES, _FOLDER_MODE, group=USER)
    linked = pointer.readlink() if pointer.is_symlink() else None
    wanted = None if is_temporary(original) else original
    if linked and linked != wanted:
        yield delete(pointer)
    if wanted and linked != wanted:
        if not ORIGINALS.is_dir():
            yield make_folder(ORIGINALS)
        yield link(pointer, wanted)
    if original.exists() and not _holds(copy, _content(name, original)):
        yield InstallStep(f"copy {original} to {copy} (root:{USER}, 0640)", lambda: _refresh(name, original))


def originals() -> dict[str, Path]:
    return {path.name: ORIGINALS / path.readlink() for path in sorted(ORIGINALS.glob("*")) if path.is_symlink()}


def refresh_copies() -> tuple[list[str], list[str]]:
    """Returns what was copied, and what could not be. An original that is missing or half-written leaves its copy."""
    copied, problems = [], []
    for name, original in originals().items():
        try:
            if _refresh(name, original):
                copied.append(f"copied {original} to {COPIES / name}")
        except ReconcilerError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"{COPIES / name} cannot be written: {error.strerror}; run setup again, as root")
    return copied, problems


def _refresh(name: str, original: Path) -> bool:
    content = _content(name, original)
    if _holds(COPIES / name, content):
        return False
    replace_file(COPIES / name, content, 0o640)
    return True


def _holds(copy: Path, content: bytes) -> bool:
    return copy.exists() and copy.read_bytes() == content


def _content(name: str, original: Path) -> bytes:
    try:
        if original.is_dir():  # Of CAs. It may hold keys too.
            files = [_read(path) for path in sorted(original.iterdir()) if path.is_file()]
            content = b"".join(block + b"\n" for file in files for block in _CERTIFICATE.findall(file))
        else:
            content = _read(original)
        blocks = content.count(b"-----BEGIN ")
        if not (0 < blocks == content.count(b"-----END ") if name.endswith(".pem") else content.strip()):
            raise ValueError("it is empty, half-written or of another kind")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ReconcilerError(f"{original} cannot be copied: {cause}") from None
    return content


def _read(path: Path) -> bytes:
    """Follows only links of root or of the file's owner, or whoever owns the folder could have any file copied."""
    parts, link_owners, here = list(path.parts), list[int](), None
    with ExitStack() as descriptors:
        while parts:
            part = os.open(parts.pop(0), os.O_PATH | os.O_NOFOLLOW, dir_fd=here)
            descriptors.callback(os.close, part)
            status = os.fstat(part)
            if not stat.S_ISLNK(status.st_mode):
                here = part
            elif len(link_owners) < _MAX_LINKS:
                link_owners.append(status.st_uid)
                parts[:0] = Path(os.readlink("", dir_fd=part)).parts
            else:
                raise ValueError("its links go in a circle")
        if set(link_owners) - {0, status.st_uid}:
            raise ValueError("a link to it belongs neither to root nor to the file's owner")
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LIMIT:
            raise ValueError("it is not a regular file of at most 1 MiB")
        with Path(f"/proc/self/fd/{here}").open("rb") as file:
            return file.read(_LIMIT)
