"""Allocations of which Nomad's servers have lost track, after a restore, a partition or a reboot."""

from dataclasses import replace

import pytest

from reconciler.model.address import Address, Dial
from reconciler.model.finding import Outcome
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.model.policy import Policy
from reconciler.model.read import Found
from reconciler.plan.memory import remember_removals
from tests.plan.world import (
    BOTH,
    CLIENT,
    CLIENT_DOWN,
    CLUSTER,
    DOWN,
    EXECUTOR_ONLY,
    GHOST,
    HIDDEN,
    IP,
    LATER,
    LOST,
    NOT_FOUND,
    NOW,
    RUNS,
    SERVING,
    World,
    allocation,
    allocation_id,
    client,
    entry,
    entry_id,
    port,
    table,
)

ANSWERS = {Address(IP, port()): Dial.ACCEPTED}
REUSED = {allocation_id(2): allocation(number=2, on_port=port())}
NO_PORT = Address(IP, 0)
# A task that runs on after a restore, and the one witness that shows it.
WITNESSES = {
    "its client": World(at=NO_PORT, client_has=Found(True), processes=HIDDEN),
    "its process": World(at=NO_PORT, processes=RUNS),
    "its socket": World(ports=SERVING, processes=HIDDEN),
    "its client, in cluster scope": World(at=NO_PORT, client_has=Found(True), failing={entry_id()}, policy=CLUSTER),
    "its port, in cluster scope": World(dials=ANSWERS, failing={entry_id()}, policy=CLUSTER),
}


def _state_is_locked(world):
    return world.but(memory=Memory(boot="now"))


def _nomad_was_down_for_11_minutes(world):
    down = world.but(read=DOWN, clients=DOWN, index=DOWN)
    return world.but(memory=down.then(NOW - 660).plan().memory)


def _over_1000_were_lost(world):
    numbers = range(2, 1003)
    others = tuple(entry(entry_id(n), at=NO_PORT) for n in numbers)
    watched = world.but(others=others, other_reads={allocation_id(n): allocation(number=n) for n in numbers})
    lost = watched.then(read=NOT_FOUND, other_reads={allocation_id(n): NOT_FOUND for n in numbers})
    return world.but(memory=lost.plan().memory)


def _the_daemons_host_rebooted(world):
    return world.but(memory=world.memory.in_boot("next"))


def _the_entries_came_back_empty(world):
    return world.but(memory=world.but(layers=()).plan().memory)


def _the_nodes_came_back_empty(world):
    return world.but(memory=world.but(clients=(), read=NOT_FOUND).plan().memory)


MISHAPS = (
    _state_is_locked,
    _nomad_was_down_for_11_minutes,
    pytest.param(_over_1000_were_lost, marks=pytest.mark.full),
    _the_daemons_host_rebooted,
    _the_entries_came_back_empty,
    _the_nodes_came_back_empty,
)


@pytest.mark.parametrize("mishap", MISHAPS, ids=lambda mishap: mishap.__name__.strip("_"))
@pytest.mark.parametrize("world", WITNESSES.values(), ids=WITNESSES)
def test_what_runs_on_after_a_restore_is_held_whatever_befalls_the_memory(world, mishap):
    forced = world.but(mode=Mode(force=True))  # No brake may be what holds it.
    restored = mishap(forced.then(NOW - 700)).but(read=NOT_FOUND)
    assert restored.verdict() == restored.then().verdict(NOW + 86_400) == "hold still_serving"


def test_it_is_held_while_its_client_restarts_its_task():
    restarting = World(ports=SERVING).then(read=NOT_FOUND, client_has=Found(True), ports={CLIENT.port})
    assert restarting.verdict() == restarting.then().verdict(LATER - 1) == "hold unconfirmed"
    assert restarting.verdict_after_grace() == "remove allocation_quiet"


@pytest.mark.parametrize("processes", [RUNS, HIDDEN], ids=["it shows", "hidden"])
def test_it_is_held_even_if_nomad_gives_its_port_to_another_allocation(processes):
    held = "hold still_serving" if processes is RUNS else "hold unconfirmed"
    watched = World(ports=SERVING, processes=processes)
    for before in (watched, watched.then(), watched.then(read=NOT_FOUND).then()):
        reused = before.but(read=NOT_FOUND, other_reads=REUSED)
        assert reused.verdict() == reused.verdict_after_grace() == held


