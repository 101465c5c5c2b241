"""Allows only files that root or this user wrote, because job files run commands and tokens are secrets."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reconciler.host.atomic_write import replace_file
from reconciler.model.errors import ConfigError


def require_trusted(status: os.stat_result, path: Path, why: str = "job files run commands") -> None:
    if status.st_uid not in {0, os.geteuid()}:
        raise ConfigError(f"{path}: it belongs to another user, and {why}; run: chown root {path}")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise ConfigError(f"{path}: other users can write to it, and {why}; run: chmod go-w {path}")


class PrivateFolder:
    """A folder in the state. It is held open, because the hooks' user owns the state and could swap the folder."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def names(self) -> list[str]:
        return sorted(name for name in os.listdir(self._descriptor) if not name.startswith("."))  # noqa: PTH208

    def read(self, name: str) -> str:
        with open(name, encoding="utf-8", errors="replace", newline="", opener=self._open) as file:
            return file.read()

    def mode(self, name: str) -> int:
        return stat.S_IMODE(os.stat(name, dir_fd=self._descriptor, follow_symlinks=False).st_mode)

    def write(self, name: str, text: str) -> None:
        replace_file(Path(name), text.encode(), 0o600, folder=self._descriptor)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, dir_fd=self._descriptor)


@contextmanager
def private_folder(path: Path, *, create: bool = False) -> Iterator[PrivateFolder]:
    """Raises OSError."""
    if create:
        path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            require_trusted(os.fstat(descriptor), path)
        except ConfigError:
            raise PermissionError(0, "another user owns it or can write to it", str(path)) from None
        yield PrivateFolder(descriptor)
    finally:
        os.close(descriptor)
