"""Writes a file so that no reader sees half of it, or opens it before it has its owner and mode.

With `folder`, which is a descriptor, `path` is a name in that folder. Every function that writes raises OSError.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path

Owner = tuple[int, int]  # A user's and a group's ID. As in chown, -1 changes nothing.
_THIS_USER: Owner = (-1, -1)


def staged_prefix(path: Path) -> str:
    """Hidden and with another suffix, because systemd, HAProxy, nginx and the daemon load whole folders."""
    return f".{path.name[:50]}.reconciler-"


def stage(
    path: Path,
    content: bytes,
    mode: int,
    owner: Owner = _THIS_USER,
    *,
    folder: int | None = None,
    old_owner: Owner | None = None,
) -> Path:
    """Writes a new file beside `path`. It keeps `old_owner` where `owner` says nothing, if this user may."""
    staged = path.with_name(staged_prefix(path) + secrets.token_hex(4))
    descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            if old_owner:
                with suppress(PermissionError):
                    os.fchown(descriptor, *old_owner)
            if owner != _THIS_USER:  # The hardened units may not call it at all.
                os.fchown(descriptor, *owner)
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
    except BaseException:
        _discard(staged, folder)
        raise
    return staged


def replace_file(
    path: Path, content: bytes, mode: int, owner: Owner = _THIS_USER, *, folder: int | None = None
) -> None:
    staged = stage(path, content, mode, owner, folder=folder)
    try:
        os.replace(staged, path, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        _discard(staged, folder)


def create_file(path: Path, content: bytes, mode: int) -> None:
    """Raises FileExistsError if the name is taken: a link fails where a rename would replace."""
    staged = stage(path, content, mode)
    try:
        os.link(staged, path)
    finally:
        _discard(staged, None)


def _discard(staged: Path, folder: int | None) -> None:
    with suppress(OSError):
        os.unlink(staged, dir_fd=folder)
