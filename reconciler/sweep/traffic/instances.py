"""Keeps what the passes last said of each node, and makes instances of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from reconciler.model.address import Address
from reconciler.model.agent_settings import AgentSettings
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.entry import SIDECAR_SUFFIX, Layer
from reconciler.model.finding import Finding, Kind, Outcome, Reason, Verdict
from reconciler.model.jobs.desired import Desired, Registration, desired_services
from reconciler.model.observation import ConsulNode, Observation
from reconciler.model.policy import Policy, Scope
from reconciler.model.read import Found
from reconciler.model.registry import Registry
from reconciler.model.report import Report
from reconciler.model.traffic import Instance


@dataclass(slots=True)
class OnNode:
    node: ConsulNode
    findings: list[Finding] = field(default_factory=list)
    pending: frozenset[str] = frozenset()  # The allocations that have entries here, and no running task.


class Instances:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.nodes: dict[str, OnNode] = {}
        self.clients: dict[str, NomadNode] = {}
        self.records: dict[str, list[Finding]] = {}  # By allocation.
        self.registry = Registry()
        self.agent = AgentSettings()
        self.own: Observation | None = None  # Node scope's last.

    def note(self, report: Report, observation: Observation) -> None:
        if observation.others is None:
            self.nodes, self.clients = {}, {}
        for name in self.nodes.keys() - report.unjudged:
            del self.nodes[name]
        nomad, self.agent = observation.nomad, observation.agent
        self.own = observation if self._policy.scope is Scope.NODE else None
        self.clients |= nomad.known_nodes
        reads = nomad.allocations.items()
        pending = {key for key, read in reads if isinstance(read, Found) and read.value.client_status == "pending"}
        for node in observation.nodes:
            self.nodes[node.name] = OnNode(node, [], frozenset(pending & node.allocations if pending else ()))
        records = defaultdict[str, list[Finding]](list)
        for finding in (finding for finding in report.findings if finding.outcome is not Outcome.REMOVED):
            if finding.kind is Kind.SERVICE and finding.node in self.nodes:
                self.nodes[finding.node].findings.append(finding)
            elif finding.kind is Kind.NOMAD_SERVICE:
                records[finding.allocation or ""].append(finding)
        if observation.registry:
            self.registry, self.records = observation.registry, dict(records)
            self.clients |= observation.registry.known_nodes

    def of_findings(self, findings: Iterable[Finding], clock: float) -> list[Instance]:
        """A sidecar is part of its service's instance."""
        made = {(finding.kind, finding.id): self._instance(finding, clock) for finding in findings}
        for (kind, key), instance in list(made.items()):
            sidecar = made.get((kind, key + SIDECAR_SUFFIX))
            if sidecar and sidecar.finding.service == instance.finding.service + SIDECAR_SUFFIX:
                instance.sidecar = made.pop((kind, key + SIDECAR_SUFFIX))
        return list(made.values())

    def _instance(self, finding: Finding, clock: float) -> Instance:
        instance, entry = Instance(finding, self.agent, clock), finding.entry
        if entry:
            whole = self.nodes[finding.node].node.whole
            instance.address = entry.address
            instance.listed = True if Layer.CATALOG in entry.layers else False if whole else None
        elif finding.record:
            instance.address, instance.listed = Address(finding.record["Address"], finding.record["Port"]), True
        else:
            instance.listed = False
        key = finding.allocation or ""
        read = self.own.nomad.allocations.get(key) if self.own else self.registry.allocations.get(key)
        if isinstance(read, Found):
            self.place(instance, read.value, self.own.nomad.desired.get(key) if self.own else None)
        return instance

    def place(self, instance: Instance, allocation: Allocation, desired: Desired | None) -> None:
        instance.allocation, instance.client = allocation, self.clients.get(allocation.node_id)
        instance.declared = next(iter(desired.declaring(instance.finding.id)), None) if desired else None

    def unjudged_here(self, clock: float) -> Iterator[Instance]:
        """Node scope: what its allocations declare, and the pass has no finding on."""
        if self.own is None:
            return
        [node], nomad = self.own.nodes, self.own.nomad
        judged = {finding.id for finding in self.nodes[node.name].findings}
        for key, desired in nomad.desired.items():
            read = nomad.allocations[key]
            if isinstance(read, Found) and read.value.meant_to_run and node.whole:
                known = {r.id for entry_id in judged if key in entry_id for r in desired.declaring(entry_id)}
                yield from self.unjudged(read.value, desired, node.name, known, clock)

    def unjudged(
        self, allocation: Allocation, desired: Desired, node: str, known: set[str], clock: float
    ) -> Iterator[Instance]:
        client, states = self.clients[allocation.node_id], allocation.task_states
        native = desired_services(allocation, client, provider="nomad").registrations if self.own else ()
        for kind, registrations in ((Kind.SERVICE, desired.registrations), (Kind.NOMAD_SERVICE, native)):
            for declared in registrations:
                ended = declared.task in states and states[declared.task or ""].state == "dead"
                if declared.id in known or ended or not self._policy.covers(node, declared.service.name):
                    continue
                in_consul = kind is Kind.SERVICE
                words = (
                    (Verdict.MISSING, Reason.NOT_REGISTERED) if in_consul else (Verdict.KEEP, Reason.ALLOCATION_LIVE)
                )
                finding = Finding(node, declared.id, declared.service.name, allocation.id, *words, "", kind=kind)
                instance = Instance(finding, self.agent, clock, False, None, False, allocation, client, declared)
                if not in_consul:  # Its record is read only in doubt.
                    instance.address, instance.listed = _host_port(declared, allocation), True
                yield instance


def _host_port(declared: Registration, allocation: Allocation) -> Address | None:
    service = declared.service
    ports: Mapping[str, Address] = {port.label: Address(port.host_ip, port.value) for port in allocation.ports}
    plain = service.address_mode in {"", "auto", "host"} and not service.address
    return ports.get(service.port_label) if plain else None
