"""Observes one node. Consul is read before Nomad, so that an allocation started in between cannot look absent."""

import asyncio
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Protocol

from reconciler.clients.consul import Consul, rule
from reconciler.clients.consul_self import ConsulAgent
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.model.allocation import Allocation
from reconciler.model.entry import SERVER_PREFIX, ConsulService, Entry, HealthCheck, Layer, addressable
from reconciler.model.finding import Finding, Reason
from reconciler.model.memory import Memory
from reconciler.model.mode import Focus, Mode
from reconciler.model.observation import (
    NOT_ASKED,
    NOT_WAITED_FOR,
    SETTLE_TIME,
    CheckLists,
    ConsulNode,
    Declared,
    Difference,
    NomadView,
    Observation,
    ThisHost,
)
from reconciler.model.policy import Policy
from reconciler.model.read import Absent, Fault, Found, Read, Unknown
from reconciler.plan.differences import expected, find_differences
from reconciler.plan.evidence import Evidence
from reconciler.plan.kinds.checks import only_in_catalog
from reconciler.plan.planner import gather_evidence
from reconciler.sweep.observe.host import HostObserver
from reconciler.sweep.observe.nomad_tables import with_nodes_of_ended
from reconciler.sweep.observe.other_clusters import with_other_clusters
from reconciler.sweep.observe.own_nodes import OwnNodes
from reconciler.sweep.observe.own_region import ServerAddresses, pin_region
from reconciler.sweep.observe.shared_reads import (
    ReadProblems,
    read_pause,
    report_hidden_services,
    token_reads_all_services,
    with_health,
)
from reconciler.sweep.observe.this_host import OwnAgent, nodes_of_this_machine, vote_time
from reconciler.sweep.observe.witnesses import ClientAsker, with_renamed_nodes
from reconciler.sweep.progress import Progress

_CHECKS_GAP = 10.0  # While all is well, a daemon compares the checks no more often, however much changes.


class DeclaredJobs(Protocol):
    """Handed to the sweep, so that the hooks never load the parser."""

    async def observe(self, agent: ConsulAgent, node: ConsulNode, problems: ReadProblems, acts: bool) -> Declared: ...

    async def register(self, findings: list[Finding]) -> list[Finding]:
        """Registers the services, and returns the findings with their outcomes."""


