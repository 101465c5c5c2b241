"""Replaces a file in one step, so that a reader sees all of the old content or all of the new.

A task can change its folders at any moment. So each step opens them again, one name at a time and following no symlink,
and then works from the last descriptor. A file that is there is never written to, or given another owner or mode.
"""

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from reconciler.config.files import Stamp, stamp
from reconciler.host.atomic_write import stage, staged_prefix
from reconciler.jobs.templates.language.limits import OUTPUT_BYTES
from reconciler.model.jobs.declared_task import Template

_LEFTOVER_AGE = 600  # Seconds. An older staged file was left by a process that was killed.
_FOLDER = os.O_PATH | os.O_DIRECTORY


@dataclass(frozen=True)
class Existing:
    content: bytes | None  # None for a link in a task's folder, which is never read.
    status: os.stat_result

    def matches(self, content: bytes, template: Template) -> bool:
        owned = template.uid in {None, self.status.st_uid} and template.gid in {None, self.status.st_gid}
        return self.content == content and owned and stat.S_IMODE(self.status.st_mode) == template.perms


@dataclass(frozen=True)
class Destination:
    """Each method but `stamp` and `discard` raises OSError."""

    path: Path
    allocation_folder: str = ""  # Set if the file is in it.

    def read(self) -> Existing | None:
        try:
            with self._file() as file:
                status = os.fstat(file)
                # A second name may be that of a file outside the folder.
                if self.allocation_folder and (stat.S_ISLNK(status.st_mode) or _has_two_names(status)):
                    return Existing(None, status)
                if not stat.S_ISREG(status.st_mode):
                    raise OSError(0, "it is not a regular file")
                with os.fdopen(os.open(_path_of(file), os.O_RDONLY | os.O_NONBLOCK), "rb") as opened:
                    return Existing(opened.read(OUTPUT_BYTES + 1), status)
        except FileNotFoundError:
            return None

    def stamp(self) -> Stamp:
        try:
            with self._file() as file:
                return stamp(file)
        except OSError as error:
            return (error.errno or 0,)

    def stage(
        self, content: bytes, template: Template, old: Existing | None = None, modified: int | None = None
    ) -> Path:
        """Writes a copy beside the file with its final owner and mode. Until then, only this user can read it."""
        assert template.perms is not None
        owner = (-1 if template.uid is None else template.uid, -1 if template.gid is None else template.gid)
        old_owner = (old.status.st_uid, old.status.st_gid) if old and old.content is not None else None
        with self._folder(create=True) as folder:
            _remove_leftovers(folder, staged_prefix(self.path))
            staged = stage(Path(self.path.name), content, template.perms, owner, folder=folder, old_owner=old_owner)
            if modified:
                os.utime(staged.name, ns=(modified, modified), dir_fd=folder, follow_symlinks=False)
        return self.path.with_name(staged.name)

    def replace_with(self, staged: Path) -> None:
        with self._folder() as folder:
            os.replace(staged.name, self.path.name, src_dir_fd=folder, dst_dir_fd=folder)

    def discard(self, staged: Path) -> None:
        with suppress(OSError), self._folder() as folder:
            os.unlink(staged.name, dir_fd=folder)

    def sync_folder(self) -> None:
        """Makes a rename last through a power cut, where the file system can."""
        with suppress(OSError), self._folder() as folder, _opened(".", os.O_RDONLY, folder) as readable:
            os.fsync(readable)

    @contextmanager
    def _file(self) -> Iterator[int]:
        """O_PATH, because merely opening a device that the task has made could act on it."""
        flags = os.O_PATH | (os.O_NOFOLLOW if self.allocation_folder else 0)
        with self._folder() as folder, _opened(self.path.name, flags, folder) as file:
            yield file

    @contextmanager
    def _folder(self, *, create: bool = False) -> Iterator[int]:
        confined = bool(self.allocation_folder)
        top = self.allocation_folder or "/"
        names = self.path.parent.parts[len(Path(top).parts) :]
        with ExitStack() as stack:
            folder = allocation = stack.enter_context(_opened(top, _FOLDER))
            for depth, name in enumerate(names):
                # The task's folder itself is Nomad's to make.
                made = create and not (confined and depth == 0) and _make_folder(name, folder)
                flags = os.O_PATH | os.O_NOFOLLOW if confined else _FOLDER
                folder = stack.enter_context(_opened(name, flags, folder))
                if confined:
                    is_secrets = depth == 1 and name == "secrets" and names[0] != "alloc"
                    _check_folder("/".join(names[: depth + 1]), folder, allocation if is_secrets else None)
                if made:  # Ignore the umask: the task may run as any user, and `perms` guards the file.
                    _path_of(folder).chmod(0o755)
            yield folder


def remove(path: Path, allocation: str) -> None:
    """Removes a file of the host, and any empty folders that are named after the allocation. Raises OSError."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in path.parents:
            if allocation[:8] not in str(folder):
                break
            folder.rmdir()


@contextmanager
def _opened(name: str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(name, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _path_of(descriptor: int) -> Path:
    """Leads to what the descriptor holds, whatever has become of its name."""
    return Path(f"/proc/self/fd/{descriptor}")


def _has_two_names(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_nlink > 1


def _check_folder(name: str, folder: int, secrets_of: int | None) -> None:
    status = os.fstat(folder)
    if stat.S_ISLNK(status.st_mode):
        raise OSError(
            errno.ELOOP, f"{name} is a symlink, and none is followed in a task's folder; name the real folder"
        )
    if not stat.S_ISDIR(status.st_mode):
        raise OSError(errno.ENOTDIR, f"{name} is not a folder")
    # A Nomad that runs as root mounts a tmpfs there. Under it, a secret would lie on the disk and reach no task.
    above = None if secrets_of is None else os.fstat(secrets_of)
    if above and above.st_uid == 0 and above.st_dev == status.st_dev:
        fix = "in a container, mount Nomad's folder with rslave"
        raise OSError(0, f"Nomad's tmpfs is not mounted on {name}; {fix}")


def _make_folder(name: str, folder: int) -> bool:
    try:
        os.mkdir(name, dir_fd=folder)
    except FileExistsError:
        return False
    return True


def _remove_leftovers(folder: int, prefix: str) -> None:
    with suppress(OSError), os.scandir(_path_of(folder)) as entries:
        for entry in entries:
            if entry.name.startswith(prefix):
                with suppress(OSError):
                    if time.time() - entry.stat(follow_symlinks=False).st_mtime > _LEFTOVER_AGE:
                        os.unlink(entry.name, dir_fd=folder)
