"""Reads Consul's catalog from its leader: all of it, or some nodes."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import replace

from reconciler.clients.consul import NODE_READ, Consul
from reconciler.clients.http.rate_limits import for_each
from reconciler.model.entry import Entry, HealthCheck, Layer
from reconciler.model.observation import ConsulNode
from reconciler.model.policy import Policy
from reconciler.model.read import Absent, Found, FoundOrUnknown, Unknown
from reconciler.sweep.observe.shared_reads import (
    ReadProblems,
    report_hidden_services,
    token_reads_all_services,
    with_health,
)
from reconciler.sweep.progress import Progress

_LAYERS = (Layer.CATALOG,)


class Catalog:
    def __init__(self, consul: Consul, policy: Policy) -> None:
        self._consul, self._policy = consul, policy
        self._last: dict[str, ConsulNode] = {}

    async def read(self, names: Set[str] | None, problems: ReadProblems, progress: Progress) -> tuple[ConsulNode, ...]:
        """With no `names`, reads every node."""
        consul = self._consul
        listed = sorted(names) if names is not None else await self._names(problems)
        reads = await progress.for_each("Reading Consul's nodes", listed, self._node)
        filtered = any(isinstance(read, Found) and read.filtered for read in reads.values())
        checks, reads_all, reads_nodes = await asyncio.gather(
            self._critical_checks(names),
            token_reads_all_services(consul, self._policy),
            consul.allowed([("node", "?", "read")]),
        )
        problems.entries_may_be_hidden |= isinstance(reads_nodes, Unknown)
        if reads_nodes == Found([False]):
            problems.note(consul.denied(NODE_READ, "cannot see every node"))
        report_hidden_services(consul, self._policy, problems, reads_all, filtered=filtered)
        # Left out, as from the catalog's list. A node that ACLs hide reads the same, and must keep its link.
        left = {name for name in names or () if reads[name] == Found(ConsulNode(name)) and reads_nodes == Found([True])}
        noted = {name: problems.note(reads[name]) for name in listed if name not in left}
        nodes = [
            read.value if isinstance(read, Found) else ConsulNode(name, whole=False) for name, read in noted.items()
        ]
        if isinstance(checks, Unknown):
            problems.note(checks)
            return tuple(replace(node, whole=False, failing=None) for node in nodes)
        critical: defaultdict[str, list[HealthCheck]] = defaultdict(list)
        for check in checks.value:
            critical[check.node].append(check)
        return tuple(with_health(node, critical[node.name]) if node.name in critical else node for node in nodes)

    async def _names(self, problems: ReadProblems) -> list[str]:
        read = problems.note(await self._consul.nodes())
        if isinstance(read, Unknown):
            return []
        if not read.value or read.filtered:
            problems.note(self._consul.denied(NODE_READ, "cannot see every node"))
        self._last = {node.node: self._last[node.node] for node in read.value if node.node in self._last}
        return [node.node for node in read.value]

    async def _critical_checks(self, names: Iterable[str] | None) -> FoundOrUnknown[list[HealthCheck]]:
        if names is None:
            return await self._consul.critical_checks()
        reads = (await for_each(names, self._consul.critical_checks)).values()
        failure = next((read for read in reads if isinstance(read, Unknown)), None)
        return failure or Found([check for read in reads if isinstance(read, Found) for check in read.value])

    async def _node(self, name: str) -> FoundOrUnknown[ConsulNode]:
        read = await self._consul.catalog_node(name)
        if isinstance(read, Unknown):
            return read
        if isinstance(read, Absent):  # It has left.
            self._last.pop(name, None)
            return Found(ConsulNode(name))
        address = read.value.node.address
        entries = tuple([Entry.of(name, address, service, _LAYERS) for service in read.value.services.values()])
        node = ConsulNode(name, entries, address=address)
        # A node that has not changed is shared with the last report, or a daemon would hold the catalog twice.
        if self._last.get(name) != node:
            self._last[name] = node
        return Found(self._last[name], filtered=read.filtered)
