"""Keeps the heap from growing under a process that runs for months."""

import asyncio
import gc
from contextlib import suppress

_M_MMAP_THRESHOLD = -3
_LARGE = 128 * 1024
_COLLECT_EVERY = 60.0


async def keep_heap_small() -> None:
    """Python collects by the number of new objects, so a quiet daemon would keep closed connections for hours.

    glibc maps each large buffer apart only until the first one is freed, unless the threshold is set. asyncio's 256 kB
    for each read and each TLS connection would then come from the heap, where small objects pin the gaps.
    """
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, _LARGE)
    gc.collect()
    if not gc.get_freeze_count():  # The modules, which are most of the objects, need not be walked each time.
        gc.freeze()
    while True:
        await asyncio.sleep(_COLLECT_EVERY)
        gc.collect()
        _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *arguments: int) -> None:
    with suppress(ImportError, OSError, AttributeError):  # Other C libraries lack these calls, and the habit.
        import ctypes

        getattr(ctypes.pythonapi, function)(*arguments)  # It finds every symbol of the process.
