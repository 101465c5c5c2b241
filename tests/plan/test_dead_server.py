"""A host that ran only a Nomad server, seen from cluster scope."""

from dataclasses import replace

import pytest

from reconciler.model.address import Address
from reconciler.model.memory import Memory
from reconciler.model.observation import Server
from reconciler.model.read import Found
from reconciler.plan.planner import plan
from tests.plan.world import CLUSTER, DOWN, IP, LATER, NOW, World, entry

FAILED = Server(Address(IP, 4648), Address(IP, 4647), alive=False, in_region=True)
ALIVE = replace(FAILED, alive=True)
ENTRIES = tuple(entry(f"_nomad-server-{port}", "nomad", Address(IP, port)) for port in (4646, 4647, 4648))
GONE, KEPT = {"host_dead"}, {"nomad_agent"}


def planned(servers, dead_since, memory, now):
    seen = World(
        layers=(), others=ENTRIES, clients=(), dead_since=dead_since, memory=memory, policy=CLUSTER
    ).observation(now)
    return plan(replace(seen, nomad=replace(seen.nomad, servers=servers)), CLUSTER)


def reasons(plan):
    return {finding.reason for finding in plan.findings}


CASES = {
    "failed": (Found((FAILED,)), 7, GONE),
    "failed, with no serfHealth": (Found((FAILED,)), 0, GONE),
    "only its Consul agent is dead": (Found((ALIVE,)), 7, KEPT),
    "only its Nomad server is dead": (Found((FAILED,)), None, KEPT),
    "another region's": (Found((replace(FAILED, in_region=False),)), 7, KEPT),
    "another cluster's": (Found(()), 7, KEPT),
    "the members were not read": (DOWN, 7, KEPT),
}


@pytest.mark.parametrize(("servers", "dead_since", "expected"), CASES.values(), ids=CASES)
def test_its_entries_go_once_both_gossips_have_had_it_dead_for_the_grace_period(servers, dead_since, expected):
    first = planned(servers, dead_since, Memory(), NOW)
    assert reasons(first) == KEPT
    assert reasons(planned(servers, dead_since, first.memory, LATER)) == expected


@pytest.mark.parametrize(("servers", "expected"), [(Found(()), GONE), (DOWN, KEPT)])
def test_a_server_that_nomad_has_reaped_is_known_from_memory(servers, expected):
    alive = planned(Found((ALIVE,)), None, Memory(), NOW)
    reaped = planned(servers, 7, alive.memory, NOW)
    assert reasons(planned(servers, 7, reaped.memory, LATER)) == expected
