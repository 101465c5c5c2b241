"""The planner over many passes, against a fleet whose truth is known. `pytest -s` prints what the runs covered.

With the brakes off: no running task's entry goes beyond the stated limits, erasing memory adds no removal, and every
stale entry goes once its witnesses answer. A failure ends with its story, which `play` runs again
and `shortest` cuts down.
"""

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from reconciler.plan.kinds.allocation_entries import PROOFS
from tests.plan.machine import stories
from tests.plan.machine.limits import LIMITS
from tests.plan.machine.machine import STEPS, Machine, walk
from tests.plan.machine.run import TALLY, play

# Hypothesis would take minutes to shrink a failure. `shortest` does that for a story in a second.
SEEDED = settings(
    phases=[Phase.generate],
    report_multiple_bugs=False,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.timeout(1200)  # It only computes, and the other workers share the processors.
@pytest.mark.parametrize(
    ("place", "examples"),
    [
        *{"node": 50, "cluster": 25, "foreign": 5}.items(),
        *(pytest.param(*run, marks=pytest.mark.full) for run in {"node": 300, "cluster": 120, "foreign": 20}.items()),
    ],
)
def test_the_promises_hold_whatever_happens_to_the_fleet(place, examples):
    TALLY.clear()
    run_state_machine_as_test(
        lambda: Machine(place), settings=settings(SEEDED, max_examples=examples, stateful_step_count=STEPS)
    )
    print(dict(sorted(TALLY.items())))


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_they_hold_in_plain_random_runs_that_reach_every_reason():
    TALLY.clear()
    runs = [walk("node" if seed % 3 else "cluster", seed) for seed in range(600)]
    print(dict(sorted(TALLY.items())))
    # That reason needs one task dead beside another that runs, and the model's allocations have one task.
    reachable = {proof.reason for proof in PROOFS} - {"task_stopped"}
    assert {reason for run in runs for reason in run.reasons} == reachable


@pytest.mark.parametrize("story", stories.MUST_STAY.values(), ids=stories.MUST_STAY)
def test_a_running_tasks_entry_stays_with_no_need_of_a_limit(story):
    assert play(story).limits_met == set()


@pytest.mark.parametrize("story", stories.NOT_YET.values(), ids=stories.NOT_YET)
def test_a_limit_applies_only_after_the_grace_period(story):
    assert play(story).limits_met


@pytest.mark.parametrize(("story", "reason"), stories.MUST_GO.values(), ids=stories.MUST_GO)
def test_a_stale_entry_goes(story, reason):
    assert play(story).reasons == {reason}


@pytest.mark.parametrize("limit", [limit.__name__ for limit in LIMITS])
def test_each_stated_limit_is_real(limit):
    assert play(stories.LIMITS[limit]).limits_met == {limit}
