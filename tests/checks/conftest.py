"""Checks belong to declared jobs, so these tests use the same host."""

from tests.declared.conftest import consul_only, site

__all__ = ["consul_only", "site"]
