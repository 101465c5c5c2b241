"""The tokens that Nomad leaves. Its servers made service identity tokens before 1.10, and may fail to revoke them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from reconciler.model.allocation import Allocation, AllocationState
from reconciler.model.duration import format_duration
from reconciler.model.finding import Finding, Kind, Outcome, Reason, Verdict
from reconciler.model.memory import Timers
from reconciler.model.observation import IdentityToken, LoginToken, NomadView, Observation
from reconciler.model.payload import Payload, Slice
from reconciler.model.policy import Policy
from reconciler.model.read import Fault, Found, Read, Unknown
from reconciler.plan.brakes import brake
from reconciler.plan.leftovers.login_tokens import LoginTokenJudge, dead_hosts, host_of, how_to_revoke
from reconciler.plan.result import Plan

_DESCRIPTION = re.compile(r"_nomad_si \[([^\]]+)\] \[([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\] \[.*\]")
_LOGIN = re.compile(
    r'token created via login: \{"node_id":"([0-9a-f-]{36})","requested_by":"nomad_(?:service|task)_(.*)"\}'
)


class _ServiceIdentity(Payload):
    service_name: str


class ListedToken(Payload):
    """A token in Consul's list. Newer versions list the secret too, which is not read."""

    accessor_id: str
    description: str = ""
    auth_method: str = ""
    service_identities: Slice[_ServiceIdentity] = ()
    policies: Slice[object] = ()
    roles: Slice[object] = ()


def identity_tokens(tokens: Iterable[ListedToken]) -> list[IdentityToken]:
    """Returns the tokens that are exactly as Nomad makes them. A copy that someone has extended has another use."""
    return [
        IdentityToken(token.accessor_id, token.service_identities[0].service_name, match[1], match[2])
        for token in tokens
        if len(token.service_identities) == 1 and not (token.auth_method or token.policies or token.roles)
        if (match := _DESCRIPTION.fullmatch(token.description))
    ]


def login_tokens(tokens: Iterable[ListedToken]) -> list[LoginToken]:
    """Returns those that name their node, as they do from Nomad 2.0.5. Nothing shows whose an older one is."""
    matches = ((token, _LOGIN.fullmatch(token.description)) for token in tokens if token.auth_method)
    return [LoginToken(token.accessor_id, match[2], match[1]) for token, match in matches if match]


def own_cluster(tokens: Sequence[IdentityToken], nomad: NomadView, remembered: str) -> str:
    """Nomad's API does not give its cluster ID, but the tokens of allocations that it knows do. Empty if unknown."""

    def named_by(state: AllocationState) -> str:
        clusters = {token.cluster for token in tokens if nomad.state_of(token.allocation) is state}
        return clusters.pop() if len(clusters) == 1 else ""

    return named_by(AllocationState.LIVE) or remembered or named_by(AllocationState.FINISHED)


def judge_tokens(observation: Observation, policy: Policy, planned: Plan) -> Plan:
    """Adds a finding for each token, with its accessor for an ID, and their grace periods."""
    if (tokens := observation.tokens) is None:
        return planned
    gone = {Outcome.REMOVED, None}
    in_use = {f.allocation for f in planned.findings if f.verdict is not Verdict.REMOVE or f.outcome not in gone}
    timers = Timers(observation.memory.timers, observation.now, policy.grace)
    evidence = _TokenEvidence(observation, policy, tokens.own_cluster, tokens.all_entries_seen, timers)
    findings = (
        Finding("", t.accessor, t.service, t.allocation, *evidence.decide(t, t.allocation in in_use), kind=Kind.TOKEN)
        for t in tokens.listed
    )
    logins = LoginTokenJudge(observation, policy, tokens, timers)
    braked = tuple(
        brake(finding, observation, policy, planned.breaker, None)
        for finding in (*findings, *map(logins.judge, tokens.logins))
    )
    of_entries = {key: since for key, since in planned.memory.timers.items() if not key.startswith("token/")}
    memory = replace(planned.memory, timers=of_entries | timers.running, token_nodes=logins.hosts)
    return replace(planned, tokens=braked, memory=memory, grace_ends={**planned.grace_ends, **timers.next_ends})


