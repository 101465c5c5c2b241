"""Observing cluster scope. It starts from Consul's catalog, so hosts that Nomad has forgotten are found."""

import time
from collections.abc import Set
from dataclasses import replace

from reconciler.clients.consul import Agent, Consul
from reconciler.clients.nomad import Nomad
from reconciler.core.address import Address, parse_address
from reconciler.core.links import server_addresses
from reconciler.core.memory import Memory
from reconciler.core.observation import NOT_ASKED, ConsulNode, HostView, NomadView, Observation
from reconciler.core.planner import gather_evidence
from reconciler.core.policy import Policy
from reconciler.core.read import Found, Unknown
from reconciler.core.verdicts import agents
from reconciler.core.verdicts.evidence import Evidence
from reconciler.host.ports import dial
from reconciler.sweep.catalog import Catalog
from reconciler.sweep.progress import Progress
from reconciler.sweep.region import RegionTables
from reconciler.sweep.sight import Gaps, read_pause
from reconciler.sweep.witnesses import ask_clients, with_departed_hosts, with_renamed_nodes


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
        observation = Observation(
            time.monotonic(), agent.config.datacenter, nodes, memory, nomad=view, clock=time.time()
        )
        observation = await with_renamed_nodes(self._consul, observation)
        evidence = gather_evidence(observation, policy)
        observation = await with_departed_hosts(self._consul, observation, evidence, gaps)
        progress.begin("Asking Nomad's clients")
        if clients := await ask_clients(self._nomad, evidence):
            evidence = gather_evidence(observation := replace(observation, clients=clients), policy)
        host = HostView(dialled=await dial({address for node in evidence for address in _to_dial(node)}))
        return replace(observation, host=host, pause=await read_pause(self._consul, gaps))

    async def _nomad_view(
        self, nodes: tuple[ConsulNode, ...], gaps: Gaps, progress: Progress, also: Set[str]
    ) -> NomadView:
        index = gaps.note(await self._nomad.allocations_index())
        if isinstance(index, Unknown):
            return NomadView(index, index)
        clients = gaps.note(await self._region.nodes(progress))
        wanted = {entry.allocation for node in nodes for entry in node.entries if entry.allocation} | also
        allocations = await self._region.allocations(index.value, wanted, gaps, progress)
        has_servers = any(map(server_addresses, nodes))
        return NomadView(
            index, clients, allocations, gaps.note(await self._nomad.servers()) if has_servers else NOT_ASKED
        )


def _to_dial(evidence: Evidence) -> set[Address]:
    """Only on that host's own addresses: a container's would lead to another one, beside the reconciler."""
    node, link = evidence.node, evidence.link
    addresses = {entry.address for entry in node.agent_entries if agents.successor(entry, evidence)}
    disowned = (allocation for allocation in evidence.in_doubt if evidence.client_has(allocation) == Found(False))
    addresses.update(address for allocation in disowned for address in evidence.host.addresses(allocation))
    if not addresses:
        return addresses
    clients = (parse_address(client.http_addr) for client in (link.ready if link else ()) if evidence.host.runs(client))
    hosts = {node.address, *(client.host for client in clients if client)}
    return {address for address in addresses if address.host in hosts}
