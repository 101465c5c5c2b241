"""Login tokens. One names only its Nomad node, so it is stale only when all that ran on that node has ended."""

from collections import defaultdict
from enum import Enum, auto
from math import ceil

from reconciler.model.duration import format_duration
from reconciler.model.finding import Finding, Kind, Reason, Verdict
from reconciler.model.memory import Timers
from reconciler.model.observation import IdentityTokens, LoginToken, Observation
from reconciler.model.policy import Policy
from reconciler.model.read import Found, Unknown


class TokenFact(Enum):
    """Stated only if observed, and only where Nomad has, or had, the node on a Consul node of this datacenter."""

    NODE_GONE = auto()  # Down or purged.
    HOST_DEAD = auto()  # No living member of Consul's gossip, and no ready client.
    HOST_REPLACED = auto()  # A client with another node ID is ready there.
    NO_ENTRIES = auto()  # Consul has no entry that could belong to one of the node's allocations.


# Each must hold for the grace period.
PROOFS = (
    (Reason.HOST_DEAD, {TokenFact.NODE_GONE, TokenFact.HOST_DEAD, TokenFact.NO_ENTRIES}, "is dead"),
    (
        Reason.ALLOCATION_FORGOTTEN,
        {TokenFact.NODE_GONE, TokenFact.HOST_REPLACED, TokenFact.NO_ENTRIES},
        "has a new client",
    ),
)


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
        own = {
            key: client.consul_node[1]
            for key, client in nomad.known_nodes.items()
            if client.consul_node and client.consul_node[0] == observation.datacenter
        }
        self.hosts = {key: name for key, name in (observation.memory.token_nodes | own).items() if key in named}
        self._ready = {name for key, name in own.items() if nomad.known_nodes[key].status == "ready"}
        self._not_down = {name for key, name in own.items() if nomad.known_nodes[key].status != "down"}
        self._dead_since = {node.name: node.dead_since for node in observation.nodes if node.dead_since}
        # An allocation that Nomad does not know may have run on any Nomad node of its host.
        self._serving = defaultdict[str, set[str]](set)
        for node in observation.nodes if named else ():
            for read in map(nomad.allocation, node.allocations):
                self._serving[read.value.node_id if isinstance(read, Found) else ""].add(node.name)

    def judge(self, token: LoginToken) -> Finding:
        host = self.hosts.get(token.node_id, "")
        finding = Finding(host, token.accessor, token.service, None, *self._decide(token, host), kind=Kind.TOKEN)
        stale = finding.verdict is Verdict.REMOVE
        return finding.only_reported("--revoke-tokens") if stale and not self._policy.revoke_tokens else finding

    def _facts(self, node_id: str, host: str) -> set[TokenFact]:
        client, members = self._observation.nomad.known_nodes.get(node_id), self._observation.members
        has_entries = self._serving[node_id] or host in self._serving[""]
        observed = {
            TokenFact.NODE_GONE: client is None or client.status == "down",
            TokenFact.HOST_DEAD: isinstance(members, Found)
            and host not in members.value
            and host not in self._not_down,
            TokenFact.HOST_REPLACED: host in self._ready,
            TokenFact.NO_ENTRIES: self._tokens.all_entries_seen and not has_entries,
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
        for reason, needed, what in PROOFS:
            if needed <= facts:
                # With these in the key, a host that was back between two passes starts again.
                changes = f"{client.status_updated_at if client else 0}/{self._dead_since.get(host)}"
                if left := self._timers.left(f"token/{token.node_id}/{reason}/{changes}"):
                    return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}; {format_duration(ceil(left))} of grace left"
                return Verdict.REMOVE, reason, f"{said}, and its host {host} {what}"
        if client and client.status != "down":
            return Verdict.KEEP, Reason.ALLOCATION_LIVE, said
        return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but {self._doubt(token, host, facts)}"

    def _doubt(self, token: LoginToken, host: str, facts: set[TokenFact]) -> str:
        if not host:
            fix = f"if its host is gone, run `consul acl token delete -id {token.accessor}`"
            return f"that was never seen on a Consul node here, and may be another cluster's; {fix}"
        if isinstance(members := self._observation.members, Unknown):
            return str(members)
        if TokenFact.NO_ENTRIES in facts:
            return f"its host {host} is alive"
        return "it still has entries" if self._tokens.all_entries_seen else "it may have entries that were not seen"
