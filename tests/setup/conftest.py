import pytest
import trustme

from tests.setup.shell import Shell, forget_setup
from tests.support.certificates import make_tls
from tests.support.systemd import Machine


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def box(new_module_sandbox, tmp_path_factory, authority):
    """ACLs and mTLS on both."""
    return new_module_sandbox(tls=make_tls(tmp_path_factory.mktemp("tls"), authority=authority))


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "disk") as machine:
        yield machine


@pytest.fixture
def shell(machine, box):
    yield Shell(machine, box)
    forget_setup(box)
