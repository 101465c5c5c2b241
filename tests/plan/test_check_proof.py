"""The proof for checks, over every short history of a check and of what the token may see."""

from dataclasses import dataclass, replace
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from reconciler.model.entry import HealthCheck
from reconciler.model.finding import Outcome
from reconciler.model.mode import Mode
from reconciler.model.observation import SETTLE_TIME, CheckLists
from reconciler.model.policy import Patterns, Policy
from reconciler.model.read import Absent, Found
from reconciler.plan.differences import find_differences
from reconciler.plan.memory import remember_removals
from reconciler.plan.planner import gather_evidence, plan
from tests.plan.world import DENIED, DOWN, NOW, World, entry, entry_id

seeded = settings(max_examples=400, derandomize=True, deadline=None, database=None)
NOMADS = HealthCheck(
    node="host", check_id="_nomad-check-1", status="critical", service_id=entry_id(), service_name="web"
)
OTHERS = [
    structs.replace(NOMADS, **change)
    for change in ({"check_id": "mine"}, {"service_id": "billing-1"}, {"service_id": "", "service_name": ""})
]


@dataclass(frozen=True)
class Look:
    """The truth at one pass, and what the token makes of it."""

    on_agent: bool = False
    has_service: bool = True
    created_at: int = 1
    sight: str = "whole"
    later: float = SETTLE_TIME  # Than the last look.

    def lists(self, check):
        check, held = structs.replace(check, create_index=self.created_at), self.on_agent and self.has_service
        service = Found(None) if self.has_service else Absent()
        listed, service = {
            "whole": (Found(frozenset([check.check_id] * held)), service),
            "list fails": (DOWN, service),
            "service fails": (Found(frozenset([check.check_id] * held)), DOWN),
            "filtered": (Found(frozenset(), filtered=True), service),
            "filtered silently": (Found(frozenset()), DENIED if self.has_service else service),
        }[self.sight]
        return CheckLists((check,), listed, {check.service_id: service})


SIGHTS = ["list fails", "service fails", "filtered", "filtered silently"]
often, seldom = st.sampled_from([True, True, False]), st.sampled_from([False, False, True])
looks = st.builds(
    Look,
    seldom,
    often,
    st.sampled_from([1, 1, 2]),
    st.sampled_from(["whole"] * 6 + SIGHTS),
    st.sampled_from([0.1, SETTLE_TIME]),
)


def passes(history, check=NOMADS, world=World()):
    """Yields each pass's plan. It remembers since when it has seen a difference, as node scope does."""
    now, seen = NOW, {}
    for look in history:
        now += look.later
        observation = world.observation(now)
        observation = replace(observation, nodes=(replace(observation.nodes[0], checks=look.lists(check)),))
        [evidence] = gather_evidence(observation, world.policy)
        seen = {difference: seen.get(difference, now) for difference in find_differences(evidence)}
        yield plan(replace(observation, differences=seen), world.policy)


def checks(planned):
    return [finding for finding in planned.findings if finding.kind == "check"]


def verdicts(history, **options):
    *_, last = passes(history, **options)
    return [finding.outcome or f"{finding.verdict} {finding.reason}" for finding in checks(last)]


@seeded
@given(st.lists(looks, min_size=1, max_size=5))
def test_a_check_goes_exactly_when_the_agent_was_seen_without_it_for_the_settle_time(history):
    stale, lasted = Look(created_at=history[-1].created_at), 0
    for earlier, later in reversed(list(pairwise(history))):
        if {replace(look, later=SETTLE_TIME) for look in (earlier, later)} != {stale}:
            break
        lasted += later.later
    assert verdicts(history) == ["remove check_ghost"] * (lasted >= SETTLE_TIME)


@settings(seeded, max_examples=60)
@given(st.lists(looks, min_size=1, max_size=4), st.sampled_from(OTHERS))
def test_someone_elses_check_never_goes(history, check):
    assert set(verdicts(history, check=check)) <= {"keep not_ours"}
    assert verdicts([Look(), Look()], check=check) == ["keep not_ours"]


def test_an_excluded_service_keeps_its_check_and_so_does_a_node_that_was_not_all_read():
    excluded = World(policy=Policy(exclude=Patterns(services=("web",))))
    assert verdicts([Look(), Look()], world=excluded) == ["keep excluded"]
    assert verdicts([Look(), Look()], world=World(whole=False)) == []


def test_a_sidecars_check_stays_while_its_parent_is_excluded():
    proxy = {"kind": "connect-proxy", "proxy": {"DestinationServiceName": "web"}}
    sidecar = entry(f"{entry_id()}-sidecar-proxy", "web-sidecar-proxy", **proxy)
    check = structs.replace(NOMADS, service_id=sidecar.id, service_name=sidecar.service)
    world, excluding = World(others=(sidecar,)), Policy(exclude=Patterns(services=("web",)))
    assert verdicts([Look(), Look()], check=check, world=world) == ["remove check_ghost"]
    assert verdicts([Look(), Look()], check=check, world=world.but(policy=excluding)) == ["keep excluded"]


def test_a_check_that_keeps_coming_back_is_given_three_tries():
    world = World()
    for _ in range(3):
        *_, last = passes([Look(), Look()], world=world)
        assert [finding.outcome for finding in checks(last)] == [None]
        removed = [finding.ended(Outcome.REMOVED) for finding in checks(last)]
        world = world.but(memory=remember_removals(last.memory, removed, Mode(), NOW))
    assert verdicts([Look(), Look()], world=world) == [Outcome.RETURNED]
