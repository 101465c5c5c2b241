"""Checks belong to declared jobs, so these tests use the same host."""

from tests.jobs.declared.conftest import consul_only, declared_host

__all__ = ["consul_only", "declared_host"]
