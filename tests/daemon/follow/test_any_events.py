"""The daemon's real loop under any sequence of events, some of them lost.

Consul, Nomad and the host are stand-ins here: so many runs, each a minute or more long, need a virtual clock.

- By the next audit, and the grace period after it, the daemon's verdicts and breaker are those of a full pass.
- No removal rests on a cached read, and none takes the entry of an allocation that runs and is wanted.
- With nothing lost, a finished allocation's entry goes within a second. An idle daemon does little.

A failure ends with its story, which `play` runs again and `shortest` cuts down.
"""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from reconciler.model.finding import Reason
from tests.daemon.follow.story import play
from tests.daemon.follow.world import DELAYING, LOSSLESS

WAITS = ("0", "0", "0.02", "0.3", "1.5", "6", "10", "1r", "2r", "3r", "5r", "8r", "13r")
SEEDED = settings(
    phases=[Phase.generate], derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
pytestmark = pytest.mark.filterwarnings("ignore::async_solipsism.ResolutionWarning")
each_scope = pytest.mark.parametrize("scope", ["node", "cluster"])


@each_scope
@pytest.mark.parametrize("steps", [LOSSLESS, LOSSLESS + DELAYING * 2], ids=["lossless", "lossy"])
@pytest.mark.parametrize("examples", [8, pytest.param(60, marks=pytest.mark.full)])
def test_the_promises_hold_after_any_events(scope, steps, examples):
    step = st.builds("{} {} {}".format, st.sampled_from(steps), st.integers(0, 11), st.sampled_from(WAITS))

    @settings(SEEDED, max_examples=examples)
    @given(st.lists(step, min_size=8, max_size=24))
    def check(story):
        play(", ".join([scope, *story]))

    check()


@each_scope
def test_the_audit_finds_an_end_whose_event_was_lost(scope):
    assert play(f"{scope}, lose_events 0 0, complete 0 0").reasons == {Reason.ALLOCATION_FINISHED}


@pytest.mark.parametrize(
    ("story", "reason"),
    [
        ("node, update 0 0", Reason.SERVICE_UNDECLARED),
        ("node, withdraw 0 0, lose 0 0", Reason.CATALOG_GHOST),
        ("cluster, stray 0 0", Reason.ALLOCATION_FORGOTTEN),
        ("cluster, die 1 0", Reason.HOST_DEAD),
    ],
)
def test_a_removal_in_doubt_reads_its_whole_node_afresh(story, reason):
    assert play(story).reasons == {reason}


def test_the_breaker_counts_hosts_that_other_passes_judged():
    run = play("cluster, die 1 2, die 2 2, die 3 0")
    assert (run.reasons, run.status.report.breaker[:12]) == (set(), "3 of 5 nodes")


def test_a_node_that_has_left_the_catalog_does_not_count_for_the_breaker():
    assert play("cluster, leave 3 12, die 1 0, die 2 0").status.report.breaker.startswith("2 of 4 nodes")


def test_an_entry_goes_again_after_a_restore_to_the_index_that_was_last_audited():
    run = play("cluster, start 1 0.1, snapshot 0 0, complete 0 0.1, restore_consul 0 0")
    assert len(run.world.consul.catalog["host0"]) == 2


def test_a_node_is_audited_after_a_restore_to_the_index_that_was_last_audited():
    run = play("node, complete 0 0, complete 0 6, restore_nomad 0 0")
    assert Reason.NOT_REGISTERED in {finding.reason for finding in run.status.report.findings}
