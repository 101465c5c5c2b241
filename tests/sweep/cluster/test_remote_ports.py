"""Which ports of dead hosts are tried. The observations are built by hand: a test cannot lose a hundred hosts."""

from dataclasses import replace

from reconciler.host.ports import DIALS_AT_ONCE
from reconciler.model.address import Address
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.plan.planner import gather_evidence
from reconciler.sweep.observe.remote_ports import addresses_to_dial
from tests.plan.world import CLIENT_DOWN, CLUSTER, IP, LOST, World, client, entry, entry_id

MANY = tuple(entry(entry_id(service=f"s{n}"), at=Address(IP, n)) for n in range(1, 1000))
DEAD = World(LOST, CLIENT_DOWN, dead_since=7, policy=replace(CLUSTER, grace=0))


def tried(world, mode=Mode()):
    return addresses_to_dial(gather_evidence(world.observation(), world.policy), mode)


def test_all_are_tried_before_a_removal_and_else_only_one_round():
    due = DEAD.but(others=MANY)
    braked = due.but(memory=Memory(highest_index=101))
    assert len(tried(due)) == len(tried(braked, Mode(force=True))) == 1000
    assert len(tried(due.but(policy=CLUSTER))) == len(tried(braked)) == DIALS_AT_ONCE


def test_a_containers_address_and_one_that_has_passed_to_another_host_are_not_tried():
    assert tried(DEAD) == {DEAD.at}
    assert not tried(DEAD.but(at=Address("172.17.0.2", 80)))
    assert not tried(DEAD.but(clients=(*CLIENT_DOWN, client(key="n2", consul="successor"))))
