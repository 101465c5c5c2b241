"""Reading the whole of Consul's catalog. Health is read in every pass; entries only when an index has moved."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from reconciler.clients.consul import FROM_THE_LEADER, NODE_READ, SERVICE_READ, CatalogNode, Consul, HealthCheck
from reconciler.core.entry import Entry, Layer
from reconciler.core.observation import ConsulNode
from reconciler.core.policy import Policy
from reconciler.core.read import Absent, Found, Listing, Unknown
from reconciler.sweep.progress import Progress
from reconciler.sweep.reuse import Reusable
from reconciler.sweep.sight import Gaps, ask_sight, check_sight, health

NO_NODE = 'Node == ""'  # A filter for when only the index is wanted.
_LAYERS = (Layer.CATALOG,)


class Catalog:
    def __init__(self, consul: Consul) -> None:
        self._consul = consul
        self._unchanged: Reusable[list[ConsulNode]] = Reusable(consul)
        self._last: dict[str, ConsulNode] = {}

    async def read(self, policy: Policy, gaps: Gaps, progress: Progress) -> tuple[ConsulNode, ...]:
        nodes = self._unchanged.at(*await self._indexes())
        if nodes is None:
            own = Gaps()
            nodes = await self._entries(policy, own, progress)
            gaps.problems |= own.problems
            if not own.problems:
                self._unchanged.keep(nodes)

        checks = gaps.note(await self._consul.critical_checks())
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

    async def _entries(self, policy: Policy, gaps: Gaps, progress: Progress) -> list[ConsulNode]:
        consul = self._consul
        read = gaps.note(await consul.nodes())
        if isinstance(read, Unknown):
            return []
        if not read.value or read.filtered or await consul.allowed([("node", "?", "read")]) == Found([False]):
            gaps.note(consul.denied(NODE_READ, "cannot see every node"))
        listed = {node.node: node for node in read.value}
        self._last = {name: last for name, last in self._last.items() if name in listed}
        reads = await progress.for_each("Reading Consul's nodes", listed, lambda name: self._node(listed[name]))
        filtered = any(isinstance(read, Found) and read.filtered for read in reads.values())
        check_sight(consul, policy, gaps, await ask_sight(consul, policy), filtered=filtered)
        return [
            node.value if isinstance(node := gaps.note(reads[name]), Found) else ConsulNode(name, whole=False)
            for name in listed
        ]

    async def _node(self, listed: CatalogNode) -> Listing[ConsulNode]:
        name, read = listed.node, await self._consul.node_services(listed.node)
        if isinstance(read, Unknown):
            return read
        if isinstance(read, Absent):  # It has just left.
            return Found(ConsulNode(name))
        node = ConsulNode(
            name,
            tuple([Entry.of(name, listed.address, s, _LAYERS) for s in read.value.values()]),
            address=listed.address,
        )
        # A node that has not changed is shared with the last report, or a daemon would hold the catalog twice.
        if self._last.get(name) != node:
            self._last[name] = node
        return Found(self._last[name], filtered=read.filtered)
