"""Reading the whole of Consul's catalog. Health is read in every pass; entries only when an index has moved."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from pydantic import RootModel

from reconciler.clients.api import segment
from reconciler.clients.consul import NODE_READ, SERVICE_READ, CatalogNode, Consul, HealthCheck, node_services_path
from reconciler.core.entry import Entry, Layer, ListedService
from reconciler.core.observation import ConsulNode
from reconciler.core.payload import Payload
from reconciler.core.policy import Policy
from reconciler.core.read import Found, Listing, Unknown
from reconciler.sweep.progress import Progress
from reconciler.sweep.reuse import Reusable
from reconciler.sweep.sight import Gaps, check_sight, health

NO_NODE = 'Node == ""'  # A filter for when only the index is wanted.
_LAYERS = (Layer.CATALOG,)
_FROM_THE_LEADER = {"consistent": ""}


class _NodeServices(Payload):
    services: list[ListedService] | None = None


class _NodeServicesOrNull(RootModel[_NodeServices | None]):
    model_config = {"defer_build": True}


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
            return tuple(replace(node, whole=False) for node in nodes)
        critical: defaultdict[str, list[HealthCheck]] = defaultdict(list)
        for check in checks.value:
            critical[check.node].append(check)
        return tuple(ConsulNode(n.name, n.entries, n.whole, {}, *health(critical[n.name])) for n in nodes)

    async def passing(self, node: str) -> Listing[frozenset[str]]:
        """The IDs of the node's entries that have a check that is not critical."""
        query = {**_FROM_THE_LEADER, "filter": 'Status != "critical"'}
        read = await self._consul.get(
            f"/v1/health/node/{segment(node)}", list[HealthCheck], needs=NODE_READ, query=query
        )
        return Found(frozenset(check.service_id for check in read.value)) if isinstance(read, Found) else read

    async def _indexes(self) -> list[int]:
        consul, query = self._consul, _FROM_THE_LEADER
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
        await check_sight(
            consul, policy, gaps, filtered=any(isinstance(r, Found) and r.filtered for r in reads.values())
        )
        return [
            node.value if isinstance(node := gaps.note(reads[name]), Found) else ConsulNode(name, whole=False)
            for name in listed
        ]

    async def _node(self, listed: CatalogNode) -> Listing[ConsulNode]:
        name, path = listed.node, node_services_path(listed.node)
        answer = await self._consul.send("GET", path, _FROM_THE_LEADER)
        if isinstance(answer, Unknown):
            return answer
        read = self._consul.decode(answer, path, _NodeServicesOrNull, NODE_READ)
        if isinstance(read, Unknown):
            return read
        # Entries that have not changed are shared with the last report, or a daemon would hold the catalog twice.
        last = self._last.get(name)
        if not (last and last.entries and last.entries[0].source == answer.body):
            services = read.value.root.services if read.value.root else None  # None if the node has just left.
            entries = tuple([Entry.of(name, listed.address, s, _LAYERS, answer.body) for s in services or ()])
            last = self._last[name] = ConsulNode(name, entries)
        return Found(last, filtered=read.filtered)
