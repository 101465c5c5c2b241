"""Fixtures that these tests share with other folders."""

from tests.config.conftest import new_job_host

__all__ = ["new_job_host"]
