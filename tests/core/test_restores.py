"""Allocations of which Nomad's servers have lost track, after a restore, a partition or a reboot."""

from dataclasses import replace

from reconciler.core.entry import Layer
from reconciler.core.observation import Dial
from reconciler.core.planner import plan
from reconciler.core.policy import Policy, Scope
from reconciler.core.read import Absent
from tests.core.world import (
    BOTH,
    CLIENT,
    DOWN,
    LOST,
    NOT_FOUND,
    NOW,
    World,
    allocation,
    allocation_id,
    client,
    entry_id,
    port,
)

SERVING = World(read=NOT_FOUND, ports={CLIENT.port, port()})
WATCHED = World(policy=Policy(continuous=True))


def test_it_is_held_while_its_task_restarts_and_goes_once_quiet_for_the_grace_period():
    quiet = World(read=NOT_FOUND, memory=SERVING.plan().memory)
    assert quiet.verdict() == "hold unconfirmed"

    later = replace(quiet, memory=quiet.plan().memory)
    assert later.verdict(NOW + Policy().grace) == "remove allocation_quiet"


def test_its_port_counts_even_if_nomad_gives_it_to_another_allocation():
    reused = replace(SERVING, other_reads={allocation_id(2): allocation(number=2, on_port=port())})

    assert replace(reused, memory=SERVING.plan().memory).verdict() == "hold still_serving"
    assert reused.verdict() == "remove allocation_forgotten"


def test_the_port_of_one_that_vanished_counts_even_if_nomad_gives_it_away_at_once():
    reused = {allocation_id(2): allocation(number=2, on_port=port())}
    vanished = WATCHED.but(ports=SERVING.ports).then(read=NOT_FOUND, other_reads=reused)
    assert vanished.verdict() == vanished.then().verdict(NOW + Policy().grace) == "hold still_serving"


def test_a_reboot_forgets_it():
    assert SERVING.plan().memory.survivors
    assert not SERVING.plan().memory.in_boot("next").survivors


def test_one_that_vanishes_under_a_daemons_eyes_is_held_without_any_sign_of_life():
    vanished = WATCHED.then(read=NOT_FOUND)
    assert vanished.verdict() == vanished.then().then().verdict(NOW + 86_400) == "hold breaker"
    assert vanished.then(policy=Policy()).verdict() == "hold breaker"
    assert vanished.then(policy=Policy(force=True)).verdict() == "remove allocation_forgotten"


def test_one_that_vanishes_before_it_has_an_entry_is_held_once_it_has_one():
    pending = WATCHED.but(read=allocation("pending", "pending"), layers=())
    unlisted = pending.observation()
    unlisted = replace(unlisted, memory=pending.plan().memory, nomad=replace(unlisted.nomad, allocations={}))
    assert WATCHED.but(read=NOT_FOUND, memory=plan(unlisted, WATCHED.policy).memory).verdict() == "hold breaker"


def test_an_outage_of_the_servers_does_not_end_the_watch():
    outage = WATCHED.then(read=DOWN, clients=DOWN, index=DOWN)
    assert WATCHED.but(memory=outage.plan().memory, read=NOT_FOUND).verdict() == "hold breaker"


def test_one_that_vanished_goes_once_its_ports_were_quiet_for_the_grace_period():
    quiet = WATCHED.but(ports=SERVING.ports).then(read=NOT_FOUND, ports={CLIENT.port})
    assert quiet.verdict() == "hold unconfirmed"
    assert quiet.then().verdict(NOW + Policy().grace) == "remove allocation_quiet"


def test_one_that_was_seen_to_stop_or_whose_client_was_down_has_not_vanished():
    stopping = WATCHED.then(read=allocation(desired="stop"))
    client_down = WATCHED.then(read=DOWN, clients=DOWN, index=DOWN, ports=frozenset())
    for before in (stopping, client_down):
        assert WATCHED.but(memory=before.plan().memory, read=NOT_FOUND).verdict() == "remove allocation_forgotten"


def test_from_afar_one_that_was_lost_on_a_live_host_is_held_once_it_is_collected():
    cut_off = World(read=LOST, clients=(client("down"),), policy=Policy(Scope.CLUSTER, grace=0))
    back = cut_off.then(read=NOT_FOUND, clients=(client(),))
    assert back.verdict() == back.then().verdict() == "hold unconfirmed"
    assert back.then(whole=False, layers=()).then(whole=True, layers=BOTH).verdict() == "hold unconfirmed"
    # A check stays critical for good if its token is revoked before it first passes.
    assert back.but(failing={entry_id()}).verdict() == "hold unconfirmed"

    gone = "remove allocation_forgotten"
    assert back.but(policy=replace(back.policy, force=True)).verdict() == gone
    assert back.then(dead_since=7).then(dead_since=None).verdict() == gone
    assert cut_off.then(clients=(client("down"), client(key="n2"))).verdict() == gone


def test_a_ghost_of_an_allocation_that_never_ends_goes_only_once_told_to_stop_and_quiet_for_the_grace_period():
    ghost = World(read=allocation(desired="stop"), layers=(Layer.CATALOG,), on_agent=Absent())
    quiet = ghost.but(ports=SERVING.ports).then(ports=ghost.ports)
    later, kept = NOW + Policy().grace, "keep allocation_live"
    assert (quiet.verdict(), quiet.then().verdict(later)) == (kept, "remove allocation_quiet")

    assert ghost.then().verdict(later) == kept
    for change in (
        {"read": allocation()},
        {"layers": BOTH, "on_agent": None},
        {"on_agent": DOWN},
        {"ports": SERVING.ports},
        {"dials": {ghost.at: Dial.ACCEPTED}},
    ):
        assert quiet.then(**change).verdict(later) == kept, change


def test_an_entry_that_is_back_after_a_reboots_removal_shows_that_the_client_has_run():
    rebooted = World().rebooted()
    assert rebooted.verdict() == "remove host_rebooted"
    back = rebooted.but(memory=replace(rebooted.memory, removals={f"host/{entry_id()}": (NOW,)}))
    assert back.verdict() == back.then(NOW + 3600).verdict(NOW + 3600) == "hold nomad_unavailable"
