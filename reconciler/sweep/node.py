"""Observing node scope: Consul first and Nomad second, so that an allocation started between cannot look absent."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Protocol

from reconciler.clients.api import quoted
from reconciler.clients.consul import Agent, Consul, rule
from reconciler.clients.nomad import Nomad
from reconciler.clients.pacing import for_each
from reconciler.core.address import parse_address
from reconciler.core.allocation import IN_DOUBT, Allocation
from reconciler.core.entry import ConsulService, Entry, Layer, addressable
from reconciler.core.finding import Finding
from reconciler.core.links import client_addresses
from reconciler.core.memory import Memory
from reconciler.core.observation import ConsulNode, Declared, HostView, NomadView, Observation
from reconciler.core.planner import gather_evidence
from reconciler.core.policy import Policy
from reconciler.core.read import Absent, Fault, Found, Listing, Read, Unknown
from reconciler.core.verdicts.allocations import expected
from reconciler.core.verdicts.evidence import Evidence
from reconciler.host.ports import dial, open_ports, own_addresses
from reconciler.sweep.sight import Gaps, NomadNodes, ask_sight, check_sight, health, read_pause, read_server_hosts


class DeclaredJobs(Protocol):
    """Handed to the sweep, so that the hooks never load the parser."""

    async def observe(self, agent: Agent, node: ConsulNode, gaps: Gaps, acts: bool) -> Declared: ...

    async def register(self, findings: list[Finding]) -> list[Finding]:
        """The same findings, each with its outcome."""


def nodes_on(node: ConsulNode) -> str:
    """Nomad's filter for the nodes that may run on this Consul node."""
    name = f'("unique.consul.name" in Attributes and Attributes["unique.consul.name"] == {quoted(node.name)})'
    return " or ".join([name, *(f"HTTPAddr == {quoted(address)}" for address in sorted(client_addresses(node)))])


