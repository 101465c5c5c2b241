"""Keeps the C library's heap from growing under a process that runs for months."""

from contextlib import suppress

_M_MMAP_THRESHOLD = -3
_LARGE = 128 * 1024


def return_large_buffers() -> None:
    """Makes glibc map each large buffer apart, and give it back when it is freed.

    It starts that way, but stops at the first such buffer that is freed. asyncio's 256 kB for each read and each TLS
    connection then come from the heap, where small objects pin the gaps that they leave.
    """
    with suppress(ImportError, OSError, AttributeError):  # Other C libraries lack the call, and the habit.
        import ctypes

        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE)