@dataclass(frozen=True)
class _TokenEvidence:
    observation: Observation
    policy: Policy
    cluster: str
    complete: bool  # Nothing was hidden from the pass.
    timers: Timers

    def decide(self, token: IdentityToken, has_entries: bool) -> tuple[Verdict, Reason, str]:
        nomad = self.observation.nomad
        read, state = nomad.allocation(token.allocation), nomad.state_of(token.allocation)
        if self.cluster and token.cluster != self.cluster:
            return Verdict.KEEP, Reason.OTHER_CLUSTER, f"made by the Nomad cluster {token.cluster}"
        if isinstance(read, Unknown):
            reason = Reason.ALLOCATION_HIDDEN if read.fault is Fault.DENIED else Reason.NOMAD_UNAVAILABLE
            return Verdict.HOLD, reason, str(read)
        if state is AllocationState.LIVE:
            return Verdict.KEEP, Reason.ALLOCATION_LIVE, "its allocation is live"
        if not self.cluster:
            fix = "if it is this one, set cluster.nomad_cluster_id to that"
            return Verdict.HOLD, Reason.UNCONFIRMED, f"made by the Nomad cluster {token.cluster}; {fix}"

        client = nomad.known_nodes.get(read.value.node_id) if isinstance(read, Found) else None
        datacenter, node = (client.consul_node if client else None) or (self.observation.datacenter, "")
        by_node = self.policy.include.nodes or self.policy.exclude.nodes
        if (by_node and not node) or not self.policy.covers(node, token.service):
            return Verdict.KEEP, Reason.EXCLUDED, "left out by the `include` or `exclude` setting"
        if state is AllocationState.FINISHED:
            return Verdict.REMOVE, Reason.ALLOCATION_FINISHED, "its allocation has finished"

        # Nomad's answer alone is no proof. The catalog confirms it: a Connect task that serves has an entry there.
        said = "its allocation is lost" if state is AllocationState.LOST else "Nomad does not know its allocation"
        if has_entries:
            return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but it still has entries"
        if not self.complete or datacenter != self.observation.datacenter:
            return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but it may have entries that were not seen"
        if where := self._where_it_may_run(read):
            return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but {where}; {how_to_revoke(token.accessor)}"
        if left := self.timers.left(f"token/{token.accessor}"):
            return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}; {format_duration(left)} of grace left"
        return Verdict.REMOVE, Reason.ALLOCATION_FORGOTTEN, f"{said}, and it had no entries for the grace period"

    def _where_it_may_run(self, read: Read[Allocation]) -> str:
        """A lost allocation's host must be dead. One that Nomad does not know may run on any."""
        if isinstance(members := self.observation.members, Unknown):
            return str(members)
        if not isinstance(read, Found):
            return f"the catalog would not show its task on {self._unwatched[0]}" if self._unwatched else ""
        client = self.observation.nomad.known_nodes.get(read.value.node_id)
        dead = client and host_of(client, self.observation) in self._dead
        return "" if dead else "nothing shows that its host is dead"

    @cached_property
    def _dead(self) -> set[str]:
        clients = self.observation.nomad.known_nodes.values()
        return dead_hosts(self.observation, {host_of(client, self.observation) for client in clients})

    @cached_property
    def _unwatched(self) -> list[str]:
        """The Nomad nodes whose tasks may have no entry: neither dead, nor ready beside a living Consul agent."""
        members = self.observation.members
        living = members.value if isinstance(members, Found) else frozenset()
        return sorted(
            client.name
            for client in self.observation.nomad.known_nodes.values()
            if host_of(client, self.observation) not in (living if client.status == "ready" else self._dead)
        )
