"""The records of Nomad's own registry."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from reconciler.model.address import Address, Dial, is_loopback, parse_address
from reconciler.model.allocation import IN_DOUBT, Allocation, AllocationState, state_of
from reconciler.model.finding import Kind, Reason, Verdict
from reconciler.model.policy import Policy
from reconciler.model.read import Absent, Found, Read, Unknown
from reconciler.model.registry import Registry, ServiceRecord
from reconciler.plan.brakes import WINDOW, too_many_stale
from reconciler.plan.evidence import Pass
from reconciler.plan.facts import Fact
from reconciler.plan.judge import AT_ONCE, Facts, Identity, Observed, Proof, Stay, Subject, Wait, unconfirmed, unread

F, R = Fact, Reason
PROOFS = (
    Proof(R.ALLOCATION_FINISHED, {F.FINISHED}, AT_ONCE, "its tasks have ended"),
    Proof(R.ALLOCATION_FORGOTTEN, set(), {F.GIVEN_UP, F.CLIENT_LACKS, F.NO_SIGN_OF_LIFE}, "its client does not run it"),
    Proof(R.HOST_DEAD, set(), {F.GIVEN_UP, F.HOST_GONE, F.NO_SIGN_OF_LIFE}, "its Nomad node is down or purged"),
    # A client deletes the records before it stops the tasks. Restored servers may never hear that it has done both.
    Proof(R.ALLOCATION_QUIET, set(), {F.STOPPING, F.NO_SIGN_OF_LIFE}, "it was told to stop, and its ports are closed"),
)
_MAY_RUN = {"pending", "running", "unknown"}
_CUT_OFF = {"down", "disconnected"}

Place = tuple[str, str, Address | None]  # A namespace, a service, and an address at which readers are told to find it.


def may_run(read: Read[Allocation]) -> bool:
    return isinstance(read, Found) and read.value.client_status in _MAY_RUN


def told_to_stop(read: Read[Allocation]) -> bool:
    return isinstance(read, Found) and read.value.desired_status != "run"


class Registered:
    """One allocation's records. They go or stay together."""

    def __init__(self, allocation: str, records: Sequence[ServiceRecord], registry: Registry) -> None:
        self.allocation, self.records, self.registry = allocation, records, registry
        self.read = registry.allocations[allocation]
        self.node = registry.known_nodes.get(records[0].node_id)
        self.state = AllocationState.LIVE if may_run(self.read) else state_of(self.read, registry.known_nodes)
        self.given_up = self.state in IN_DOUBT and isinstance(registry.nodes, Found)
        ready = self.node is not None and self.node.status == "ready"
        self.stopping = ready and told_to_stop(self.read) and self.state is AllocationState.LIVE
        # Its ready client reports every task dead. One that starts them again reports that within seconds.
        self.ended_on_its_client = ready and isinstance(self.read, Found) and self.read.value.tasks_ended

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


