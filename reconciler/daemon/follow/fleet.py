"""What cluster scope last read of each Consul node, and which nodes are due for a pass. It has no clock or network."""

import math
from collections.abc import Iterable, Mapping, Set
from itertools import islice

from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.back_off import BackOff
from reconciler.model.finding import ON_NO_NODE, Kind, Outcome, Reason, Verdict
from reconciler.model.mode import FleetCount, Focus
from reconciler.model.observation import ConsulNode
from reconciler.model.read import Absent, Found, Read
from reconciler.model.report import Report
from reconciler.plan.links import agent_may_have_moved, client_addresses

FIRST_RETRY = 0.5  # Seconds after a pass that failed.
_MOST_DUE = 50  # Nodes in one pass, so that an event does not wait long behind it.


class Fleet:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self.nodes: dict[str, ConsulNode] = {}
        self.clients: Mapping[str, NomadNode] = {}
        self.touched: set[str] = set()  # Nodes that have changed.
        self.unsettled: set[str] = set()  # Nodes whose verdicts can change with no change to the catalog.
        self._count = FleetCount()
        self._allocations: dict[str, Read[Allocation]] = {}
        self._node_of: dict[str, str] = {}  # By allocation.
        self._listed: Mapping[str, int] = {}  # The indexes that were compared since the last pass began.
        self._outdated: set[str] = set()
        self._due: dict[str, float] = {}  # Nodes with a hold, a grace period or a failed removal.
        self._retries: dict[str, BackOff] = {}

    @property
    def next_due(self) -> float:
        return -math.inf if self.touched else min(self._due.values(), default=math.inf)

    def dead_host_due(self, now: float) -> bool:
        return any(at <= now and self.nodes[name].dead_since is not None for name, at in self._due.items())

    def runs(self, allocation: str) -> bool:
        return allocation not in self._outdated and bool(Focus(self._allocations).cached([allocation]))

    def take(self, now: float) -> Focus:
        due = list(islice((name for name, at in self._due.items() if at <= now), _MOST_DUE))
        names, self.touched = frozenset(self.touched.union(due)), set()
        for key in self._outdated:
            self._allocations.pop(key, None)
        self._outdated.clear()
        self._listed = {}
        # These will most likely need fresh reads, and the witnesses need not be asked twice.
        outdated = frozenset(key for name in names & self._due.keys() for key in self.nodes[name].allocations)
        return Focus(self._allocations, outdated, names, self._count.without(names), self.clients)

    def note(self, report: Report, now: float) -> None:
        if (observation := report.observation) is None:
            return
        if observation.others is None:
            self.clients = observation.nomad.known_nodes
        self._count = report.fleet
        for name in self.nodes.keys() - report.unjudged:  # With those that have left the catalog.
            self._forget(name)
        for node in observation.nodes:
            self.nodes[node.name] = node
            for key in node.allocations:
                self._node_of[key], self._allocations[key] = node.name, observation.nomad.allocation(key)
            if node.dead_since is not None or agent_may_have_moved(node):
                self.unsettled.add(node.name)
        # A comparison during the pass knew nothing of the allocations that the pass found.
        self._outdate([key for node in observation.nodes for key in node.allocations if self._listed_newer(key)])
        findings = [f for f in report.findings if f.verdict is not Verdict.KEEP and f.kind not in ON_NO_NODE]
        self.touched.update(f.node for f in findings if f.kind is Kind.NODE and f.outcome is Outcome.REMOVED)
        left = [finding for finding in findings if finding.outcome is not Outcome.REMOVED]
        self.unsettled.update(finding.node for finding in left)

        waits = {f.node: self._interval for f in left if f.verdict is Verdict.HOLD and f.reason is not Reason.PAUSED}
        failed = {finding.node for finding in left if finding.outcome is Outcome.FAILED}
        for name in self._retries.keys() - report.unjudged - failed:
            del self._retries[name]
        for name in failed:
            waits[name] = self._retries.setdefault(name, BackOff(FIRST_RETRY, self._interval)).next()
        for (_, name), end in report.grace_ends.items():
            if name:
                waits[name] = min(end, waits.get(name, self._interval))
        self._due |= {name: now + wait for name, wait in waits.items()}

    def _listed_newer(self, allocation: str) -> bool:
        read = self._allocations[allocation]
        return isinstance(read, Found) and self._listed.get(allocation, 0) > read.value.modify_index

    def _forget(self, name: str) -> None:
        self.unsettled.discard(name)
        self._due.pop(name, None)
        for key in self.nodes.pop(name).allocations if name in self.nodes else ():
            if self._node_of.get(key) == name:
                del self._node_of[key]
                self._allocations.pop(key, None)

    def allocation_changed(self, told: Allocation) -> None:
        known = self._allocations.get(told.id)
        if isinstance(known, Found) and known.value.modify_index >= told.modify_index:
            return
        self._outdate([told.id])
        # Its entries may be newer than the last read of its node.
        client = self.clients.get(told.node_id)
        if client and client.consul_node and client.consul_node[1] in self.nodes:
            self.touched.add(client.consul_node[1])

    def job_deregistered(self, job: str) -> None:
        self._outdate([key for key, r in self._allocations.items() if isinstance(r, Found) and r.value.job_id == job])

    def compare_allocations(self, indexes: Mapping[str, int]) -> None:
        """`indexes` has the ModifyIndex of every allocation that Nomad lists."""
        self._listed = indexes
        self._outdate(
            [
                key
                for key, read in self._allocations.items()
                if (isinstance(read, Found) and indexes.get(key) != read.value.modify_index)
                or (isinstance(read, Absent) and key in indexes)
            ]
        )

    def _outdate(self, allocations: Iterable[str]) -> None:
        """A pass that is under way may yet store an older read, so they are dropped only when the next begins."""
        for key in allocations:
            self._outdated.add(key)
            if key in self._node_of:
                self.touched.add(self._node_of[key])

    def client_changed(self, told: NomadNode, *, gone: bool) -> None:
        known = self.clients.get(told.id)
        if gone or known is None or known.modify_index < told.modify_index:
            others = {key: client for key, client in self.clients.items() if key != told.id}
            self.compare_clients(others if gone else others | {told.id: told})

    def compare_clients(self, clients: Mapping[str, NomadNode]) -> None:
        before, self.clients = self.clients, clients
        changed = {key for key in before.keys() | clients.keys() if _index(before, key) != _index(clients, key)}
        both = [table[key] for table in (before, clients) for key in changed & table.keys()]
        if not both:
            return
        names, addresses = {c.consul_node[1] for c in both if c.consul_node}, {c.http_addr for c in both}
        self.touched.update(n.name for n in self.nodes.values() if n.name in names or client_addresses(n) & addresses)

    def compare_dead(self, dead_since: Mapping[str, int]) -> None:
        before = {node.name: node.dead_since for node in self.nodes.values() if node.dead_since}
        self.touched.update(name for name, _ in before.items() ^ dead_since.items())

    def compare_maintenance(self, notes: Set[tuple[str, str, str]]) -> None:
        """`notes` has the node, the entry's ID and the operator's reason."""
        before = {(node.name, *item) for node in self.nodes.values() for item in node.maintenance.items()}
        self.touched.update(name for name, _, _ in before ^ notes)

    def compare_names(self, names: Set[str]) -> None:
        self.touched |= names ^ self.nodes.keys()


def _index(clients: Mapping[str, NomadNode], key: str) -> int | None:
    return clients[key].modify_index if key in clients else None
