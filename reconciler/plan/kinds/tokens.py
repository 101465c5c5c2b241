"""Consul tokens of Nomad's tasks. One is stale only if no task behind it can still run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from reconciler.model.address import Dial
from reconciler.model.allocation import IN_DOUBT, AllocationState, NomadNode
from reconciler.model.finding import Kind, Reason, Verdict
from reconciler.model.observation import IdentityToken, LoginToken, NomadView, Observation, WorkloadTokens
from reconciler.model.read import Found, Unknown
from reconciler.model.registry import Registry
from reconciler.plan.evidence import Pass
from reconciler.plan.judge import AT_ONCE, Facts, Identity, Observed, Proof, Stay, Subject, Wait, unconfirmed, unread
from reconciler.plan.kinds.nomad_records import by_allocation

_QUIET = {Dial.REFUSED, Dial.FAILED}


class F(Enum):
    NO_ENTRIES = auto()  # A Connect task that serves has an entry. For a login token, no record may serve either.
    # Of an identity token's allocation.
    OWN_CLUSTER = auto()
    FINISHED = auto()
    GIVEN_UP = auto()  # Lost or not found. That alone is no proof.
    CANNOT_RUN_UNSEEN = auto()  # Its host is dead. If that is not known, the catalog would show it on any other.
    # Of a login token's node. Stated only where Nomad has, or had, it on a Consul node of this datacenter.
    NODE_GONE = auto()  # Down or purged.
    HOST_DEAD = auto()  # A new client there is not enough: the old one's tasks may run on, with no entry.


class _Fleet:
    """What is worked out once for all tokens."""

    def __init__(self, observation: Observation, tokens: WorkloadTokens) -> None:
        self._observation, self._registry = observation, observation.registry or Registry()
        self.cluster, self.all_seen = tokens.own_cluster, tokens.all_entries_seen
        self.all_read = self.all_seen and self._registry.whole  # Nomad's records too.
        self.with_entries = {key for node in observation.nodes for key in node.allocations}
        self.dead_since = {node.name: node.dead_since for node in observation.nodes if node.dead_since}
        self.hosts = hosts_of_logins(observation)
        clients = [(client, _host_of(client, observation)) for client in observation.nomad.known_nodes.values()]
        living, self.dead = frozenset[str](), set[str]()
        if isinstance(observation.members, Found):
            # A host is dead if it is no living member, and no Nomad client there is up or answers.
            living, up = observation.members.value, {host for client, host in clients if client.status != "down"}
            named = {host for _, host in clients}.union(self.hosts.values())
            self.dead = named - living - up - observation.answering - {""}
        # The Nomad nodes whose tasks may have no entry: neither dead, nor ready beside a living Consul agent.
        self.unwatched = [c.name for c, host in clients if host not in (living if c.status == "ready" else self.dead)]

    @cached_property
    def serving(self) -> defaultdict[str, set[str]]:
        """Hosts by Nomad node. An allocation that Nomad does not know may be any of its host's, and is under ""."""
        serving = defaultdict[str, set[str]](set)
        for node in self._observation.nodes:
            for read in map(self._observation.nomad.allocation, node.allocations):
                serving[read.value.node_id if isinstance(read, Found) else ""].add(node.name)
        for one in by_allocation(self._registry):
            quiet = _QUIET | {Dial.UNTRIED} if one.state is AllocationState.FINISHED else _QUIET
            for record in one.records:
                if record.endpoint and self._registry.port(record.endpoint) not in quiet:
                    serving[record.node_id].add(self.hosts.get(record.node_id, ""))
        return serving