@dataclass
class NomadRecord(Subject):
    kind = Kind.NOMAD_SERVICE
    switch = "sweep_nomad_registry"
    proofs = PROOFS

    record: ServiceRecord
    one: Registered
    reused: set[Place]

    @classmethod
    def subjects(cls, this: Pass) -> Iterator[Subject] | None:
        if (registry := this.observation.registry) is None:
            return None
        allocations = by_allocation(registry)
        breaker = "" if this.mode.force else _breaker_cause(allocations, registry, this.observation.clock, this.policy)
        doubted = {record.service_name for one in allocations if one.given_up or one.stopping for record in one.records}
        # Where a live record gives the same service the same address, readers lose nothing, whoever answers there.
        live = (one for one in allocations if doubted and one.state is AllocationState.LIVE and not one.stopping)
        reused = {_place(record) for one in live for record in one.records if record.service_name in doubted}
        return (cls(this, record, one, reused, own_breaker=breaker) for one in allocations for record in one.records)

    def identity(self) -> Identity:
        record, node = self.record, self.one.node.name if self.one.node else self.record.node_id
        return Identity(node, record.id, record.service_name, record.alloc_id, msgspec.to_builtins(record))

    def names(self) -> tuple[Sequence[str], Sequence[str]]:
        node = self.one.node
        return [node.name, *(node.consul_node or ())[1:]] if node else [], [self.record.service_name]

    def timed_as(self) -> str:
        """With the time of its node's last change in the name, a host that flapped between two passes starts again."""
        return f"{self.one.allocation}.{self.one.node.status_updated_at if self.one.node else 0}"

    def said(self) -> str:
        if isinstance(read := self.one.read, Found):
            return f"allocation {read.value.client_status}"
        return "Nomad does not know the allocation" if isinstance(read, Absent) else ""

    def observed(self) -> Observed:
        one, registry = self.one, self.one.registry
        if one.state is AllocationState.LIVE and not one.stopping:
            return {}
        ports = set(self._own_ports().values())
        client = {registry.port(one.client)} if one.client else set()
        denied = registry.client_has.get(one.allocation) == Found(False) and not one.client_may_be_another
        cut_off = isinstance(registry.nodes, Found) and (one.node is None or one.node.status in _CUT_OFF)
        # Silence counts only if it is the whole host's. On a host that answers, only closed ports show anything.
        quiet = ports == {Dial.REFUSED} or ports | client == {Dial.FAILED}
        return {
            F.FINISHED: one.state is AllocationState.FINISHED,
            F.GIVEN_UP: one.given_up,
            F.STOPPING: one.stopping and client == {Dial.ACCEPTED},
            F.CLIENT_LACKS: denied or one.ended_on_its_client,
            F.NO_SIGN_OF_LIFE: quiet or (one.endpoints and not ports),
            F.HOST_GONE: cut_off and client <= {Dial.REFUSED, Dial.FAILED},
        }

    def why_it_stays(self, facts: Facts, wait: Wait | None) -> Stay:
        one, said = self.one, self.said()
        if wait:
            return unconfirmed(f"{said}, and {wait}")
        if one.state is AllocationState.LIVE:
            return Stay(Verdict.KEEP, R.ALLOCATION_LIVE, said)
        if held := unread(one.read, one.registry.nodes):
            return held
        has = one.registry.client_has.get(one.allocation)
        if serving := [address for address, state in self._own_ports().items() if state is Dial.ACCEPTED]:
            return Stay(Verdict.HOLD, R.STILL_SERVING, f"{said}, but {serving[0]} accepts connections")
        if has == Found(True):
            return Stay(Verdict.HOLD, R.STILL_SERVING, f"{said}, but the Nomad client still has it")
        return unconfirmed(f"{said}, but {has if isinstance(has, Unknown) else self._doubt(facts)}")

    def _doubt(self, facts: Facts) -> str:
        one, record = self.one, self.record
        if F.NO_SIGN_OF_LIFE not in facts:
            ports = self._own_ports().items()
            doubts = (f"{address} {state.value}" for address, state in ports if state is not Dial.REFUSED)
            delete = ["nomad", "service", "delete", "-namespace", record.namespace, record.service_name, record.id]
            return f"{next(doubts, 'it has no port to try')}; if its task has stopped, run `{shlex.join(delete)}`"
        untried = one.client and (isinstance(one.read, Absent) or one.registry.port(one.client) is Dial.UNTRIED)
        if one.node and untried:
            return f"its Nomad client cannot be reached from here at {one.node.http_addr}"
        return "its Nomad client is up, and may still run it"

    def _own_ports(self) -> dict[Address, Dial]:
        own = {record.endpoint for record in self.one.records if record.endpoint and _place(record) not in self.reused}
        return {endpoint: self.one.registry.port(endpoint) for endpoint in sorted(own)}


def _place(record: ServiceRecord) -> Place:
    return record.namespace, record.service_name, record.endpoint


def _breaker_cause(allocations: Sequence[Registered], registry: Registry, clock: float, policy: Policy) -> str:
    """Hosts that fail together are noticed one by one, so those that went down lately count, with records or not."""
    nodes = registry.known_nodes
    stale = {one.records[0].node_id for one in allocations if one.given_up}
    stale |= {key for key, n in nodes.items() if n.status in _CUT_OFF and clock - n.status_updated_at < WINDOW}
    return too_many_stale(len(stale), len(nodes.keys() | stale), "Nomad nodes", policy)
