"""Shows that every part of every kind's proofs is needed: without it, a run of the model or a case fails.

An allocation's entries have the model. The other kinds have `one_fact_short.py`.
"""

import random

import pytest

from reconciler.plan.kinds.allocation_entries import AllocationEntry
from reconciler.plan.planner import SUBJECTS, plan
from tests.plan import test_verdicts as cases
from tests.plan.machine import stories
from tests.plan.machine.run import LiveEntryRemoved, Run, StaleEntryStayed, play
from tests.plan.one_fact_short import CASES as OTHER_KINDS
from tests.plan.random_observations import observation

_STARTING = "a container may be starting for a client that has died"
# These remove no running task's entry in the model, and leave no stale one. Each names the planner's case that fails.
CASES = {
    # Once its agent has dropped it and its port is closed, an entry is no longer live.
    "allocation_forgotten 3 without the grace of NO_SIGN_OF_LIFE": "marked, and its port has just closed",
    # Another row removes it too: later, or for another reason.
    "host_rebooted 1 without the row": "rebooted",
    "host_rebooted 1 without EARLIER_BOOT": "died",
    "host_rebooted 2 without the row": "the same in the startup hook",
    "task_dead 1 without the row": "died",
    "allocation_quiet 1 without the row": "quiet",
    "allocation_forgotten 2 without the row": "forgotten, with its executor left",
    "allocation_forgotten 2 without CLIENT_LACKS": "it ran, and its client still has it",
    "allocation_forgotten 1 without the row": "forgotten",
    # No task runs in these, so the model sees no harm. The wait is for a task that may be about to start.
    "task_dead 2 without the row": _STARTING,
    "task_dead 2 without the grace of NO_CLIENT": _STARTING,
    "task_dead 2 without NO_CLIENT": "no task yet after a reboot",
    "allocation_forgotten 2 without the grace of NO_TASK_RUNS": "forgotten, with its executor left",
    "allocation_quiet 1 without the grace of NO_TASK_RUNS": "quiet",
    "allocation_quiet 2 without the grace of NO_TASK_RUNS": "a ghost that is told to stop",
    # The model's allocations have one task, and its hook runs only after a boot.
    "task_stopped 1 without the row": "its task has ended, and only the catalog has it",
    "task_stopped 1 without AGENT_LACKS": "its task has ended, and the agent holds it",
    "host_rebooted 2 without EARLIER_BOOT": "the startup hook runs again in the same boot",
    # Nomad's mounts are a trace of whatever its client has.
    "allocation_forgotten 1 without CLIENT_LACKS": "forgotten by the servers alone, after it has run",
    # What is declared and not live is lost, and `catalog_ghost` takes it unless a list failed.
    "service_undeclared 1 without LIVE": "a lost ghost that is undeclared, but a list failed",
    # The host speaks only of an allocation in doubt. These facts add to that only after a reboot.
    "allocation_quiet 1 without GIVEN_UP": "no task yet after a reboot",
    "allocation_quiet 2 without STOPPING": "no task yet after a reboot, nor an entry on the agent",
    "allocation_quiet 2 without AGENT_LACKS": "no task after a reboot, and told to stop",
}
# These change nothing, because another fact of the same row is stated only beside the one that is dropped.
EQUIVALENT = {
    "host_dead 1 without GIVEN_UP": "a dead host's ports speak only of what is given up",
    "allocation_forgotten 1 without GIVEN_UP": "a client is asked only about what is given up",
    "allocation_forgotten 2 without GIVEN_UP": "a client is asked only about what is given up",
    "allocation_forgotten 3 without GIVEN_UP": "a client is asked only about what is given up",
}


def _weakenings(table):
    """Yields the table with one fact or one grace period dropped, and with each row dropped."""
    for at, proof in enumerate(table):
        timed, rows = proof.for_the_grace_period, {"the row": ()}
        for fact in proof.now | timed:
            rows[fact.name] = (proof._replace(now=proof.now - {fact}, for_the_grace_period=timed - {fact}),)
        for fact in timed:
            rows[f"the grace of {fact.name}"] = (
                proof._replace(now=proof.now | {fact}, for_the_grace_period=timed - {fact}),
            )
        if len(timed) > 1:
            rows["its grace"] = (proof._replace(now=proof.now | timed, for_the_grace_period=set()),)
        nth = sum(other.reason is proof.reason for other in table[: at + 1])
        for dropped in sorted(rows):
            yield (
                f"{proof.reason} {nth} without {dropped}",
                at,
                dropped,
                (*table[:at], *rows[dropped], *table[at + 1 :]),
            )


