"""Replaces a file in one step, so that a reader sees all of the old content or all of the new."""

import glob
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from reconciler.model.jobs.declared_task import Template
from reconciler.templates.language.limits import OUTPUT_BYTES

_LEFTOVER_AGE = 600  # Seconds. An older staged file was left by a process that was killed.


def current(path: Path) -> bytes | None:
    """Returns the file's content, or None if there is no file. Raises OSError."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise OSError(0, "it is not a regular file")
        with path.open("rb") as file:
            return file.read(OUTPUT_BYTES + 1)
    except FileNotFoundError:
        return None


def has_owner_and_mode(path: Path, template: Template) -> bool:
    status = path.stat()
    owned = template.uid in {None, status.st_uid} and template.gid in {None, status.st_gid}
    return owned and stat.S_IMODE(status.st_mode) == template.perms


def stage(path: Path, content: bytes, template: Template) -> Path:
    """Writes a copy beside `path` with its final owner and mode. Until it has them, only this user can read it."""
    _make_folder(path.parent)
    # The copy is hidden and has another suffix, because HAProxy and nginx load whole folders.
    prefix = f".{path.name[:100]}.reconciler-"
    for leftover in path.parent.glob(f"{glob.escape(prefix)}*"):
        with suppress(OSError):
            if time.time() - leftover.lstat().st_mtime > _LEFTOVER_AGE:
                leftover.unlink()
    descriptor, name = tempfile.mkstemp(prefix=prefix, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            with suppress(FileNotFoundError, PermissionError):  # Without `uid` or `gid`, keep the old owner.
                old = path.stat()
                os.fchown(descriptor, old.st_uid, old.st_gid)
            os.fchown(descriptor, *(-1 if n is None else n for n in (template.uid, template.gid)))
            os.fchmod(descriptor, template.perms)
            os.fsync(descriptor)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    return Path(name)


def sync_folder(folder: Path) -> None:
    """Makes a rename last through a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path, allocation: str) -> None:
    """Removes the file, and any empty folders that are named after the allocation. Raises OSError."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in path.parents:
            if allocation[:8] not in str(folder):
                break
            folder.rmdir()


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o755)  # Ignore the umask: the task may run as any user, and `perms` guards the file.
