"""Reads all of Consul's catalog. Health is read in every pass; entries only when an index has moved."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from reconciler.clients.consul import FROM_THE_LEADER, NODE_READ, SERVICE_READ, CatalogNode, Consul, HealthCheck
from reconciler.model.entry import Entry, Layer
from reconciler.model.observation import ConsulNode
from reconciler.model.policy import Policy
from reconciler.model.read import Absent, Found, FoundOrUnknown, Unknown
from reconciler.sweep.observe.index_cache import IndexCache
from reconciler.sweep.observe.shared_reads import ReadProblems, health, report_hidden_services, token_reads_all_services
from reconciler.sweep.progress import Progress

NO_NODE = 'Node == ""'  # A filter for when only the index is wanted.
_LAYERS = (Layer.CATALOG,)


class Catalog:
    def __init__(self, consul: Consul) -> None:
        self._consul = consul
        self._unchanged: IndexCache[tuple[list[ConsulNode], ReadProblems]] = IndexCache(consul)
        self._last: dict[str, ConsulNode] = {}

    async def read(self, policy: Policy, problems: ReadProblems, progress: Progress) -> tuple[ConsulNode, ...]:
        kept = self._unchanged.at(*await self._indexes())
        if kept is None:
            own = ReadProblems()
            kept = await self._entries(policy, own, progress), own
            if not own.failures:
                self._unchanged.keep(kept)
        nodes, own = kept
        problems.add(own)  # What was hidden from the read is hidden from every pass that reuses it.

        checks = problems.note(await self._consul.critical_checks())
        if isinstance(checks, Unknown):
            return tuple(replace(node, whole=False, failing=None) for node in nodes)
        critical: defaultdict[str, list[HealthCheck]] = defaultdict(list)
        for check in checks.value:
            critical[check.node].append(check)
        return tuple(ConsulNode(n.name, n.entries, n.whole, {}, *health(critical[n.name]), n.address) for n in nodes)

    async def _indexes(self) -> list[int]:
        consul, query = self._consul, FROM_THE_LEADER
        reads = (
            await consul.get("/v1/catalog/nodes", list[Any], needs=NODE_READ, query={**query, "filter": NO_NODE}),
            await consul.get("/v1/catalog/services", dict[str, Any], needs=SERVICE_READ, query=query),
        )
        return [read.index if isinstance(read, Found) else 0 for read in reads]

    async def _entries(self, policy: Policy, problems: ReadProblems, progress: Progress) -> list[ConsulNode]:
        consul = self._consul
        read = problems.note(await consul.nodes())
        if isinstance(read, Unknown):
            return []
        reads_nodes = await consul.allowed([("node", "?", "read")])
        problems.entries_may_be_hidden |= isinstance(reads_nodes, Unknown)
        if not read.value or read.filtered or reads_nodes == Found([False]):
            problems.note(consul.denied(NODE_READ, "cannot see every node"))
        listed = {node.node: node for node in read.value}
        self._last = {name: last for name, last in self._last.items() if name in listed}
        reads = await progress.for_each("Reading Consul's nodes", listed, lambda name: self._node(listed[name]))
        filtered = any(isinstance(read, Found) and read.filtered for read in reads.values())
        reads_all = await token_reads_all_services(consul, policy)
        report_hidden_services(consul, policy, problems, reads_all, filtered=filtered)
        return [
            node.value if isinstance(node := problems.note(reads[name]), Found) else ConsulNode(name, whole=False)
            for name in listed
        ]

    async def _node(self, listed: CatalogNode) -> FoundOrUnknown[ConsulNode]:
        name, read = listed.node, await self._consul.node_services(listed.node)
        if isinstance(read, Unknown):
            return read
        if isinstance(read, Absent):  # It has just left.
            return Found(ConsulNode(name))
        entries = tuple([Entry.of(name, listed.address, s, _LAYERS) for s in read.value.values()])
        node = ConsulNode(name, entries, address=listed.address)
        # A node that has not changed is shared with the last report, or a daemon would hold the catalog twice.
        if self._last.get(name) != node:
            self._last[name] = node
        return Found(self._last[name], filtered=read.filtered)
