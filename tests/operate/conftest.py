from contextlib import closing

import pytest

from tests.fleet.fleet import finished_allocation
from tests.operate.namespace import Namespace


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
