import pytest

from tests.support.systemd import Machine


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "disk") as machine:
        yield machine
