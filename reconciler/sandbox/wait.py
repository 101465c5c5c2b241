"""Polling with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

from reconciler.model.errors import ReconcilerError

T = TypeVar("T")

# Long enough for a busy machine. Only a failure waits this long.
DEFAULT_TIMEOUT = 90.0


class SandboxError(ReconcilerError):
    """The sandbox could not be set up, or one of its agents did not do what was asked."""


def until(
    probe: Callable[[], T | None],
    what: str,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    interval: float = 0.1,
    tolerate: tuple[type[Exception], ...] = (),
) -> T:
    """Return the first true value of `probe`. An exception in `tolerate` counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        last: object
        try:
            if value := probe():
                return value
            last = value
        except tolerate as error:
            last = error
        if time.monotonic() >= deadline:
            cause = last if isinstance(last, Exception) else None
            raise SandboxError(f"waited {timeout:g}s for {what}; last saw: {last!r}") from cause
        time.sleep(interval)
