import pytest

from tests.support.booted import disks
from tests.support.needs import needs

pytest.register_assert_rewrite("tests.boot.stories")


@pytest.fixture(scope="session")
def deb(tmp_path_factory):
    needs("root", *disks.PACKAGES_NEED)
    return disks.current_package(tmp_path_factory.mktemp("package"))
