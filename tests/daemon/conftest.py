from contextlib import closing

import pytest

from tests.support.browser import Browser
from tests.support.cluster_scope import finished_allocation
from tests.support.namespace import Namespace
from tests.support.needs import needs
from tests.sweep.conftest import _bare_host, bare_host, sweep

__all__ = ["_bare_host", "bare_host", "sweep"]


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    return new_module_sandbox()


@pytest.fixture(scope="module")
def finished(box):
    return finished_allocation(box)


@pytest.fixture(scope="module")
def browser(box):
    needs("chromium")
    with closing(Browser(box)) as browser:
        yield browser


@pytest.fixture
def namespace(box):
    with closing(Namespace(box)) as namespace:
        yield namespace
