"""A Nomad client that has moved to another port, seen from cluster scope."""

from dataclasses import replace

from reconciler.core.address import Address
from reconciler.core.entry import Layer
from reconciler.core.planner import plan
from reconciler.core.policy import Policy, Scope
from tests.core.world import CLIENT, IP, World, client, entry

MOVED = Address(IP, 5656)
OLD = entry("_nomad-client-old", "nomad-client", CLIENT, (Layer.CATALOG,), create_index=10)
NEW = entry("_nomad-client-new", "nomad-client", MOVED, (Layer.CATALOG,), create_index=20)


def removed(servers_have):
    world = World(layers=(), others=(OLD, NEW), clients=(client(address=servers_have),))
    seen = world.observation()
    seen = replace(seen, nodes=(replace(seen.nodes[0], failing=frozenset({OLD.id, NEW.id})),))
    return [finding.id for finding in plan(seen, Policy(scope=Scope.CLUSTER)).findings if finding.verdict == "remove"]


def test_the_old_entry_goes_once_the_servers_have_the_new_address():
    assert removed(servers_have=MOVED) == [OLD.id]


def test_the_new_entry_stays_while_the_servers_still_have_the_old_address():
    assert removed(servers_have=CLIENT) == []
