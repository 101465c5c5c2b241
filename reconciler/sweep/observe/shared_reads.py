"""The reads that both scopes make (the pause key, health, Nomad's nodes), and the record of those that failed."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from reconciler.clients.consul import SERVICE_READ, Consul
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.model.allocation import NomadNode
from reconciler.model.entry import HealthCheck
from reconciler.model.observation import PAUSE_KEY, ConsulNode
from reconciler.model.policy import Policy
from reconciler.model.read import Fault, Found, FoundOrUnknown, Read, Unknown

R = TypeVar("R")


@dataclass(slots=True)
class ReadProblems:
    """What a pass could not see. A failure makes it incomplete; a warning does not."""

    failures: dict[Unknown, None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    entries_may_be_hidden: bool = False  # By Consul's ACLs. Even with no failure, an entry's absence proves nothing.

    @property
    def all_entries_seen(self) -> bool:
        return not (self.failures or self.entries_may_be_hidden)

    def add(self, other: "ReadProblems") -> None:
        self.failures |= other.failures
        self.warnings += other.warnings
        self.entries_may_be_hidden |= other.entries_may_be_hidden

    def note(self, read: R) -> R:
        if isinstance(read, Unknown):
            self.failures[read] = None
        return read


async def read_pause(consul: Consul, problems: ReadProblems) -> Read[str]:
    pause = await consul.key_note(PAUSE_KEY)
    if isinstance(pause, Unknown) and pause.fault is Fault.DENIED:
        problems.warnings.append(f"pausing is not available: the Consul token may not read {PAUSE_KEY}; {pause.fix}")
        return pause
    return problems.note(pause)


async def token_reads_all_services(consul: Consul, policy: Policy) -> FoundOrUnknown[list[bool]]:
    """Consul filters lists silently, so ask whether the token reads every service that is to be covered."""
    # No rule for one name matches these, only a rule for a prefix.
    names = [re.sub(r"[*?\[].*", "?", pattern) for pattern in policy.include.services] or ["?"]
    return await consul.allowed([("service", name, "read") for name in names])


def report_hidden_services(
    consul: Consul, policy: Policy, problems: ReadProblems, allowed: FoundOrUnknown[list[bool]], *, filtered: bool
) -> None:
    if isinstance(allowed, Unknown):
        problems.warnings.append(f"could not check that the Consul token sees every service: {allowed}")
    reads_all = isinstance(allowed, Found) and all(allowed.value)
    problems.entries_may_be_hidden |= filtered or not reads_all
    # Consul does not say what it left out. A `deny` rule on an excluded service is enough to mark a list as filtered.
    explained = policy.include.services or (policy.exclude.services and reads_all)
    if (filtered and not explained) or (isinstance(allowed, Found) and not reads_all):
        problems.note(consul.denied(SERVICE_READ, "cannot see every service"))


def with_health(node: ConsulNode, checks: Iterable[HealthCheck]) -> ConsulNode:
    critical = [check for check in checks if check.status == "critical"]
    dead_since = next((check.modify_index for check in critical if check.check_id == "serfHealth"), None)
    failing = {check.service_id for check in critical if check.check_id != "serfHealth"}
    if "" in failing:  # A check of the node hides all of its services.
        failing = {entry.id for entry in node.entries}
    maintenance = {check.service_id: check.notes for check in critical if check.is_maintenance}
    return replace(node, dead_since=dead_since, failing=frozenset(failing), maintenance=maintenance)


class NomadNodeReader:
    """Nomad's node list has no attributes, so each node is read, and read again only when it has changed."""

    def __init__(self, nomad: Nomad, known: Mapping[str, NomadNode] | None = None) -> None:
        self._nomad, self._known = nomad, known or {}

    async def read(self, expression: str = "") -> FoundOrUnknown[Mapping[str, NomadNode]]:
        stubs = await self._nomad.nodes(expression)
        if isinstance(stubs, Unknown):
            return stubs
        known = self._known
        same = {s.id: known[s.id] for s in stubs.value if s.id in known and known[s.id].modify_index == s.modify_index}
        reads = await for_each([stub.id for stub in stubs.value if stub.id not in same], self._nomad.node)
        self._known = same | {key: read.value for key, read in reads.items() if isinstance(read, Found)}
        failure = next((read for read in reads.values() if isinstance(read, Unknown)), None)
        return failure or Found(self._known, stubs.index)
