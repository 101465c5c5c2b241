"""The proofs for checks, dead nodes and login tokens, in the state machine."""

from dataclasses import replace

import pytest

from reconciler.model.address import Dial
from reconciler.model.memory import Memory
from reconciler.model.mode import FleetCount
from reconciler.model.observation import (
    ConsulNode,
    IdentityToken,
    LoginToken,
    Members,
    NomadView,
    Observation,
    WorkloadTokens,
)
from reconciler.model.policy import Patterns, Policy, Scope
from reconciler.model.read import Absent, Found
from reconciler.model.registry import Registry
from reconciler.plan.planner import plan
from tests.plan.machine.run import play
from tests.plan.test_registry import PORT, record
from tests.plan.world import CLIENT, DOWN, LOST, client

DEAD = "cluster, start docker none, power_cut, wait 30"
CUT_OFF = "cluster, start docker nat, partition, wait 30"


@pytest.mark.parametrize("after", ["", ", collect_nodes", ", lose_serf_health"])
def test_a_dead_hosts_node_and_tokens_go(after):
    run = play(f"{DEAD}{after}, wait 121, wait 301")
    assert (run.pruned, run.revoked) == ({"a"}, {0})


def test_a_replaced_clients_tokens_stay_until_its_host_is_dead():
    """Its task runs on, and the new client has taken its entry away."""
    replaced = "cluster, leak nowhere, start docker none, wipe_client, wait 61, wait 121, wait 121"
    assert play(replaced).revoked == set()
    assert play(f"{replaced}, power_cut, wait 30, wait 121, wait 121").revoked == {0}


@pytest.mark.parametrize(
    "story",
    [
        f"{CUT_OFF}, wait 660, wait 660",
        "cluster, start docker none, lose_gossip, wait 660, wait 660",
        "cluster, start docker none @2, power_cut @2, wait 660, wait 660",
        "cluster, start docker nat, wipe_client, wait 1, wait 660, wait 660",
    ],
    ids=["only Nomad has lost it", "only Consul has", "it is another cluster's", "a task outlives its client"],
)
def test_nothing_goes_on_one_witness(story):
    run = play(story)
    assert (run.pruned, run.revoked) == (set(), set())


def test_only_the_check_that_its_agent_has_dropped_goes():
    run = play("node, start docker none, start docker none, fail agent-checks, mend, drop_check")
    assert run.unchecked == {1}


WITHDRAWN = "cluster, leak nowhere, start docker nat lingers, stop"  # It runs on, with no entry.
STAY = {
    "a node that has not been dead for long": f"{DEAD}, wait 121, wait 1",
    "a node with entries": f"{DEAD}, sleep, wait 660, wake",
    "a Consul server": f"{DEAD}, promote, wait 121, wait 660",
    "a token on a living host": f"{WITHDRAWN}, wait 1, crash_client, wait 30, wait 121",
    "a token of a node with entries": "cluster, start docker none waits, partition, lose_gossip, wait 30, wait 121",
}


@pytest.mark.parametrize("story", STAY.values(), ids=STAY)
def test_the_model_sees_no_wrong_removal_of(story):
    play(story)


DAY = 86_400
POLICY = Policy(Scope.CLUSTER, prune_nodes=DAY)


def seen(*clients, now=DAY, dead_since=7, living=(), **fields):
    """An empty node whose `serfHealth` has been critical for a day."""
    nomad = NomadView(Found(1), Found({c.id: c for c in clients or [client("down")]}))
    memory = Memory(timers={"node/host/DOWN_IN_NOMAD+NO_CLIENT_ANSWERS@7": 0}, links={"host": frozenset({str(CLIENT)})})
    members = Found(Members(frozenset(living), frozenset()))
    node = ConsulNode("host", dead_since=dead_since)
    return replace(Observation(now, "dc1", (node,), memory, nomad=nomad, clock=now, for_pruning=members), **fields)


def pruned(observation, policy=POLICY):
    return [finding.verdict for finding in plan(observation, policy).findings] == ["remove"]


STAYS = {
    "a second early": seen(now=DAY - 1),
    "it was back in Consul": seen(dead_since=9),
    "it was back in Nomad": seen(client("down", status_updated_at=5)),
    "Nomad waits for it to reconnect": seen(client("disconnected")),
    "a ready client has lost its Consul attributes": seen(client("ready", consul="")),
    "the member list has it alive": seen(living=["host"]),
    "the member list was not read": seen(for_pruning=DOWN),
    "Nomad was not read": seen(nomad=NomadView(DOWN, DOWN)),
    "it is paused": seen(pause=Found("")),
    "Nomad was restored": seen(memory=replace(seen().memory, highest_index=2)),
}