class NodeObserver:
    def __init__(self, consul: Consul, nomad: Nomad | None, policy: Policy, declared: DeclaredJobs | None) -> None:
        self._consul, self._nomad, self._policy, self._declared = consul, nomad, policy, declared
        self._nomad_nodes = OwnNodes(nomad) if nomad else None
        self._servers = ServerAddresses(consul, nomad) if nomad else None
        self._own_agent = OwnAgent(consul)
        self._host = HostObserver(policy)
        self._asker = ClientAsker()
        self.deaths = self._host.deaths
        self._differences: dict[Difference, float] = {}
        self._checks_at = -math.inf
        self._view = NomadView()

    async def memory_name(self, agent: ConsulAgent) -> str:
        return f"memory/node/{agent.config.datacenter}/{agent.config.node_name}"

    async def observe(
        self, agent: ConsulAgent, memory: Memory, mode: Mode, problems: ReadProblems, progress: Progress
    ) -> Observation:
        if memory.agent_address not in {"", agent.member.addr} and mode.acts and not mode.host_stopping:
            await asyncio.sleep(vote_time(agent))  # This host has moved, or is a clone with the original's memory.
        observation = await self._look(agent, memory, mode, noted := ReadProblems())
        if mode.looks_twice and (wait := max(observation.unsettled.values(), default=0)):
            if self._consul.transport.deadline - time.monotonic() < 2 * SETTLE_TIME:
                noted.warnings.append("there was no time to see if some differences last; raise --deadline")
            else:
                await asyncio.sleep(wait)
                observation = await self._look(agent, memory, mode, noted := ReadProblems())
        problems.add(noted)
        return observation

    async def _look(self, agent: ConsulAgent, memory: Memory, mode: Mode, problems: ReadProblems) -> Observation:
        policy, seen, self._differences = self._policy, self._differences, {}
        all_checks = not mode.host_stopping and (mode.focus is None or time.monotonic() >= self._checks_at)
        (node, this_host), pause = await asyncio.gather(
            self._consul_node(agent, problems, all_checks), read_pause(self._consul, problems)
        )
        if all_checks:
            self._checks_at = time.monotonic() + (0 if only_in_catalog(node) else _CHECKS_GAP)
        observation = Observation(time.monotonic(), agent.config.datacenter, (node,), memory, pause, clock=time.time())
        observation = replace(observation, hosts=agent.stats.serf_lan.members, agent=agent.settings)
        if mode.host_stopping or this_host.clash:
            return replace(observation, this_host=this_host)
        view = await self.deaths.unless_one_comes(self._nomad_view(observation, mode.focus, problems))
        if view is None:  # Nomad may take seconds to answer or fail, and the host alone can prove a death.
            self._differences = seen
            observation = replace(observation, nomad=NomadView(NOT_WAITED_FOR, NOT_WAITED_FOR), this_host=this_host)
            evidence = await self._host.with_sockets(observation, agent.member.addr)
            return (await self._host.with_processes(evidence)).observation
        view = self._view = self._view if view == self._view else view  # An equal one has its services worked out.
        memory = replace(memory.in_region(self._nomad.pinned if self._nomad else ""), agent_address=agent.member.addr)
        here = problems.note(nodes_of_this_machine(view.known_nodes.values(), memory.client_address))
        this_host = replace(this_host, nomad_nodes=here.value) if isinstance(here, Found) else ThisHost(here)
        observation = replace(observation, nomad=view, memory=memory, this_host=this_host)
        observation = await with_renamed_nodes(self._consul, observation)
        if self._nomad:
            observation = await with_other_clusters(self._nomad, observation, problems)
        if self._declared:
            observation = replace(observation, declared=await self._declared.observe(agent, node, problems, mode.acts))

        # Asked after Nomad, so that a service that was registered between the two reads does not look missing.
        [evidence] = gather_evidence(observation, policy)
        wanted = {key for key, name, _ in expected(evidence) if policy.covers(node.name, name)}
        if observation.declared:
            wanted |= observation.declared.services.keys() - {e.id for e in node.entries if Layer.AGENT in e.layers}
        later = await self._ask_agent(wanted - node.on_agent.keys(), problems)
        node = replace(node, on_agent={**node.on_agent, **{key: _without_value(read) for key, read in later.items()}})
        evidence = await self._with_witnesses(agent, replace(observation, nodes=(node,)), mode, problems)
        self._differences = {
            difference: seen.get(difference, observation.now)
            for difference in find_differences(evidence)
            if difference.reason is not Reason.NOT_REGISTERED or node.agent_lacks(difference.id)
        }
        return replace(evidence.observation, differences=self._differences)

    async def _consul_node(
        self, agent: ConsulAgent, problems: ReadProblems, all_checks: bool
    ) -> tuple[ConsulNode, ThisHost]:
        consul, policy, name = self._consul, self._policy, agent.config.node_name
        listed, held, checks, reads_all = await asyncio.gather(
            consul.catalog_node(name),
            consul.agent_services(),
            consul.node_checks(name) if all_checks else consul.critical_checks(name),
            token_reads_all_services(consul, policy),
        )
        this_host = ThisHost(self._own_agent.node(agent, listed.value.node if isinstance(listed, Found) else None))
        if this_host.clash:
            # Not even the agent's own entries may go: it would pass each removal on to the other's catalog node.
            problems.note(this_host.clash)
            return ConsulNode(name, whole=False), this_host
        catalog = await self._why_no_node(name) if isinstance(listed, Absent) else listed
        filtered = any(isinstance(read, Found) and read.filtered for read in map(problems.note, (catalog, held)))
        report_hidden_services(consul, policy, problems, reads_all, filtered=filtered)

        in_catalog = catalog.value.services if isinstance(catalog, Found) else {}
        on_agent = dict(held.value) if isinstance(held, Found) else {}
        by_id = await self._ask_agent(in_catalog.keys() - on_agent.keys(), problems)
        on_agent |= {key: read.value for key, read in by_id.items() if isinstance(read, Found)}
        entries = []
        for key, service in (on_agent | in_catalog).items():
            layers = tuple(layer for layer, has in ((Layer.AGENT, on_agent), (Layer.CATALOG, in_catalog)) if key in has)
            entries.append(Entry.of(name, agent.member.addr, service, layers))
        whole = isinstance(catalog, Found) and isinstance(held, Found)
        node = ConsulNode(name, tuple(entries), whole, {key: _without_value(r) for key, r in by_id.items()})
        if isinstance(checks := problems.note(checks), Unknown):
            return replace(node, failing=None), this_host
        lists = await self._check_lists(checks.value, problems) if all_checks and whole else None
        node = with_health(node, checks.value)
        # The agent answers, so its host is alive whatever `serfHealth` says.
        return replace(node, dead_since=None, lost_by_servers=node.dead_since is not None, checks=lists), this_host

    async def _check_lists(self, checks: list[HealthCheck], problems: ReadProblems) -> CheckLists:
        in_catalog = tuple(check for check in checks if check.check_id != "serfHealth")  # The servers keep that one.
        on_agent = await self._consul.agent_checks() if in_catalog else Found(frozenset[str]())
        if isinstance(on_agent, Unknown):
            problems.warnings.append(f"could not compare the agent's checks with the catalog's: {on_agent}")
            return CheckLists(in_catalog, on_agent, {})
        services = {check.service_id for check in in_catalog if check.check_id not in on_agent.value}
        answers = await self._ask_agent(services, problems)
        return CheckLists(in_catalog, on_agent, {key: _without_value(read) for key, read in answers.items()})

    async def _why_no_node(self, name: str) -> Unknown:
        if await self._consul.allowed([("node", name, "read")]) == Found([False]):
            return self._consul.denied(rule("node", name, "read"), "cannot see this node in the catalog")
        fix = "wait until the agent has joined, and check that its own token may write the node"
        return Unknown(Fault.UNREACHABLE, f"Consul's catalog does not have the node {name}", fix, "consul")

    async def _ask_agent(self, entry_ids: Iterable[str], problems: ReadProblems) -> dict[str, Read[ConsulService]]:
        reads = await for_each(filter(addressable, entry_ids), self._consul.agent_service)
        return {key: problems.note(read) for key, read in reads.items()}

    async def _nomad_view(self, observation: Observation, focus: Focus | None, problems: ReadProblems) -> NomadView:
        if self._nomad is None or self._nomad_nodes is None or self._servers is None:
            return NomadView()
        nomad, [node], memory = self._nomad, observation.nodes, observation.memory
        await self._servers.use(memory)
        region = problems.note(await pin_region(nomad, node, observation.datacenter, memory.region))
        if isinstance(region, Unknown):
            return NomadView(region, region)
        known = memory.in_region(region.value).nomad_nodes
        wanted = node.allocations.union(focus.allocations if focus else ())
        cached = focus.cached(wanted) if focus else {}
        list_on = partial(nomad.node_allocations, shape=list[Allocation])
        # Read in parallel: on a host that has just booted, every round trip is slow.
        index, nodes, lists, by_id = await asyncio.gather(
            nomad.allocations_index(),
            self._nomad_nodes.read(node, known),
            for_each(() if focus else known, list_on),
            for_each(wanted - cached.keys() if focus else (), nomad.allocation),
        )
        if isinstance(index, Unknown):
            return NomadView(problems.note(index), index)
        allocations = cached | by_id
        if not focus and isinstance(nodes, Found):
            lists |= await for_each(nodes.value.keys() - lists.keys(), list_on)
            for read in (problems.note(lists[key]) for key in sorted(nodes.value)):
                allocations |= {a.id: Found(a) for a in read.value} if isinstance(read, Found) else {}
        # Lists only save requests: they are filtered, so an allocation that they lack is looked up by ID.
        allocations |= await for_each(wanted - allocations.keys(), nomad.allocation)
        placed_on = {read.value.node_id for read in map(problems.note, allocations.values()) if isinstance(read, Found)}
        if isinstance(nodes, Found) and placed_on - nodes.value.keys():  # As on a client that was reinstalled.
            nodes = await self._nomad_nodes.read(node, placed_on.union(nodes.value))
        nodes = problems.note(await with_nodes_of_ended(nomad, nodes, {k: allocations[k] for k in node.allocations}))
        if not (allocations or focus):  # Either the node is idle, or the token may read no namespace.
            problems.note(await nomad.reads_some_namespace())
        moved = len({entry.address.host for entry in node.entries if entry.id.startswith(SERVER_PREFIX)}) > 1
        return NomadView(index, nodes, allocations, await nomad.servers() if moved else NOT_ASKED)

    async def _with_witnesses(
        self, agent: ConsulAgent, observation: Observation, mode: Mode, problems: ReadProblems
    ) -> Evidence:
        """The processes are read last, so that as little as possible can start between that and a removal."""
        evidence = await self._host.with_sockets(observation, agent.member.addr)
        if self._nomad and self._servers:
            memory = observation.memory
            if client := next(filter(evidence.host.runs, evidence.link.ready if evidence.link else ()), None):
                memory = replace(memory, server_urls=await self._servers.learn(client, memory.server_urls))
            elif evidence.host.client_refuses and memory.client_boot == memory.boot and observation.nomad.known_nodes:
                problems.warnings.append(f"this host's Nomad client at {memory.client_address} is down; restart it")
            elif evidence.link and not evidence.link.ready and any(map(evidence.host.runs, evidence.link.clients)):
                cause = "this host's Nomad client runs, but its servers have not heard from it"
                problems.warnings.append(f"{cause}; if that lasts, check its network, or restart it")
            observation, may_wait = replace(evidence.observation, memory=memory), mode.focus is not None
            observation = await self._asker.with_answers(self._nomad, observation, [evidence], may_wait=may_wait)
            [evidence] = gather_evidence(observation, self._policy)
        return await self._host.with_processes(evidence)


def _without_value(read: Read[ConsulService]) -> Read[None]:
    return Found(None) if isinstance(read, Found) else read
