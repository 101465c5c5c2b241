"""When a mark is written, and when one that stays counts. These waits are too long for real agents."""

from dataclasses import replace

import pytest

from reconciler.model.address import Address, Dial
from reconciler.model.memory import Memory
from reconciler.model.mode import FleetCount
from reconciler.model.policy import Patterns
from reconciler.model.read import Found
from reconciler.plan.planner import plan
from tests.plan.world import CLIENT, CLUSTER, CONTROL, DOWN, IP, LATER, NOT_FOUND, NOW, World, entry, entry_id, port

HELD, GONE = "hold unconfirmed", "remove allocation_forgotten"


def control(**fields):
    return (entry(CONTROL, "nomad-client", CLIENT, **{"create_index": 1, **fields}),)


DUE = World(NOT_FOUND, policy=CLUSTER, others=control(), fields={"modify_index": 10}).then()
MARKED = DUE.then(
    LATER, fields={"mark": f"10 {CONTROL}", "modify_index": 20}, others=control(mark="1", modify_index=20)
)
SYNCED = MARKED.but(others=control(modify_index=30))


def goes_after(world, seconds):
    seen = world.then(LATER)
    return (seen.verdict(LATER + seconds - 1), seen.verdict(LATER + seconds)) == (HELD, GONE)


def test_an_entry_is_marked_with_the_clients_only_after_the_grace_period():
    assert not DUE.plan(LATER - 1).markings
    [marking] = DUE.plan(LATER).markings
    assert ([entry.id for entry in marking.entries], marking.control.id) == ([entry_id()], CONTROL)


@pytest.mark.parametrize(
    "change",
    [{"pause": Found("")}, {"pause": DOWN}, {"memory": replace(DUE.memory, highest_index=101)}, {"dead_since": 7}],
    ids=["paused", "pause unread", "breaker", "its Consul agent is down"],
)
def test_nothing_is_marked(change):
    assert not DUE.but(**change).plan(LATER).markings


def test_time_alone_is_no_proof():
    assert MARKED.then(LATER).verdict(LATER + 10**6) == HELD


def test_an_erased_control_counts_once_the_sync_has_surely_ended():
    assert goes_after(SYNCED, 30)
    assert SYNCED.plan(LATER).grace_ends == {("service", "host"): 30}


@pytest.mark.parametrize(
    "world",
    [
        SYNCED.but(check_indexes={CONTROL: 30}),
        SYNCED.but(check_indexes=None),
        MARKED.but(others=control(create_index=30, modify_index=30)),
        MARKED.but(others=(*MARKED.others, entry(entry_id(2), at=Address(IP, 2), modify_index=30))),
    ],
    ids=["with a check", "checks unread", "registered anew", "another entry"],
)
def test_a_write_that_may_be_no_full_sync_counts_after_two_of_the_agents_periods(world):
    assert goes_after(world, 240)


def test_those_periods_grow_with_the_cluster():
    seen = replace(SYNCED.but(check_indexes=None).observation(LATER), hosts=2000)
    assert plan(seen, CLUSTER).grace_ends == {("service", "host"): 720}


def test_those_periods_grow_with_the_catalog_where_the_gossip_is_one_small_segment():
    rest = FleetCount(frozenset(map(str, range(2000))))
    seen = replace(SYNCED.but(check_indexes=None).observation(LATER), hosts=3, others=rest)
    assert plan(seen, CLUSTER).grace_ends == {("service", "host"): 720}


def test_a_later_mark_on_the_control_does_not_undo_what_was_seen():
    assert SYNCED.then(LATER, others=control(mark="30", modify_index=40)).verdict(LATER + 30) == GONE


def test_a_mark_that_was_answered_before_the_doubt_arose_is_written_again():
    stranger = SYNCED.but(memory=Memory(boot="now")).then(NOW)
    assert stranger.verdict(LATER + 10**6) == HELD and stranger.plan(LATER).markings


def test_an_erased_mark_is_written_again_only_after_a_pause():
    erased = SYNCED.but(fields={"modify_index": 31}).then(LATER + 1)
    assert erased.verdict(LATER + 120) == "hold still_serving" and not erased.plan(LATER + 120).markings
    assert erased.plan(LATER + 121).markings


def test_a_sidecar_with_no_parent_is_never_marked_and_goes_only_if_its_port_refuses():
    key = f"{entry_id()}-sidecar-proxy"
    lone = World(NOT_FOUND, policy=CLUSTER, layers=(), others=(entry(key, kind="connect-proxy"),))

    def verdict(world, now):
        planned = world.then().plan(now)
        assert not planned.markings
        return planned.findings[0].verdict

    assert (verdict(lone, NOW + 239), verdict(lone, NOW + 240)) == ("hold", "remove")
    assert verdict(lone.but(dials={Address(IP, port()): Dial.FAILED}), NOW + 240) == "hold"


def test_a_mark_that_went_without_its_control_is_written_again_after_a_pause():
    alone = DUE.then(LATER, fields={"mark": "10", "modify_index": 20}, others=control(modify_index=19)).then(LATER)
    due = LATER + 120
    assert not alone.plan(due - 1).markings
    assert [marking.control.id for marking in alone.plan(due).markings] == [CONTROL]

    refused_again = alone.then(due, fields={"mark": "20", "modify_index": 30})
    assert not refused_again.then(due).plan(due + 119).markings
    answered = alone.then(due, fields={"mark": f"20 {CONTROL}", "modify_index": 30}, others=control(modify_index=40))
    assert answered.then(due).verdict(due + 30) == GONE
    assert not MARKED.then(LATER).plan(LATER + 10**6).markings


def test_an_excluded_client_entry_is_not_marked():
    policy = replace(CLUSTER, exclude=Patterns(services=("nomad-client",)))
    assert [marking.control for marking in DUE.but(policy=policy).plan(LATER).markings] == [None]


def test_an_ordinary_service_of_a_newer_consul_is_marked():
    """The fields are from Consul's source: the tests' Consul is older."""
    proxy = {"Mode": "", "MeshGateway": {}, "Expose": {}, "TransparentProxy": {}}
    newer = {"proxy": proxy, "connect": {}, "peer_name": "", "ports": None, "locality": {"Region": "a", "Zone": "b"}}
    assert DUE.but(fields=DUE.fields | newer).plan(LATER).markings
    assert not DUE.but(fields=DUE.fields | newer | {"connect": {"Native": True}}).plan(LATER).markings
