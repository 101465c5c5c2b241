"""Observing cluster scope. It starts from Consul's catalog, so hosts that Nomad has forgotten are found."""

import time
from collections import defaultdict

from reconciler.clients.consul import NODE_READ, Agent, Consul, HealthCheck
from reconciler.clients.nomad import Nomad
from reconciler.clients.pacing import for_each
from reconciler.core.allocation import Allocation
from reconciler.core.entry import Entry, Layer
from reconciler.core.memory import Memory
from reconciler.core.observation import ConsulNode, NomadView, Observation
from reconciler.core.policy import Policy
from reconciler.core.read import Found, Read, Unknown
from reconciler.sweep.sight import (
    Gaps,
    NomadNodes,
    check_sight,
    health,
    look_up_the_rest,
    read_pause,
    read_server_hosts,
)


class ClusterObserver:
    def __init__(self, consul: Consul, nomad: Nomad) -> None:
        self._consul, self._nomad, self._nomad_nodes = consul, nomad, NomadNodes(nomad)

    async def observe(self, agent: Agent, memory: Memory, policy: Policy, gaps: Gaps) -> Observation:
        nodes = await self._catalog(policy, gaps)
        nomad = await self._nomad_view(nodes, gaps)
        pause = await read_pause(self._consul, gaps)
        return Observation(time.monotonic(), agent.config.datacenter, nodes, memory, pause, nomad)

    async def _catalog(self, policy: Policy, gaps: Gaps) -> tuple[ConsulNode, ...]:
        consul = self._consul
        listed = gaps.note(await consul.nodes())
        if isinstance(listed, Unknown):
            return ()
        if not listed.value or listed.filtered or await consul.allowed([("node", "?", "read")]) == Found([False]):
            gaps.note(consul.denied(NODE_READ, "cannot see every node"))
        reads = await for_each((node.node for node in listed.value), consul.node_services)
        await check_sight(
            consul, policy, gaps, filtered=any(isinstance(r, Found) and r.filtered for r in reads.values())
        )
        checks = gaps.note(await consul.critical_checks())
        critical: defaultdict[str, list[HealthCheck]] = defaultdict(list)
        for check in checks.value if isinstance(checks, Found) else ():
            critical[check.node].append(check)

        nodes = []
        for node in listed.value:
            read = gaps.note(reads[node.node])
            services = read.value.services if isinstance(read, Found) else ()
            entries = tuple(Entry.of(node.node, node.address, service, (Layer.CATALOG,)) for service in services)
            whole = not isinstance(read, Unknown) and isinstance(checks, Found)
            nodes.append(ConsulNode(node.node, entries, whole, {}, *health(critical[node.node])))
        return tuple(nodes)

    async def _nomad_view(self, nodes: tuple[ConsulNode, ...], gaps: Gaps) -> NomadView:
        nomad = self._nomad
        index = gaps.note(await nomad.allocations_index())
        if isinstance(index, Unknown):
            return NomadView(index, index)
        clients = gaps.note(await self._nomad_nodes.read())
        stubs = gaps.note(await nomad.allocations())
        listed: dict[str, Read[Allocation]] = {a.id: Found(a) for a in stubs.value} if isinstance(stubs, Found) else {}
        allocations = await look_up_the_rest(nomad, listed, nodes, gaps)
        return NomadView(index, clients, allocations, await read_server_hosts(nomad, nodes))
