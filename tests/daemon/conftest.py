from contextlib import closing

import pytest

from tests.support.cluster_scope import finished_allocation
from tests.support.namespace import Namespace
from tests.sweep.conftest import _bare_host, bare_host, sweep

__all__ = ["_bare_host", "bare_host", "sweep"]


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    return new_module_sandbox()


@pytest.fixture(scope="module")
def finished(box):
    return finished_allocation(box)


@pytest.fixture
def namespace(box):
    with closing(Namespace(box)) as namespace:
        yield namespace