@pytest.mark.parametrize("observation", STAYS.values(), ids=STAYS)
def test_a_node_stays_if(observation):
    assert pruned(seen()) and not pruned(observation)


def test_a_node_stays_unless_asked_for_and_covered():
    assert not pruned(seen(), replace(POLICY, prune_nodes=None))
    assert not pruned(seen(), replace(POLICY, exclude=Patterns(nodes=("ho*",))))
    assert not pruned(seen(), replace(POLICY, include=Patterns(services=("web",))))


@pytest.mark.parametrize(("others", "breaker"), [(20, ""), (19, "5 of 24 nodes")])
def test_the_breaker_counts_pruned_nodes_among_all_nodes_too(others, breaker):
    fleet = frozenset(f"other{n}" for n in range(others - 1))
    memory = replace(seen().memory, cleaned={f"pruned{n}": DAY for n in range(5)})
    planned = plan(seen(memory=memory, others=FleetCount(fleet, fleet)), POLICY)
    assert planned.breaker.partition(" look")[0] == breaker


def test_a_new_host_at_the_same_address_does_not_keep_it():
    assert pruned(seen(client("ready", consul="another")))


@pytest.mark.parametrize(
    "failed",
    [{"nomad": NomadView(DOWN, DOWN)}, {"nodes": ()}, {"nodes": (ConsulNode("host", whole=False),)}],
    ids=["Nomad", "the catalog", "the node"],
)
def test_a_failed_read_does_not_start_the_wait_again(failed):
    memory = plan(seen(now=DAY / 2, **failed), POLICY).memory
    assert pruned(seen(memory=memory))


def revoked(token, *clients, read=Absent(1), living=(), **fields):
    """With no entry left anywhere, and no grace period."""
    tokens = WorkloadTokens((token,), "own", True) if isinstance(token, IdentityToken) else None
    nomad = NomadView(Found(1), Found({c.id: c for c in clients}), {"a": read})
    fields = {"members": Found(frozenset(living)), "tokens": tokens or WorkloadTokens((), "", True, (token,))} | fields
    planned = plan(seen(nomad=nomad, **fields), Policy(Scope.CLUSTER, 0, revoke_tokens=True))
    [finding] = (finding for finding in planned.findings if finding.kind == "token")
    return finding.verdict == "remove"


IDENTITY, LOGIN = IdentityToken("t", "web", "own", "a"), LoginToken("t", "web", "n1")


@pytest.mark.parametrize(("token", "read"), [(IDENTITY, LOST), (IDENTITY, Absent(1)), (LOGIN, LOST)])
def test_a_token_stays_while_its_task_may_run_where_the_catalog_does_not_show_it(token, read):
    down = client("down")
    assert revoked(token, down, read=read)
    assert not revoked(token, down, read=read, living=["host"])
    assert not revoked(token, down, client(key="new"), read=read, living=["host"])
    assert not revoked(token, down, read=read, answering=frozenset({"host"}))
    assert not revoked(token, down, read=read, members=DOWN)
    assert not revoked(token, client("down", datacenter="dc2"), read=read)


def test_a_forgotten_allocations_token_stays_while_a_ready_client_has_no_living_consul_agent():
    assert revoked(IDENTITY, client(), living=["host"]) and not revoked(IDENTITY, client())


def test_a_login_token_stays_while_a_record_of_its_node_accepts_connections():
    registry = Registry((record(node="n1"),), {"a": Absent(1)}, ports={PORT: Dial.ACCEPTED})
    assert not revoked(LOGIN, client("down"), registry=registry)


@pytest.mark.parametrize("state", Dial)
def test_a_login_token_goes_only_if_its_nodes_records_were_tried_and_do_not_serve(state):
    registry = Registry((record(node="n1"),), {"a": Absent(1)}, ports={PORT: state})
    assert revoked(LOGIN, client("down"), registry=registry) == (state in {Dial.REFUSED, Dial.FAILED})


def test_a_login_token_stays_while_the_registry_is_unread():
    assert not revoked(LOGIN, client("down"), registry=Registry(whole=False, warning="no answer"))


def test_a_login_token_stays_while_its_node_is_ready_and_has_lost_its_consul_attributes():
    remembered = Memory(token_nodes={"n1": "host"})
    assert revoked(LOGIN, memory=remembered) and not revoked(LOGIN, client(consul=""), memory=remembered)
