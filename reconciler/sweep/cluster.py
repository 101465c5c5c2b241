"""Observing cluster scope. It starts from Consul's catalog, so hosts that Nomad has forgotten are found."""

import time
from collections.abc import Set
from dataclasses import replace

from reconciler.clients.consul import Agent, Consul
from reconciler.clients.nomad import Nomad
from reconciler.core.allocation import IN_DOUBT
from reconciler.core.links import find_links
from reconciler.core.memory import Memory
from reconciler.core.observation import ConsulNode, NomadView, Observation
from reconciler.core.policy import Policy
from reconciler.core.read import Found, Unknown
from reconciler.sweep.catalog import Catalog
from reconciler.sweep.progress import Progress
from reconciler.sweep.region import RegionTables
from reconciler.sweep.sight import Gaps, read_pause, read_server_hosts


class ClusterObserver:
    def __init__(self, consul: Consul, nomad: Nomad) -> None:
        self._consul, self._nomad = consul, nomad
        self._catalog, self._region = Catalog(consul), RegionTables(nomad)

    async def observe(
        self, agent: Agent, memory: Memory, policy: Policy, gaps: Gaps, progress: Progress, also: Set[str]
    ) -> Observation:
        """`also` are allocations to ask about although they may have no entry."""
        nodes = await self._catalog.read(policy, gaps, progress)
        view = await self._nomad_view(nodes, gaps, progress, also)
        observation = Observation(time.monotonic(), agent.config.datacenter, nodes, memory, nomad=view)
        nodes = await self._with_passing_checks(observation, gaps, progress)
        return replace(observation, nodes=nodes, pause=await read_pause(self._consul, gaps))

    async def _nomad_view(
        self, nodes: tuple[ConsulNode, ...], gaps: Gaps, progress: Progress, also: Set[str]
    ) -> NomadView:
        index = gaps.note(await self._nomad.allocations_index())
        if isinstance(index, Unknown):
            return NomadView(index, index)
        clients = gaps.note(await self._region.nodes(progress))
        wanted = {entry.allocation for node in nodes for entry in node.entries if entry.allocation} | also
        allocations = await self._region.allocations(index.value, wanted, gaps, progress)
        return NomadView(index, clients, allocations, await read_server_hosts(self._nomad, nodes))

    async def _with_passing_checks(
        self, observation: Observation, gaps: Gaps, progress: Progress
    ) -> tuple[ConsulNode, ...]:
        """Read only where a ready client may still run what its servers have forgotten."""
        nomad = observation.nomad
        one_witness = {key for key in nomad.unsettled if nomad.standing(key) in IN_DOUBT}
        links = find_links(observation) if one_witness else {}
        doubtful = [
            node.name
            for node in observation.nodes
            if node.name in links and links[node.name].ready
            if any(entry.allocation in one_witness for entry in node.entries)
        ]
        reads = await progress.for_each("Reading nodes' checks", doubtful, self._catalog.passing)
        return tuple(
            replace(node, passing=read.value) if isinstance(read := gaps.note(reads.get(node.name)), Found) else node
            for node in observation.nodes
        )