WEAKENINGS = {name: table for name, _, _, table in _weakenings(AllocationEntry.proofs)}
OF_OTHER_KINDS = {
    f"{rules.__name__}: {name}": (rules, *weakening)
    for rules in SUBJECTS
    if rules is not AllocationEntry
    for name, *weakening in _weakenings(rules.proofs)
}
# As in EQUIVALENT.
IMPLIED = {
    "AgentEntry: agent_superseded 1 without MOVED": "an address is called old only beside a newer one",
    "CatalogCheck: check_ghost 1 without AGENT_LACKS": "no other check is judged",
}
RUNNING = [*stories.MUST_STAY.values(), *stories.NOT_YET.values(), *stories.LIMITS.values()]


def test_the_exceptions_name_weakenings_that_exist():
    assert {*CASES, *EQUIVALENT} <= WEAKENINGS.keys() and IMPLIED.keys() <= OF_OTHER_KINDS.keys()


@pytest.mark.parametrize("name", [name for name in WEAKENINGS if name not in CASES and name not in EQUIVALENT])
def test_the_model_fails(name, monkeypatch):
    monkeypatch.setattr(AllocationEntry, "proofs", WEAKENINGS[name])
    # Only the first and the last invariant are at stake, and erasing memory takes most of a pass.
    monkeypatch.setattr(Run, "_forget_each_field", lambda *_: None)
    bolder = not name.endswith("the row")
    with pytest.raises(LiveEntryRemoved if bolder else StaleEntryStayed):
        for story in RUNNING if bolder else [story for story, _ in stories.MUST_GO.values()]:
            play(story)


@pytest.mark.parametrize(("name", "case"), CASES.items(), ids=CASES)
def test_a_planners_case_fails(name, case, monkeypatch):
    world, expected = (cases.AT_ONCE | cases.AFTER_GRACE)[case]
    at_once, after_grace = (
        cases.test_a_direct_proof_removes_at_once,
        cases.test_indirect_evidence_must_last_the_whole_grace_period,
    )
    check = at_once if case in cases.AT_ONCE else after_grace
    check(world, expected)
    monkeypatch.setattr(AllocationEntry, "proofs", WEAKENINGS[name])
    # A timer is named by its facts, so a case's earlier passes must have had the same table.
    world = cases.port_has_just_closed() if case == "marked, and its port has just closed" else world
    with pytest.raises(AssertionError):
        check(world, expected)


@pytest.mark.parametrize("name", OF_OTHER_KINDS)
def test_a_case_of_another_kind_fails(name, monkeypatch):
    rules, row, dropped, weakened = OF_OTHER_KINDS[name]
    case, timed = OTHER_KINDS[rules][row], bool(rules.proofs[row].for_the_grace_period)
    fact = dropped.removeprefix("the grace of ")
    last = case.short_of.get(dropped, case.stale)
    if dropped == "its grace" or not timed:
        earlier = None
    else:
        earlier = case.stale if dropped == "the row" else case.short_of[fact]

    assert case.goes(rules.kind, earlier, last) == (dropped == "the row")
    monkeypatch.setattr(rules, "proofs", weakened)
    assert case.goes(rules.kind, earlier, last) == (dropped != "the row" and name not in IMPLIED)


def test_the_equivalent_ones_change_no_finding(monkeypatch):
    rng = random.Random(1)
    seen = [observation(rng) for _ in range(300)]
    whole = [plan(one, *how).findings for one, how in seen]
    for name, why in EQUIVALENT.items():
        monkeypatch.setattr(AllocationEntry, "proofs", WEAKENINGS[name])
        assert [plan(one, *how).findings for one, how in seen] == whole, f"{name} matters, unless {why}"
