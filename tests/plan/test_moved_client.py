"""A Nomad client that has moved to another port, seen from cluster scope."""

from reconciler.model.address import Address, Dial
from reconciler.model.entry import Layer
from tests.plan.world import CLIENT, CLUSTER, IP, World, client, entry

MOVED = Address(IP, 5656)
OLD = entry("_nomad-client-old", "nomad-client", CLIENT, (Layer.CATALOG,), create_index=10)
NEW = entry("_nomad-client-new", "nomad-client", MOVED, (Layer.CATALOG,), create_index=20)


def removed(servers_have, old_address=Dial.REFUSED):
    world = World(layers=(), others=(OLD, NEW), clients=(client(address=servers_have),), policy=CLUSTER)
    world = world.but(dials={CLIENT: old_address}, failing={OLD.id, NEW.id})
    return [finding.id for finding in world.plan().findings if finding.verdict == "remove"]


def test_the_old_entry_goes_once_the_servers_have_the_new_address():
    assert removed(servers_have=MOVED) == [OLD.id]


def test_the_new_entry_stays_while_the_servers_still_have_the_old_address():
    assert removed(servers_have=CLIENT) == []


def test_an_old_address_that_does_not_refuse_may_be_another_clusters_whatever_its_check_says():
    assert removed(MOVED, Dial.ACCEPTED) == removed(MOVED, Dial.FAILED) == []
