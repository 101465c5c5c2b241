"""Fixtures that these tests share with other folders."""

from tests.config.conftest import new_job_host
from tests.daemon.conftest import namespace

__all__ = ["namespace", "new_job_host"]
