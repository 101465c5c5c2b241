"""Judges the records of Nomad's own registry. A record is removed only if one row of this table holds."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from reconciler.model.address import Address, is_loopback, parse_address
from reconciler.model.allocation import IN_DOUBT, Allocation, AllocationState, NomadNode, state_of
from reconciler.model.duration import format_duration
from reconciler.model.finding import Finding, Kind, Reason, Verdict
from reconciler.model.memory import Timers
from reconciler.model.mode import Mode
from reconciler.model.observation import Observation
from reconciler.model.policy import Policy
from reconciler.model.read import Absent, Fault, Found, Read, Unknown
from reconciler.model.registry import GRACE_KEY, PortState, Registry, ServiceRecord
from reconciler.plan.brakes import WINDOW, brake
from reconciler.plan.proofs import AT_ONCE, F, Fact, Proof, R
from reconciler.plan.result import Plan

PROOFS = (
    Proof(R.ALLOCATION_FINISHED, {F.FINISHED}, AT_ONCE, "its tasks have ended"),
    Proof(R.ALLOCATION_FORGOTTEN, {F.GIVEN_UP}, {F.CLIENT_LACKS, F.NO_SIGN_OF_LIFE}, "its client does not run it"),
    Proof(R.HOST_DEAD, {F.GIVEN_UP}, {F.HOST_GONE, F.NO_SIGN_OF_LIFE}, "its Nomad node is down or purged"),
    # A client deletes the records before it stops the tasks. Restored servers may never hear that it has done both.
    Proof(R.ALLOCATION_QUIET, {F.STOPPING}, {F.NO_SIGN_OF_LIFE}, "it was told to stop, and its ports are closed"),
)
_TIMER = "registry/"
_MAY_RUN = {"pending", "running", "unknown"}
_CUT_OFF = {"down", "disconnected"}

Decision = tuple[Verdict, Reason, str]
Place = tuple[str, str, Address | None]  # A namespace, a service, and an address at which readers are told to find it.
Reused = set[Place]


def may_run(read: Read[Allocation]) -> bool:
    return isinstance(read, Found) and read.value.client_status in _MAY_RUN


def told_to_stop(read: Read[Allocation]) -> bool:
    return isinstance(read, Found) and read.value.desired_status != "run"


@dataclass(frozen=True)
class Registered:
    """One allocation's records. They go or stay together."""

    allocation: str
    records: Sequence[ServiceRecord]
    registry: Registry

    @property
    def read(self) -> Read[Allocation]:
        return self.registry.allocations[self.allocation]

    @property
    def node(self) -> NomadNode | None:
        return self.registry.known_nodes.get(self.records[0].node_id)

    @cached_property
    def state(self) -> AllocationState:
        return AllocationState.LIVE if may_run(self.read) else state_of(self.read, self.registry.known_nodes)

    @property
    def given_up(self) -> bool:
        return self.state in IN_DOUBT and isinstance(self.registry.nodes, Found)

    @property
    def stopping(self) -> bool:
        ready = self.node is not None and self.node.status == "ready"
        return ready and told_to_stop(self.read) and self.state is AllocationState.LIVE

    @property
    def ended_on_its_client(self) -> bool:
        """Its ready client reports every task dead. One that starts them again reports that within seconds."""
        ready = self.node is not None and self.node.status == "ready"
        return ready and isinstance(self.read, Found) and self.read.value.tasks_ended

    @property
    def endpoints(self) -> set[Address]:
        return {endpoint for record in self.records if (endpoint := record.endpoint)}

    @property
    def client(self) -> Address | None:
        """Its Nomad client's HTTP address."""
        return parse_address(self.node.http_addr) if self.node else None

    @property
    def client_may_be_another(self) -> bool:
        """Loopback leads to the reconciler's own host, which is known to be the service's only if that is there too."""
        on_loopback = self.client is not None and is_loopback(self.client.host)
        return on_loopback and not any(is_loopback(record.address) for record in self.records)