class NodeObserver:
    def __init__(self, consul: Consul, nomad: Nomad | None, declared: DeclaredJobs | None) -> None:
        self._consul, self._nomad, self._declared = consul, nomad, declared
        self._nomad_nodes = NomadNodes(nomad) if nomad else None

    async def observe(self, agent: Agent, memory: Memory, policy: Policy, gaps: Gaps) -> Observation:
        node, pause = await asyncio.gather(self._consul_node(agent, policy, gaps), read_pause(self._consul, gaps))
        observation = Observation(time.monotonic(), agent.config.datacenter, (node,), memory, pause)
        if policy.host_stopping:
            return observation
        observation = replace(observation, nomad=await self._nomad_view(node, gaps))
        if self._declared:
            observation = replace(observation, declared=await self._declared.observe(agent, node, gaps, policy.acts))

        # Asked after Nomad, so that a service that was registered between the two reads does not look missing.
        [evidence] = gather_evidence(observation, policy)
        wanted = {key for key, name, _ in expected(evidence) if policy.covers(node.name, name)}
        if observation.declared:
            wanted |= observation.declared.services.keys() - {e.id for e in node.entries if Layer.AGENT in e.layers}
        later = await self._ask_agent(wanted - node.on_agent.keys(), gaps)
        node = replace(node, on_agent={**node.on_agent, **{key: _bare(read) for key, read in later.items()}})
        observation = replace(observation, nodes=(node,))
        return replace(observation, host=await self._host_view(agent, observation, policy))

    async def _consul_node(self, agent: Agent, policy: Policy, gaps: Gaps) -> ConsulNode:
        consul, name = self._consul, agent.config.node_name
        catalog, held, checks, sight = await asyncio.gather(
            consul.node_services(name), consul.agent_services(), consul.critical_checks(name), ask_sight(consul, policy)
        )
        if isinstance(catalog, Absent):
            catalog = await self._why_no_node(name)
        filtered = any(isinstance(read, Found) and read.filtered for read in map(gaps.note, (catalog, held)))
        check_sight(consul, policy, gaps, sight, filtered=filtered)

        in_catalog = catalog.value if isinstance(catalog, Found) else {}
        on_agent = dict(held.value) if isinstance(held, Found) else {}
        by_id = await self._ask_agent(in_catalog.keys() - on_agent.keys(), gaps)
        on_agent |= {key: read.value for key, read in by_id.items() if isinstance(read, Found)}
        entries = []
        for key, service in (on_agent | in_catalog).items():
            layers = (Layer.AGENT,) * (key in on_agent) + (Layer.CATALOG,) * (key in in_catalog)
            entries.append(Entry.of(name, agent.member.addr, service, layers))
        whole = isinstance(catalog, Found) and isinstance(held, Found)
        _, failing = health(checks.value if isinstance(checks, Found) else ())
        return ConsulNode(name, tuple(entries), whole, {key: _bare(r) for key, r in by_id.items()}, failing=failing)

    async def _why_no_node(self, name: str) -> Unknown:
        if await self._consul.allowed([("node", name, "read")]) == Found([False]):
            return self._consul.denied(rule("node", name, "read"), "cannot see this node in the catalog")
        fix = "wait until the agent has joined, and check that its own token may write the node"
        return Unknown(Fault.UNREACHABLE, f"Consul's catalog does not have the node {name}", fix, "consul")

    async def _ask_agent(self, entry_ids: Iterable[str], gaps: Gaps) -> dict[str, Read[ConsulService]]:
        reads = await for_each(filter(addressable, entry_ids), self._consul.agent_service)
        return {key: gaps.note(read) for key, read in reads.items()}

    async def _nomad_view(self, node: ConsulNode, gaps: Gaps) -> NomadView:
        if self._nomad is None or self._nomad_nodes is None:
            return NomadView()
        nomad = self._nomad
        # At once, with the last pass's nodes: on a host that has just booted, every round trip is slow.
        index, nodes, lists = await asyncio.gather(
            nomad.allocations_index(),
            self._nomad_nodes.read(nodes_on(node)),
            for_each(self._nomad_nodes.last_ids, nomad.node_allocations),
        )
        if isinstance(index, Unknown):
            return NomadView(gaps.note(index), index)
        here = nodes.value.keys() if isinstance(nodes, Found) else set[str]()
        gaps.note(nodes)
        lists |= await for_each(here - lists.keys(), nomad.node_allocations)
        listed: dict[str, Read[Allocation]] = {}
        for read in (gaps.note(lists[key]) for key in sorted(here)):
            listed |= {a.id: Found(a) for a in read.value} if isinstance(read, Found) else {}
        # Lists only save requests: they are filtered, so an allocation that they lack is looked up by ID.
        rest = await for_each({e.allocation for e in node.entries if e.allocation} - listed.keys(), nomad.allocation)
        allocations = listed | {key: gaps.note(read) for key, read in rest.items()}
        if not allocations:  # Is the node idle, or the token blind?
            gaps.note(await nomad.reads_some_namespace())
        return NomadView(index, nodes, allocations, await read_server_hosts(nomad, [node]))

    async def _host_view(self, agent: Agent, observation: Observation, policy: Policy) -> HostView:
        [node], view = observation.nodes, observation.nomad
        clients = [observation.memory.client_address, *(client.http_addr for client in view.known_nodes.values())]
        hosts = [a.host for a in (*map(parse_address, clients), *(entry.address for entry in node.entries)) if a]
        own = own_addresses([agent.member.addr, *hosts])
        if isinstance(own, Unknown):
            return HostView(own)
        ports = open_ports()
        beside = agent.member.addr in own.value or self._consul.transport.local
        if isinstance(ports, Found) and not (beside and agent.member.port in ports.value):
            # Every port would look closed.
            ports = Unknown(Fault.LOCAL, "the host's ports are not visible from here (a container, or another host?)")
        if isinstance(ports, Unknown):
            return HostView(ports)
        host = HostView(ports, own.value)
        [evidence] = gather_evidence(replace(observation, host=host), policy)
        return replace(host, dialled=await dial(evidence.serving.to_dial()), client_runs=await self._runs(evidence))

    async def _runs(self, evidence: Evidence) -> Mapping[str, Listing[bool]]:
        """Only where row 10 could apply."""
        if self._nomad is None:
            return {}
        view = evidence.observation.nomad
        keys = [key for key in evidence.by_allocation if view.standing(key) in IN_DOUBT and evidence.replaced(key)]
        return await for_each(keys, self._nomad.client_runs)


def _bare(read: Read[ConsulService]) -> Read[None]:
    return Found(None) if isinstance(read, Found) else read
