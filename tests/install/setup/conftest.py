import pytest

from tests.install.setup.shell import Shell, forget_setup
from tests.support.certificates import Certificates


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def box(new_module_sandbox, certificates):
    """ACLs and mTLS on both."""
    return new_module_sandbox(**certificates.layout())


@pytest.fixture
def shell(machine, box, certificates):
    yield Shell(machine, box, certificates)
    forget_setup(box)