def test_a_reboot_forgets_what_was_seen():
    seen = World(ports=SERVING, processes=RUNS).plan().memory
    assert seen.processes and not seen.in_boot("next").processes


def test_one_that_vanishes_before_it_has_an_entry_is_held_once_it_has_one():
    pending = World(allocation("pending", "pending"), layers=())
    started = pending.then(read=NOT_FOUND, layers=BOTH, client_has=Found(True))
    assert started.verdict() == started.verdict_after_grace() == "hold still_serving"


def test_a_purged_jobs_entries_go_though_the_daemon_watched_it_run():
    running = World(ports=SERVING, processes=RUNS)
    purged = running.then(read=NOT_FOUND, ports={CLIENT.port}, processes=table())
    assert purged.verdict() == "remove allocation_forgotten"
    from_afar = World(policy=CLUSTER).then(read=NOT_FOUND).after_a_mark()
    assert from_afar.verdict_after_grace() == "remove allocation_forgotten"


def test_one_that_vanished_and_left_a_trace_goes_after_the_grace_period_and_never_by_its_ports_alone():
    quiet = World(ports=SERVING).then(read=NOT_FOUND, ports={CLIENT.port}, processes=EXECUTOR_ONLY)
    assert quiet.but(processes=HIDDEN).verdict_after_grace() == "hold unconfirmed"
    assert quiet.verdict() == "hold unconfirmed"
    assert quiet.verdict_after_grace() == "remove allocation_forgotten"
    assert quiet.but(client_answers=False).verdict_after_grace() == "remove allocation_quiet"


def test_one_that_was_seen_to_stop_or_whose_client_was_down_goes_at_once():
    stopping = World().then(read=allocation(desired="stop"))
    client_down = World().then(read=DOWN, clients=DOWN, index=DOWN, ports=frozenset())
    for before in (stopping, client_down):
        assert World(NOT_FOUND, memory=before.plan().memory).verdict() == "remove allocation_forgotten"


def test_in_cluster_scope_one_that_was_lost_and_collected_is_held_while_its_client_or_its_port_shows_it():
    cut_off = World(LOST, CLIENT_DOWN, policy=replace(CLUSTER, grace=0))
    back = cut_off.then(read=NOT_FOUND, clients=(client(),))
    for held in (back.but(client_has=Found(True)), back.but(dials=ANSWERS)):
        assert held.verdict() == held.then().verdict() == "hold still_serving"
        assert held.then(whole=False, layers=()).then(whole=True, layers=BOTH).verdict() == "hold still_serving"
        # A check stays critical for good if its token is revoked before it first passes.
        assert held.but(failing={entry_id()}).verdict() == "hold still_serving"
        assert held.but(mode=Mode(force=True)).verdict() == "hold still_serving"

    replaced = cut_off.then(clients=(client("down"), client(key="n2")))
    for gone in (back, replaced):
        assert gone.after_a_mark().verdict_after_grace() == "remove allocation_forgotten"


def test_a_ghost_of_an_allocation_that_never_ends_goes_only_once_told_to_stop_and_quiet_for_the_grace_period():
    ghost = World(read=allocation(desired="stop"), **GHOST)
    quiet = ghost.but(ports=SERVING).then(ports=ghost.ports)
    later, kept = NOW + Policy().grace, "keep allocation_live"
    assert (quiet.verdict(), quiet.then().verdict(later)) == (kept, "remove allocation_quiet")

    assert quiet.but(processes=HIDDEN).then().verdict(later) == kept
    for change in (
        {"read": allocation()},
        {"layers": BOTH, "on_agent": None},
        {"on_agent": DOWN},
        {"processes": RUNS},
        {"ports": SERVING},
        {"dials": {ghost.at: Dial.ACCEPTED}},
    ):
        assert quiet.then(**change).verdict(later) == kept, change


def test_an_entry_that_is_back_after_a_reboots_removal_shows_that_the_client_has_run():
    rebooted = World().rebooted().but(processes=HIDDEN, mode=Mode(before_nomad=True))
    assert rebooted.verdict() == "remove host_rebooted"
    done = [rebooted.finding().ended(Outcome.REMOVED)]
    back = rebooted.but(memory=remember_removals(rebooted.plan().memory, done, rebooted.mode, NOW))
    assert back.verdict() == back.then(NOW + 3600).verdict(NOW + 3600) == "hold nomad_unavailable"
