"""Assertions over time."""

import time

from reconciler.sandbox.api import ApiError
from reconciler.sandbox.wait import SandboxError, until


def eventually(probe, what="the condition", *, timeout=60, interval=0.1):
    """Return the first true value of `probe`. A failed assertion or an agent's error inside it means "not yet"."""
    __tracebackhide__ = True
    try:
        return until(probe, what, timeout=timeout, interval=interval, tolerate=(AssertionError, ApiError, OSError))
    except SandboxError as error:
        raise AssertionError(str(error)) from error.__cause__


def consistently(probe, what="the condition", *, seconds, interval=0.1):
    __tracebackhide__ = True
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert probe(), f"{what} stopped holding"
        time.sleep(interval)
