"""`prune_nodes`: a node leaves Consul only if every `NodeFact` holds."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from math import ceil

from reconciler.model.allocation import NomadNode
from reconciler.model.duration import format_duration
from reconciler.model.entry import Owner
from reconciler.model.finding import Finding, Kind, Reason, Verdict
from reconciler.model.memory import Timers, node_of_timer
from reconciler.model.observation import Observation
from reconciler.model.plural import few_of
from reconciler.model.policy import Policy, Scope
from reconciler.model.read import Found, Unknown
from reconciler.plan.brakes import brake
from reconciler.plan.evidence import Evidence
from reconciler.plan.result import Plan

_TIMER = "prune/"
_SERVER = "it is a Consul server, and those are never pruned"


class NodeFact(Enum):
    """Stated only if observed, and only of a linked node whose `serfHealth` is critical or gone."""

    DOWN_IN_NOMAD = auto()  # Each of its Nomad nodes is down or purged.
    NO_CLIENT_ANSWERS = auto()
    LONG_ENOUGH = auto()
    NO_SERVICES = auto()  # Each entry needs a proof of its own, so none goes with its node.
    NO_LIVING_MEMBER = auto()
    NO_SERVER = auto()


PROOF = frozenset(NodeFact)


def down_in_nomad(evidence: Evidence) -> bool:
    read = isinstance(evidence.observation.nomad.nodes, Found)
    return read and evidence.link is not None and all(client.status == "down" for client in _clients(evidence))


def _clients(evidence: Evidence) -> list[NomadNode]:
    """With those that name no Consul node: without its entry, only its remembered address links such a client."""
    link, known = evidence.link, evidence.observation.nomad.known_nodes.values()
    return [*link.clients, *(c for c in known if not c.consul_node and c.http_addr in link.addresses)] if link else []


def judge_nodes(observation: Observation, policy: Policy, nodes: Sequence[Evidence], planned: Plan) -> Plan:
    """Adds a finding for each linked node that Consul has as dead, and the time for which it has been."""
    if policy.prune_nodes is None or policy.scope is not Scope.CLUSTER:
        return planned
    timers = Timers(observation.memory.timers, observation.now, policy.prune_nodes)
    dead = (e for e in nodes if e.link and e.node.dead_since is not None and policy.covers(e.node.name))
    findings = tuple(
        brake(_judge(e, timers, policy.prune_nodes), observation, policy, planned.breaker, None) for e in dead
    )
    ends = {node: min(left, planned.grace_ends.get(node, left)) for node, left in timers.next_ends.items()}
    running = planned.memory.timers | _unread_timers(observation, nodes) | timers.running
    return replace(
        planned,
        leftovers=planned.leftovers + findings,
        memory=replace(planned.memory, timers=running),
        grace_ends={**planned.grace_ends, **ends},
    )


def outlasts_a_gap(timer: str) -> bool:
    """Whether it is a wait that nobody need watch: the index in its key shows if the host was back meanwhile."""
    return timer.startswith(_TIMER) and not timer.endswith("/0")


def _unread_timers(observation: Observation, nodes: Sequence[Evidence]) -> dict[str, float]:
    """A failed read does not start a wait of days again."""
    unread = {e.node.name for e in nodes if not e.node.whole or isinstance(observation.nomad.nodes, Unknown)}
    waits = {key: since for key, since in observation.memory.timers.items() if outlasts_a_gap(key)}
    no_catalog = not nodes and observation.others is None
    return {key: since for key, since in waits.items() if no_catalog or node_of_timer(key) in unread}


def _judge(evidence: Evidence, timers: Timers, duration: float) -> Finding:
    node, observation, down = evidence.node, evidence.observation, down_in_nomad(evidence)
    members = observation.for_pruning.value if isinstance(observation.for_pruning, Found) else None
    left = timers.left(f"{_TIMER}{node.name}/{node.dead_since}") if down and not evidence.client_answers else duration
    # A client that was up between two passes shows in the time at which Nomad last changed its status.
    left = max([left, *(client.status_updated_at + duration - observation.clock for client in _clients(evidence))])
    observed = {
        NodeFact.DOWN_IN_NOMAD: down,
        NodeFact.NO_CLIENT_ANSWERS: not evidence.client_answers,
        NodeFact.LONG_ENOUGH: not left,
        NodeFact.NO_SERVICES: members and not node.entries,
        NodeFact.NO_LIVING_MEMBER: members and node.name not in members.living,
        NodeFact.NO_SERVER: members and node.name not in members.servers,
    }
    facts = {fact for fact, holds in observed.items() if holds}
    if facts >= PROOF:
        decision = Verdict.REMOVE, Reason.NODE_DEAD, f"dead for Consul and Nomad for {format_duration(duration)}"
    else:
        decision = (
            Verdict.HOLD,
            Reason.UNCONFIRMED,
            f"Consul has it as dead, but {_why_it_stays(evidence, facts, left)}",
        )
    record = {"Node": node.name, "Address": node.address, "DeadSince": node.dead_since}
    return Finding(node.name, node.name, "", None, *decision, kind=Kind.NODE, record=record)


def _why_it_stays(evidence: Evidence, facts: set[NodeFact], left: float) -> str:
    node, observation = evidence.node, evidence.observation
    if isinstance(observation.nomad.nodes, Unknown):
        return str(observation.nomad.nodes)
    if NodeFact.DOWN_IN_NOMAD not in facts:
        client = next(client for client in _clients(evidence) if client.status != "down")
        return f"Nomad has its client {client.name} as {client.status}"
    if NodeFact.NO_CLIENT_ANSWERS not in facts:
        return "its Nomad client answers"
    if any(entry.id == "consul" for entry in node.entries):
        return _SERVER
    if others := [entry for entry in node.entries if entry.owner in {Owner.OTHER, Owner.DECLARED}]:
        cure = f"if they are gone for good, run `remove --node {shlex.quote(node.name)} {shlex.quote(others[0].id)}`"
        return f"it has services that are not Nomad's: {few_of(entry.service for entry in others)}; {cure}"
    if node.entries:
        return "its entries must go first, in an earlier pass"
    if isinstance(observation.for_pruning, Unknown):
        return str(observation.for_pruning)
    if NodeFact.NO_SERVER not in facts:
        return _SERVER
    if NodeFact.NO_LIVING_MEMBER not in facts:
        return "the member list has it alive"
    return f"{format_duration(ceil(left))} of prune_nodes is left"