@dataclass
class AllocationToken(Subject):
    """A service identity token. Nomad's servers made them before 1.10, and may fail to revoke them."""

    kind = Kind.TOKEN
    switch = "revoke_tokens"
    proofs = (
        Proof(Reason.ALLOCATION_FINISHED, {F.OWN_CLUSTER, F.FINISHED}, AT_ONCE),
        Proof(
            Reason.ALLOCATION_FORGOTTEN,
            set(),
            {F.OWN_CLUSTER, F.GIVEN_UP, F.NO_ENTRIES, F.CANNOT_RUN_UNSEEN},
            "it has no entries",
        ),
    )

    token: IdentityToken
    fleet: _Fleet

    def __post_init__(self) -> None:
        nomad, allocation = self.this.observation.nomad, self.token.allocation
        self._read, self._state = nomad.allocation(allocation), nomad.state_of(allocation)
        self._client = nomad.known_nodes.get(self._read.value.node_id) if isinstance(self._read, Found) else None
        named = self._client.consul_node if self._client else None
        self._datacenter, self._host = named or (self.this.observation.datacenter, "")

    @classmethod
    def subjects(cls, this: Pass) -> list[Subject] | None:
        if this.observation.others is not None:  # Only the whole catalog can show that an allocation has no entry.
            return None
        if (tokens := this.observation.tokens) is None or not tokens.identities:
            return []
        fleet = _Fleet(this.observation, tokens)
        return [cls(this, token, fleet) for token in tokens.identities]

    def identity(self) -> Identity:
        return Identity("", self.token.accessor, self.token.service, self.token.allocation)

    def names(self) -> tuple[Sequence[str], Sequence[str]]:
        return [self._host] if self._host else [], [self.token.service]

    def said(self) -> str:
        if self._state is AllocationState.NOT_FOUND:
            return "Nomad does not know its allocation"
        return f"its allocation is {self._state}"

    def observed(self) -> Observed:
        return {
            F.OWN_CLUSTER: self.token.cluster == self.fleet.cluster,
            F.FINISHED: self._state is AllocationState.FINISHED,
            F.GIVEN_UP: self._state in IN_DOUBT,
            F.NO_ENTRIES: not self._entries(),
            F.CANNOT_RUN_UNSEEN: not self._where_it_may_run(),
        }

    def why_it_stays(self, facts: Facts, wait: Wait | None) -> Stay:
        token, maker = self.token, f"made by the Nomad cluster {self.token.cluster}"
        if self.fleet.cluster and F.OWN_CLUSTER not in facts:
            return Stay(Verdict.KEEP, Reason.OTHER_CLUSTER, maker)
        if held := unread(self._read):
            return held
        if self._state is AllocationState.LIVE:
            return Stay(Verdict.KEEP, Reason.ALLOCATION_LIVE, self.said())
        if not self.fleet.cluster:
            return unconfirmed(f"{maker}; if it is this one, set cluster.nomad_cluster_id to that")
        if wait:
            return unconfirmed(f"{self.said()}, and {wait}")
        doubt = self._entries() or f"{self._where_it_may_run()}; {_how_to_revoke(token.accessor)}"
        return unconfirmed(f"{self.said()}, but {doubt}")

    def _entries(self) -> str:
        if self.token.allocation in self.fleet.with_entries:
            return "it still has entries"
        all_seen = self.fleet.all_seen and self._datacenter == self.this.observation.datacenter
        return "" if all_seen else "it may have entries that were not seen"

    def _where_it_may_run(self) -> str:
        observation, unwatched = self.this.observation, self.fleet.unwatched
        if isinstance(observation.members, Unknown):
            return str(observation.members)
        if self._state is AllocationState.NOT_FOUND:
            return f"the catalog would not show its task on {min(unwatched)}" if unwatched else ""
        dead = self._client and _host_of(self._client, observation) in self.fleet.dead
        return "" if dead else "nothing shows that its host is dead"


