import pytest

from tests.support.wait import eventually, retry_unless


def test_a_failed_assertion_in_a_probe_is_not_hidden_by_a_later_attempt():
    verdicts = iter(["remove", "keep"])

    def kept():
        assert next(verdicts) == "keep", "a live entry went"
        return True

    with pytest.raises(AssertionError, match="a live entry went"):
        eventually(kept, interval=0)


def test_a_probe_that_asks_for_it_is_retried_and_a_timeout_shows_what_it_saw():
    statuses = iter(["pending", "running"])

    def running():
        status = next(statuses, "lost")
        retry_unless(status == "running", status)
        return status

    assert eventually(running, interval=0) == "running"
    with pytest.raises(AssertionError, match="lost"):
        eventually(running, timeout=0)
