"""Moves the calling thread between Linux namespaces, which `os` can do only from Python 3.12."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

from reconciler.sandbox.wait import SandboxError

_FLAGS = {"net": 0x40000000, "pid": 0x20000000}
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def entered(kind: str, existing: Path | None = None) -> Iterator[None]:
    """Enter a "net" or "pid" namespace, by default a new one. A PID namespace holds only the thread's new children."""
    with Path(f"/proc/thread-self/ns/{kind}").open() as before:
        if existing:
            with existing.open() as target:
                _check(_libc.setns(target.fileno(), _FLAGS[kind]), kind)
        else:
            _check(_libc.unshare(_FLAGS[kind]), kind)
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _FLAGS[kind]), kind)


def _check(result: int, kind: str) -> None:
    if result:
        raise SandboxError(f"cannot enter a {kind} namespace: {os.strerror(ctypes.get_errno())}; it takes root")