@dataclass
class NodeToken(Subject):
    """A login token. It names only its Nomad node, so it is stale only when all that ran on that node has ended."""

    kind = Kind.TOKEN
    switch = "revoke_tokens"
    proofs = (Proof(Reason.HOST_DEAD, set(), {F.NODE_GONE, F.HOST_DEAD, F.NO_ENTRIES}, "its host is dead"),)

    token: LoginToken
    host: str
    fleet: _Fleet

    @classmethod
    def subjects(cls, this: Pass) -> list[Subject] | None:
        if this.observation.others is not None:  # Only the whole catalog can show that a node has no entry.
            return None
        if (tokens := this.observation.tokens) is None or not tokens.logins:
            return []
        fleet = _Fleet(this.observation, tokens)
        return [cls(this, token, fleet.hosts.get(token.node_id, ""), fleet) for token in tokens.logins]

    def identity(self) -> Identity:
        return Identity(self.host, self.token.accessor, self.token.service)

    def timed_as(self) -> str:
        """With these in the name, a host that was back between two passes starts again."""
        client = self.this.observation.nomad.known_nodes.get(self.token.node_id)
        changed_at = client.status_updated_at if client else 0
        return f"{self.token.node_id}.{changed_at}.{self.fleet.dead_since.get(self.host)}"

    def said(self) -> str:
        if isinstance(nodes := self.this.observation.nomad.nodes, Unknown):
            return str(nodes)
        client = nodes.value.get(self.token.node_id)
        return f"its Nomad node {self.token.node_id} is {client.status if client else 'gone'}"

    def observed(self) -> Observed:
        nomad, node_id, fleet = self.this.observation.nomad, self.token.node_id, self.fleet
        if not self.host or isinstance(nomad.nodes, Unknown):
            return {}
        has_entries = fleet.serving[node_id] or self.host in fleet.serving[""]
        return {
            F.NODE_GONE: not nomad.is_up(node_id),
            F.HOST_DEAD: self.host in fleet.dead,
            F.NO_ENTRIES: fleet.all_read and not has_entries,
        }

    def why_it_stays(self, facts: Facts, wait: Wait | None) -> Stay:
        nomad = self.this.observation.nomad
        if isinstance(nomad.nodes, Unknown):
            return Stay(Verdict.HOLD, Reason.NOMAD_UNAVAILABLE, self.said())
        if nomad.is_up(self.token.node_id):
            return Stay(Verdict.KEEP, Reason.ALLOCATION_LIVE, self.said())
        return unconfirmed(f"{self.said()}, and {wait}" if wait else f"{self.said()}, but {self._doubt(facts)}")

    def _doubt(self, facts: Facts) -> str:
        fix = _how_to_revoke(self.token.accessor)
        if not self.host:
            return f"it is on no Consul node of this region's, and may be another cluster's; {fix}"
        if isinstance(members := self.this.observation.members, Unknown):
            return str(members)
        if F.NO_ENTRIES in facts:
            return f"its host {self.host} is alive; {fix}"
        return "it still has entries" if self.fleet.all_read else "it may have entries or records that were not seen"


def own_cluster(tokens: Sequence[IdentityToken], nomad: NomadView, remembered: str) -> str:
    """Nomad's API does not give its cluster ID, but the tokens of allocations that it knows do. Empty if unknown."""

    def named_by(state: AllocationState) -> str:
        clusters = {token.cluster for token in tokens if nomad.state_of(token.allocation) is state}
        return clusters.pop() if len(clusters) == 1 else ""

    return named_by(AllocationState.LIVE) or remembered or named_by(AllocationState.FINISHED)


def _host_of(client: NomadNode, observation: Observation) -> str:
    """The Consul node that it names in this datacenter, or ""."""
    datacenter, name = client.consul_node or ("", "")
    return name if datacenter == observation.datacenter and name not in observation.other_clusters else ""


def hosts_of_logins(observation: Observation) -> dict[str, str]:
    """The Consul node of each Nomad node that a login token names, now or as remembered."""
    named = {token.node_id for token in observation.tokens.logins} if observation.tokens else set()
    clients = observation.nomad.known_nodes
    own = {key: host for key, client in clients.items() if (host := _host_of(client, observation))}
    return {key: name for key, name in (observation.memory.token_nodes | own).items() if key in named}


def _how_to_revoke(accessor: str) -> str:
    return f"if its task has stopped, run `consul acl token delete -id {accessor}`"
