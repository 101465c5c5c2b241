"""Dead Consul nodes, which `prune_nodes` takes out of the catalog and the member list."""

import shlex
from dataclasses import dataclass
from enum import Enum, auto

from reconciler.model.allocation import NomadNode
from reconciler.model.entry import Owner
from reconciler.model.finding import Kind, Reason
from reconciler.model.memory import place_of
from reconciler.model.plural import few_of
from reconciler.model.policy import Scope
from reconciler.model.read import Found, Unknown
from reconciler.plan.evidence import Evidence, Pass
from reconciler.plan.judge import Facts, Identity, Observed, Proof, Stay, Subject, Wait, unconfirmed

_SERVER = "it is a Consul server, and those are never pruned"


class F(Enum):
    DOWN_IN_NOMAD = auto()  # Each of its Nomad nodes is down or purged.
    NO_CLIENT_ANSWERS = auto()
    NO_SERVICES = auto()  # Each entry needs a proof of its own, so none goes with its node.
    NO_LIVING_MEMBER = auto()
    NO_SERVER = auto()


@dataclass
class DeadNode(Subject):
    """A linked node whose `serfHealth` is critical or gone. Its grace period is `prune_nodes`."""

    kind = Kind.NODE
    proofs = (
        Proof(
            Reason.NODE_DEAD,
            {F.NO_SERVICES, F.NO_LIVING_MEMBER, F.NO_SERVER},
            {F.DOWN_IN_NOMAD, F.NO_CLIENT_ANSWERS},
            "so has Nomad, both for as long as prune_nodes says",
        ),
    )

    evidence: Evidence
    period: float

    @classmethod
    def subjects(cls, this: Pass) -> list[Subject]:
        if (period := this.policy.prune_nodes) is None or this.policy.scope is not Scope.CLUSTER:
            return []
        _keep_unread_waits(this)
        return [cls(this, e, period) for e in this.nodes if e.link and e.node.dead_since is not None]

    def identity(self) -> Identity:
        node = self.evidence.node
        record = {"Node": node.name, "Address": node.address, "DeadSince": node.dead_since}
        return Identity(node.name, node.name, "", None, record)

    def timed_as(self) -> str:
        return str(self.evidence.node.dead_since)

    def said(self) -> str:
        return "Consul has it as dead"

    def grace_left(self, proof: Proof, period: float | None = None) -> float:
        # A client that was up between two passes shows in the time at which Nomad last changed its status.
        changes = (client.status_updated_at - self.this.observation.clock for client in _clients(self.evidence))
        return max([super().grace_left(proof, self.period), *(at + self.period for at in changes)])

    def observed(self) -> Observed:
        node, read = self.evidence.node, self.this.observation.for_pruning
        members = read.value if isinstance(read, Found) else None
        return {
            F.DOWN_IN_NOMAD: down_in_nomad(self.evidence),
            F.NO_CLIENT_ANSWERS: not self.evidence.client_answers,
            F.NO_SERVICES: members and not node.entries,
            F.NO_LIVING_MEMBER: members and node.name not in members.living,
            F.NO_SERVER: members and node.name not in members.servers,
        }

    def why_it_stays(self, facts: Facts, wait: Wait | None) -> Stay:
        doubt = f"{wait.time_left} of prune_nodes is left" if wait else _doubt(self.evidence, facts)
        return unconfirmed(f"{self.said()}, but {doubt}")


def down_in_nomad(evidence: Evidence) -> bool:
    read = isinstance(evidence.observation.nomad.nodes, Found)
    return read and evidence.link is not None and all(client.status == "down" for client in _clients(evidence))


def _clients(evidence: Evidence) -> list[NomadNode]:
    """With those that name no Consul node: without its entry, only its remembered address links such a client."""
    link, known = evidence.link, evidence.observation.nomad.known_nodes.values()
    return [*link.clients, *(c for c in known if not c.consul_node and c.http_addr in link.addresses)] if link else []


def outlasts_a_gap(timer: str) -> bool:
    """Whether it is a wait that nobody need watch: the index in its key shows if the host was back meanwhile."""
    return place_of(timer)[0] == Kind.NODE and not timer.endswith("@0")


def _keep_unread_waits(this: Pass) -> None:
    """A failed read does not start a wait of days again."""
    observation = this.observation
    unread = {node.name for node in observation.nodes if not node.whole or isinstance(observation.nomad.nodes, Unknown)}
    no_catalog = not observation.nodes and observation.others is None
    for key in filter(outlasts_a_gap, observation.memory.timers):
        if no_catalog or place_of(key)[1] in unread:
            this.timers.began(key)


def _doubt(evidence: Evidence, facts: Facts) -> str:
    node, observation = evidence.node, evidence.observation
    if isinstance(observation.nomad.nodes, Unknown):
        return str(observation.nomad.nodes)
    if F.DOWN_IN_NOMAD not in facts:
        client = next(client for client in _clients(evidence) if client.status != "down")
        return f"Nomad has its client {client.name} as {client.status}"
    if F.NO_CLIENT_ANSWERS not in facts:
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
    return "the member list has it alive" if F.NO_SERVER in facts else _SERVER
