from contextlib import closing

import pytest

from tests.support.capped import CappedCli, MeasuredCli
from tests.sweep.conftest import _bare_host, bare_host

__all__ = ["_bare_host", "bare_host"]


@pytest.fixture
def capped(cluster):
    with closing(CappedCli(cluster)) as cli:
        yield cli


@pytest.fixture
def measured(cluster):
    with closing(MeasuredCli(cluster)) as cli:
        yield cli


@pytest.fixture
def sweep(bare_host):
    with closing(CappedCli(bare_host.box, bare_host.host)) as cli:
        yield cli
