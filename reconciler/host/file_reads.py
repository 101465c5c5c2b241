"""Tells when some process has read a file. Access times would not, on a file system mounted with noatime."""

import ctypes
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

_IN_CLOSE_NOWRITE, _IN_DELETE_SELF, _IN_DONT_FOLLOW = 0x10, 0x400, 0x0200_0000


@asynccontextmanager
async def watching_reads(path: Path, write: Callable[[], Awaitable[None]]) -> AsyncIterator[Callable[[], bool]]:
    """Gives a function that says whether the file was read, or replaced, since the last call.

    It calls `write` first, but only once it is sure to be able to watch. Raises OSError.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    if (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def was_read() -> bool:
        with suppress(BlockingIOError):
            return bool(os.read(descriptor, 65536))
        return False

    try:
        await write()
        libc.inotify_add_watch(descriptor, bytes(path), _IN_CLOSE_NOWRITE | _IN_DELETE_SELF | _IN_DONT_FOLLOW)
        yield was_read
    finally:
        os.close(descriptor)
