"""These tests use the same sandbox as the daemon's."""

from tests.daemon.conftest import box, finished

__all__ = ["box", "finished"]
