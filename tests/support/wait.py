"""Assertions over time."""

import time

from reconciler.sandbox.api import ApiError
from reconciler.sandbox.wait import SandboxError, until


class NotYet(AssertionError):
    """`eventually` tries again. Anywhere else it fails the test."""


def retry_unless(condition, seen):
    """For a probe: like returning false, but a timeout shows `seen`."""
    __tracebackhide__ = True
    if not condition:
        raise NotYet(seen)


def eventually(probe, what="the condition", *, timeout=60, interval=0.1):
    """Return the first true value of `probe`. `NotYet` and an agent's error inside it mean "not yet".

    A failed `assert` fails the test at once, so a later attempt cannot hide that a live entry was removed.
    """
    __tracebackhide__ = True
    try:
        return until(probe, what, timeout=timeout, interval=interval, tolerate=(NotYet, ApiError, OSError))
    except SandboxError as error:
        raise AssertionError(str(error)) from error.__cause__


def consistently(probe, what="the condition", *, seconds, interval=0.1):
    __tracebackhide__ = True
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert probe(), f"{what} stopped holding"
        time.sleep(interval)
