"""Tests that need more than Python."""

import os
import shutil

import pytest

from tests.support.sandbox import machine


def needs(*requirements):
    """Call inside a test or fixture with "root" or programs' names. Skips where one is lacking, but fails in CI."""
    if missing := lacking(requirements):
        unavailable(f"needs {' and '.join(missing)}")


def needs_containers():
    """For `Layout(containers=True)`. The `new_sandbox` fixtures call it themselves."""
    needs("root")
    if missing := machine.lacking():
        unavailable(f"needs {' and '.join(missing)}")


def lacking(requirements):
    return [name for name in requirements if not (os.geteuid() == 0 if name == "root" else shutil.which(name))]


def unavailable(reason):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"{reason}, which CI must provide")
    pytest.skip(reason)
