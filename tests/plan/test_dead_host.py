"""A host that is dead for Consul and Nomad, and answers all the same."""

from dataclasses import replace

from reconciler.model.address import Address, Dial
from reconciler.model.observation import Members
from reconciler.model.read import Found
from reconciler.plan.planner import plan
from tests.plan.world import CLIENT, CLIENT_DOWN, CLUSTER, CONTROL, IP, LATER, LOST, NOW, World, entry

HOST = frozenset({"host"})
DEAD = World(LOST, CLIENT_DOWN, policy=CLUSTER, dead_since=7)
PORTLESS = DEAD.but(at=Address(IP, 0))


def planned(world, now, **seen):
    return plan(replace(world.observation(now), **seen), world.policy)


def test_an_entry_stays_until_its_client_has_been_silent_for_the_grace_period():
    answered = planned(PORTLESS.then(), LATER, answering=HOST)
    assert answered.findings[0].verdict == "hold" and "client answers" in answered.findings[0].detail
    silent = PORTLESS.but(memory=answered.memory)
    assert silent.verdict(LATER + 1) == "hold unconfirmed"
    assert silent.then(LATER + 1).verdict(LATER + 1 + CLUSTER.grace) == "remove host_dead"


def test_another_hosts_client_at_that_address_holds_nothing():
    assert planned(PORTLESS.then(), LATER, answering=HOST, readdressed=HOST).findings[0].verdict == "remove"


def test_a_purged_client_that_answers_holds_its_entries_with_no_link():
    purged = PORTLESS.but(clients=(), others=(entry(CONTROL, "nomad-client", CLIENT),))
    assert purged.verdict_after_grace() == "remove host_dead"
    assert purged.but(dials={CLIENT: Dial.ACCEPTED}).verdict_after_grace() == "hold unconfirmed"


def test_a_port_that_refuses_only_tcp_holds_its_entry():
    dials = (Dial.NO_TCP, Dial.REFUSED, Dial.FAILED)
    verdicts = [DEAD.but(dials={DEAD.at: dial}).verdict_after_grace() for dial in dials]
    assert verdicts == ["hold unconfirmed", "remove host_dead", "remove host_dead"]


def test_a_node_is_not_pruned_while_its_client_answers():
    empty = DEAD.but(layers=(), policy=replace(CLUSTER, prune_nodes=1)).then()
    members = Found(Members(frozenset(), frozenset()))
    assert planned(empty, NOW + 1, for_pruning=members).findings[-1].verdict == "remove"
    assert planned(empty, NOW + 1, for_pruning=members, answering=HOST).findings[-1].verdict == "hold"