def by_allocation(registry: Registry) -> list[Registered]:
    records = defaultdict[str, list[ServiceRecord]](list)
    for record in registry.records:
        records[record.alloc_id].append(record)
    return [Registered(allocation, own, registry) for allocation, own in records.items()]


def judge_registry(observation: Observation, policy: Policy, planned: Plan, mode: Mode) -> Plan:
    """Adds a finding for each record, and their grace periods. Those stay as they were if the registry was not read."""
    started = {key: at for key, at in observation.memory.timers.items() if key.startswith(_TIMER)}
    others = {key: at for key, at in planned.memory.timers.items() if key not in started}
    if (registry := observation.registry) is None:
        return replace(planned, memory=replace(planned.memory, timers=others | started))
    timers, allocations = Timers(started, observation.now, policy.grace), by_allocation(registry)
    breaker = "" if mode.force else planned.breaker or _breaker_cause(allocations, registry, observation.clock, policy)
    doubted = {record.service_name for one in allocations if one.given_up or one.stopping for record in one.records}
    # Where a live record gives the same service the same address, readers lose nothing, whoever answers there.
    live = (one for one in allocations if doubted and one.state is AllocationState.LIVE and not one.stopping)
    reused = {_place(record) for one in live for record in one.records if record.service_name in doubted}
    findings = []
    for one in allocations:
        decision = _decide(one, reused, timers)
        findings += [brake(_finding(r, one, decision, policy), observation, policy, breaker, None) for r in one.records]
    waits = [left for key in list(timers.running) if (left := timers.left(key))]
    return replace(
        planned,
        leftovers=(*planned.leftovers, *findings),
        memory=replace(planned.memory, timers=others | timers.running),
        grace_ends={**planned.grace_ends, **({GRACE_KEY: min(waits)} if waits else {})},
    )


def _finding(record: ServiceRecord, one: Registered, decision: Decision, policy: Policy) -> Finding:
    node = one.node
    names = [node.name, *(node.consul_node or ())[1:]] if node else []
    by_node = policy.include.nodes or policy.exclude.nodes
    if (by_node and not names) or not all(policy.covers(name, record.service_name) for name in names or [""]):
        decision = Verdict.KEEP, Reason.EXCLUDED, "left out by the `include` or `exclude` setting"
    finding = Finding(
        node.name if node else record.node_id,
        record.id,
        record.service_name,
        record.alloc_id,
        *decision,
        kind=Kind.NOMAD_SERVICE,
        record=msgspec.to_builtins(record),
    )
    if finding.verdict is Verdict.REMOVE and not policy.sweep_nomad_registry:
        return finding.only_reported("--sweep-nomad-registry")
    return finding


def _decide(one: Registered, reused: Reused, timers: Timers) -> Decision:
    live = one.state is AllocationState.LIVE
    if live and not one.stopping:
        return Verdict.KEEP, Reason.ALLOCATION_LIVE, _nomad_says(one.read)
    facts = set(_facts(one, reused))
    # With the time of its node's last change in the key, a host that flapped between two passes starts again.
    key = f"{one.allocation}.{one.node.status_updated_at if one.node else 0}"
    waits = {
        proof.reason: timers.left(f"{_TIMER}{proof.reason}.{key}") if proof.for_the_grace_period else 0.0
        for proof in PROOFS
        if proof.now | proof.for_the_grace_period <= facts
    }
    if not waits and live:
        return Verdict.KEEP, Reason.ALLOCATION_LIVE, _nomad_says(one.read)
    if not waits:
        return Verdict.HOLD, *_why_it_is_held(one, reused)
    proof = min((proof for proof in PROOFS if proof.reason in waits), key=lambda proof: waits[proof.reason])
    detail = f"{_nomad_says(one.read)}, and {proof.detail}"
    if left := waits[proof.reason]:
        return Verdict.HOLD, Reason.UNCONFIRMED, f"{detail}; {format_duration(left)} of grace left"
    return Verdict.REMOVE, proof.reason, detail


