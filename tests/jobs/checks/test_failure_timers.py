"""When check_restart is due, on a made-up clock."""

import pytest

from reconciler.jobs.checks.failure_timers import FailureTimers
from reconciler.model.duration import NANOSECONDS
from reconciler.model.jobs.declared_job import DeclaredCheck
from reconciler.model.jobs.job import Check, CheckRestart

STATUSES = {"p": "passing", "w": "warning", "c": "critical", "_": ""}


def declared(grace=0, **rule):
    rule = CheckRestart(grace=grace * NANOSECONDS, **rule)
    return DeclaredCheck(
        "id", "web", Check(interval=2 * NANOSECONDS, timeout=NANOSECONDS, check_restart=rule), None, ()
    )


def first_due(check, seconds, timers=None):
    """One letter a second; at `?` Consul does not show the check."""
    timers = timers or FailureTimers()
    seen = ({"id": STATUSES[letter]} if letter in STATUSES else {} for letter in seconds)
    return next((now for now, statuses in enumerate(seen) if timers.over_limit([check], statuses, now)), None)


@pytest.mark.parametrize(
    ("rule", "seconds", "due"),
    [
        ({"limit": 1}, "ppc", 2),
        ({"limit": 3}, "pcccccc", 5),
        ({"limit": 3}, "ccccpcccc", None),
        ({"limit": 3}, "cccc?cccc", None),
        ({"limit": 2}, "wcw", 2),
        ({"limit": 2, "ignore_warnings": True}, "cwcwwww", None),
        ({"limit": 2, "grace": 3}, "cccccccc", 5),
        ({"limit": 1, "grace": 3}, "pppp?cccc", 8),
        ({"limit": 1}, "___p", None),
    ],
)
def test_a_restart_is_due_after_unbroken_failure_past_the_grace(rule, seconds, due):
    assert first_due(declared(**rule), seconds) == due


def test_after_a_restart_the_status_from_before_it_does_not_count():
    check, timers = declared(limit=1), FailureTimers()
    timers.restarted(check, 0)
    assert first_due(check, "ccccc", timers) == 3
