"""`pytest --quick` runs the tests that need only Python, and no generated runs.

A test is left out for its fixtures or its marks. One that turns out to need more is skipped at that moment, so a new
test needs no mark, and a quick run never starts an agent, uses root or downloads a program.
"""

import pytest
from hypothesis.internal.conjecture.engine import ConjectureRunner

from reconciler.sandbox import binaries, cluster
from tests.support import needs, systemd

_FIXTURES = {"new_sandbox", "new_module_sandbox", "new_session_sandbox", "machine", "own_network"}
_MARKS = {"full", "slow"}


class QuickRun:
    def __init__(self):
        self._patches = pytest.MonkeyPatch()

    def pytest_sessionstart(self):
        for owner, name, what in (
            (cluster.Sandbox, "__init__", "agents"),
            (systemd.Machine, "__init__", "systemd"),
            (ConjectureRunner, "run", "Hypothesis to generate its cases"),
            (binaries, "cached", "a downloaded program"),
            (needs, "lacking", "root or a program"),
        ):
            self._patches.setattr(owner, name, _skipping(what))

    def pytest_sessionfinish(self):
        self._patches.undo()

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    return _FIXTURES.isdisjoint(item.fixturenames) and _MARKS.isdisjoint(mark.name for mark in item.iter_markers())


def _skipping(what):
    def skip(*_, **__):
        pytest.skip(f"needs {what}, so only `make test` runs it")

    return skip