def _facts(one: Registered, reused: Reused) -> Iterator[Fact]:
    registry = one.registry
    if one.state is AllocationState.FINISHED:
        yield F.FINISHED
    if one.given_up:
        yield F.GIVEN_UP
    if one.stopping and one.client and registry.port(one.client) is PortState.OPEN:
        yield F.STOPPING
    lacks = registry.client_has.get(one.allocation) == Found(False) and not one.client_may_be_another
    if lacks or one.ended_on_its_client:
        yield F.CLIENT_LACKS
    ports = set(_own_ports(one, reused).values())
    client = {registry.port(one.client)} if one.client else set()
    # Silence counts only if it is the whole host's. On a host that answers, only closed ports show that a task is gone.
    if ports == {PortState.CLOSED} or ports | client == {PortState.SILENT} or (one.endpoints and not ports):
        yield F.NO_SIGN_OF_LIFE
    no_client = client <= {PortState.CLOSED, PortState.SILENT}
    if isinstance(registry.nodes, Found) and (one.node is None or one.node.status in _CUT_OFF) and no_client:
        yield F.HOST_GONE


def _own_ports(one: Registered, reused: Reused) -> dict[Address, PortState]:
    own = {record.endpoint for record in one.records if record.endpoint and _place(record) not in reused}
    return {endpoint: one.registry.port(endpoint) for endpoint in sorted(own)}


def _place(record: ServiceRecord) -> Place:
    return record.namespace, record.service_name, record.endpoint


def _why_it_is_held(one: Registered, reused: Reused) -> tuple[Reason, str]:
    registry, read = one.registry, one.read
    if failure := next((r for r in (read, registry.nodes) if isinstance(r, Unknown)), None):
        hidden = failure is read and failure.fault is Fault.DENIED
        return Reason.ALLOCATION_HIDDEN if hidden else Reason.NOMAD_UNAVAILABLE, str(failure)
    said, has, ports = _nomad_says(read), registry.client_has.get(one.allocation), _own_ports(one, reused)
    if serving := [address for address, state in ports.items() if state is PortState.OPEN]:
        return Reason.STILL_SERVING, f"{said}, but {serving[0]} accepts connections"
    if has == Found(True):
        return Reason.STILL_SERVING, f"{said}, but the Nomad client still has it"
    if isinstance(has, Unknown):
        return Reason.UNCONFIRMED, f"{said}, but {has}"
    if Fact.NO_SIGN_OF_LIFE not in _facts(one, reused):
        doubts = (f"{address} {state.value}" for address, state in ports.items() if state is not PortState.CLOSED)
        record = one.records[0]
        delete = shlex.join(
            ["nomad", "service", "delete", "-namespace", record.namespace, record.service_name, record.id]
        )
        doubt = next(doubts, "it has no port to try")
        return Reason.UNCONFIRMED, f"{said}, but {doubt}; if its task has stopped, run `{delete}`"
    if one.node and one.client and (isinstance(read, Absent) or registry.port(one.client) is PortState.UNTRIED):
        return Reason.UNCONFIRMED, f"{said}, but its Nomad client cannot be reached from here at {one.node.http_addr}"
    return Reason.UNCONFIRMED, f"{said}, but its Nomad client is up, and may still run it"


def _nomad_says(read: Read[Allocation]) -> str:
    return f"allocation {read.value.client_status}" if isinstance(read, Found) else "Nomad does not know the allocation"


def _breaker_cause(allocations: Sequence[Registered], registry: Registry, clock: float, policy: Policy) -> str:
    """Hosts that fail together are noticed one by one, so those that went down lately count, with records or not."""
    nodes = registry.known_nodes
    stale = {one.records[0].node_id for one in allocations if one.given_up}
    stale |= {key for key, n in nodes.items() if n.status in _CUT_OFF and clock - n.status_updated_at < WINDOW}
    total = len(nodes.keys() | stale)
    if len(stale) > policy.breaker_nodes and len(stale) * 100 > policy.breaker_percent * total:
        return f"{len(stale)} of {total} Nomad nodes look stale at once, as in a partition; {policy.how_to_force}"
    return ""
