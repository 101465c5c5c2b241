"""Login tokens. One names only its Nomad node, so it is stale only when all that ran on that node has ended."""

from collections import defaultdict
from collections.abc import Set
from enum import Enum, auto
from math import ceil

from reconciler.model.allocation import AllocationState, NomadNode
from reconciler.model.duration import format_duration
from reconciler.model.finding import Finding, Kind, Reason, Verdict
from reconciler.model.memory import Timers
from reconciler.model.observation import IdentityTokens, LoginToken, Observation
from reconciler.model.policy import Policy
from reconciler.model.read import Found, Unknown
from reconciler.model.registry import PortState, Registry
from reconciler.plan.leftovers.registry import by_allocation


class TokenFact(Enum):
    """Stated only if observed, and only where Nomad has, or had, the node on a Consul node of this datacenter."""

    NODE_GONE = auto()  # Down or purged.
    HOST_DEAD = auto()  # A new client there is not enough: the old one's tasks may run on, with no entry.
    NO_ENTRIES = auto()  # No entry could belong to one of the node's allocations, and none of its records may serve.


PROOF = frozenset(TokenFact)  # It must hold for the grace period.
_QUIET = {PortState.CLOSED, PortState.SILENT}


def dead_hosts(observation: Observation, names: Set[str]) -> set[str]:
    """Those of these Consul nodes that are no living member, and where no Nomad client is up or answers."""
    if not isinstance(members := observation.members, Found):
        return set()
    up = {host_of(client, observation) for client in observation.nomad.known_nodes.values() if client.status != "down"}
    return set(names) - members.value - up - observation.answering - {""}


def host_of(client: NomadNode, observation: Observation) -> str:
    """The Consul node that it names in this datacenter, or ""."""
    datacenter, name = client.consul_node or ("", "")
    return name if datacenter == observation.datacenter and name not in observation.other_clusters else ""


def how_to_revoke(accessor: str) -> str:
    return f"if its task has stopped, run `consul acl token delete -id {accessor}`"


class LoginTokenJudge:
    def __init__(
        self,
        observation: Observation,
        policy: Policy,
        tokens: IdentityTokens,
        timers: Timers,
    ) -> None:
        self._observation, self._policy, self._tokens, self._timers = observation, policy, tokens, timers
        nomad, named = observation.nomad, {token.node_id for token in tokens.logins}
        own = {key: host for key, client in nomad.known_nodes.items() if (host := host_of(client, observation))}
        self.hosts = {key: name for key, name in (observation.memory.token_nodes | own).items() if key in named}
        self._dead = dead_hosts(observation, set(self.hosts.values()))
        self._dead_since = {node.name: node.dead_since for node in observation.nodes if node.dead_since}
        # An allocation that Nomad does not know may have run on any Nomad node of its host.
        self._serving = defaultdict[str, set[str]](set)
        for node in observation.nodes if named else ():
            for read in map(nomad.allocation, node.allocations):
                self._serving[read.value.node_id if isinstance(read, Found) else ""].add(node.name)
        registry = observation.registry or Registry()
        self._all_seen = tokens.all_entries_seen and registry.whole
        for one in by_allocation(registry) if named else ():
            quiet = _QUIET | {PortState.UNTRIED} if one.state is AllocationState.FINISHED else _QUIET
            for record in one.records:
                if record.endpoint and registry.port(record.endpoint) not in quiet:
                    self._serving[record.node_id].add(self.hosts.get(record.node_id, ""))

    def judge(self, token: LoginToken) -> Finding:
        host = self.hosts.get(token.node_id, "")
        finding = Finding(host, token.accessor, token.service, None, *self._decide(token, host), kind=Kind.TOKEN)
        stale = finding.verdict is Verdict.REMOVE
        return finding.only_reported("--revoke-tokens") if stale and not self._policy.revoke_tokens else finding

    def _facts(self, node_id: str, host: str) -> set[TokenFact]:
        has_entries = self._serving[node_id] or host in self._serving[""]
        observed = {
            TokenFact.NODE_GONE: not self._observation.nomad.is_up(node_id),
            TokenFact.HOST_DEAD: host in self._dead,
            TokenFact.NO_ENTRIES: self._all_seen and not has_entries,
        }
        return {fact for fact, holds in observed.items() if holds and host}

    def _decide(self, token: LoginToken, host: str) -> tuple[Verdict, Reason, str]:
        nomad = self._observation.nomad
        if isinstance(nomad.nodes, Unknown):
            return Verdict.HOLD, Reason.NOMAD_UNAVAILABLE, str(nomad.nodes)
        if not self._policy.covers(host, token.service):
            return Verdict.KEEP, Reason.EXCLUDED, "left out by the `include` or `exclude` setting"
        client, facts = nomad.known_nodes.get(token.node_id), self._facts(token.node_id, host)
        said = f"its Nomad node {token.node_id} is {client.status if client else 'gone'}"
        if facts >= PROOF:
            # With these in the key, a host that was back between two passes starts again.
            changes = f"{client.status_updated_at if client else 0}/{self._dead_since.get(host)}"
            if left := self._timers.left(f"token/{token.node_id}/{Reason.HOST_DEAD}/{changes}"):
                return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}; {format_duration(ceil(left))} of grace left"
            return Verdict.REMOVE, Reason.HOST_DEAD, f"{said}, and its host {host} is dead"
        if client and client.status != "down":
            return Verdict.KEEP, Reason.ALLOCATION_LIVE, said
        return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but {self._doubt(token, host, facts)}"

    def _doubt(self, token: LoginToken, host: str, facts: set[TokenFact]) -> str:
        fix = how_to_revoke(token.accessor)
        if not host:
            return f"it is on no Consul node of this region's, and may be another cluster's; {fix}"
        if isinstance(members := self._observation.members, Unknown):
            return str(members)
        if TokenFact.NO_ENTRIES in facts:
            return f"its host {host} is alive; {fix}"
        return "it still has entries" if self._all_seen else "it may have entries or records that were not seen"
