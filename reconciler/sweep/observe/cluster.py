"""Observes the cluster. It starts from Consul's catalog, so hosts that Nomad has forgotten are found."""

import time
from collections.abc import Mapping, Set
from dataclasses import replace

from reconciler.clients.consul import Consul
from reconciler.clients.consul_self import ConsulAgent
from reconciler.clients.nomad import Nomad, Region
from reconciler.config.settings import Settings
from reconciler.host.ports import dial, with_udp
from reconciler.model.allocation import NomadNode
from reconciler.model.memory import Memory
from reconciler.model.mode import Focus, Mode
from reconciler.model.observation import NOT_ASKED, ConsulNode, HostView, NomadView, Observation
from reconciler.model.read import Found, FoundOrUnknown, Unknown
from reconciler.model.registry import Registry
from reconciler.plan.links import client_addresses, server_addresses
from reconciler.plan.planner import gather_evidence
from reconciler.state.database import Database
from reconciler.sweep.observe.catalog import Catalog
from reconciler.sweep.observe.nomad_tables import RegionNodes, list_allocations, with_nodes_of_ended
from reconciler.sweep.observe.other_clusters import with_other_clusters
from reconciler.sweep.observe.registry import RegistryReader
from reconciler.sweep.observe.remote_ports import addresses_to_dial, may_serve_udp
from reconciler.sweep.observe.shared_reads import ReadProblems, read_pause
from reconciler.sweep.observe.tokens import TokenReader
from reconciler.sweep.observe.witnesses import (
    ClientAsker,
    with_checks_beside_marks,
    with_departed_hosts,
    with_hosts_of_tokens,
    with_members_for_pruning,
    with_renamed_nodes,
)
from reconciler.sweep.progress import Progress


class ClusterObserver:
    def __init__(self, consul: Consul, nomad: Nomad, settings: Settings, database: Database) -> None:
        self._consul, self._nomad = consul, nomad
        self._policy, self._lock_key = settings.policy, settings.cluster.lock_key
        self._catalog, self._clients = Catalog(consul, self._policy), RegionNodes(nomad)
        self._tokens = TokenReader(consul, database, settings)
        self._registry = RegistryReader(nomad, self._clients, settings)
        self._asker = ClientAsker()
        self._region: FoundOrUnknown[Region] = NOT_ASKED

    async def memory_name(self, agent: ConsulAgent) -> str | None:
        """Pins the region first. The name includes it, so that one region never reads another's links."""
        if isinstance(self._region, Unknown):
            self._region = await self._nomad.region()
        return f"memory/cluster/{self._document_key(agent)}" if isinstance(self._region, Found) else None

    def _document_key(self, agent: ConsulAgent) -> str:
        return f"{agent.config.datacenter}/{self._nomad.pinned}/{self._lock_key}"

    async def observe(
        self, agent: ConsulAgent, memory: Memory, mode: Mode, problems: ReadProblems, progress: Progress
    ) -> Observation:
        """Tokens and entries are read before Nomad, so that an allocation started in between cannot look absent."""
        focus = mode.focus
        tokens = None if focus else await self._tokens.read(problems)
        nodes = await self._catalog.read(focus.nodes if focus else None, problems, progress)
        of_tokens = {token.allocation for token in tokens.identities} if tokens else set()
        view = await self._nomad_view(nodes, memory, focus, problems, progress, of_tokens)
        observation = Observation(
            time.monotonic(),
            agent.config.datacenter,
            nodes,
            memory,
            nomad=view,
            clock=time.time(),
            others=focus.others if focus else None,
            hosts=agent.stats.serf_lan.members,
            agent=agent.settings,
        )
        observation = await self._with_witnesses(agent, observation, mode, problems, progress)
        if not mode.standby and (focus is None or focus.registry):
            answers = isinstance(view.index, Found)
            registry = await self._registry.read(problems, progress) if answers else Registry(whole=False)
            observation = replace(observation, registry=registry)
        observation = replace(observation, pause=await read_pause(self._consul, problems))
        if tokens is None:
            return observation
        remembers = mode.remembers and isinstance(self._region, Found)
        tokens = await self._tokens.completed(tokens, self._document_key(agent), view, problems, remembers=remembers)
        return await with_hosts_of_tokens(self._consul, replace(observation, tokens=tokens), tokens)

    async def _with_witnesses(
        self, agent: ConsulAgent, observation: Observation, mode: Mode, problems: ReadProblems, progress: Progress
    ) -> Observation:
        observation, policy = await with_renamed_nodes(self._consul, observation), self._policy
        observation = await with_other_clusters(self._nomad, observation, problems)
        evidence = gather_evidence(observation, policy)
        observation = await with_departed_hosts(self._consul, observation, evidence, problems)
        observation = await with_members_for_pruning(self._consul, agent, observation, evidence, problems)
        progress.begin("Asking Nomad's clients")
        observation = await self._asker.with_answers(self._nomad, observation, evidence, may_wait=bool(mode.focus))
        observation = await with_checks_beside_marks(self._consul, observation, evidence)
        if observation.clients or any(node.dead_since is not None for node in observation.nodes):
            evidence = gather_evidence(observation, policy)
        progress.begin("Trying the hosts' ports")
        dialled = await with_udp(await dial(addresses_to_dial(evidence, mode)), may_serve_udp(evidence))
        return replace(observation, host=HostView(dialled=dialled))

    async def _nomad_view(
        self,
        nodes: tuple[ConsulNode, ...],
        memory: Memory,
        focus: Focus | None,
        problems: ReadProblems,
        progress: Progress,
        also: Set[str],
    ) -> NomadView:
        """`also` are allocations to ask about although they may have no entry."""
        index = self._region if isinstance(self._region, Unknown) else await self._nomad.allocations_index()
        if isinstance(index, Unknown):
            return NomadView(problems.note(index), index)
        progress.begin("Reading Nomad's nodes")
        clients = Found(focus.clients) if focus and focus.clients else problems.note(await self._clients.read())
        wanted = {key for node in nodes for key in node.allocations} | also
        if focus:
            allocations = focus.cached(wanted)
        else:
            progress.begin("Listing Nomad's allocations")
            listed = problems.note(await list_allocations(self._nomad, wanted))
            allocations = listed.value if isinstance(listed, Found) else {}
        rest = await progress.for_each("Looking up allocations", wanted - allocations.keys(), self._nomad.allocation)
        allocations |= {key: problems.note(read) for key, read in rest.items()}
        clients = problems.note(await with_nodes_of_ended(self._nomad, clients, allocations))
        if focus and isinstance(clients, Found):
            placed_on = {read.value.node_id for read in allocations.values() if isinstance(read, Found)}
            clients = Found(_concerning(nodes, memory, placed_on, clients.value))
        servers = problems.note(await self._nomad.servers()) if any(map(server_addresses, nodes)) else NOT_ASKED
        return NomadView(index, clients, allocations, servers)


def _concerning(
    nodes: tuple[ConsulNode, ...], memory: Memory, ids: Set[str], clients: Mapping[str, NomadNode]
) -> dict[str, NomadNode]:
    """Leaves out the clients that no verdict on these nodes can depend on, so that the planner need not walk them."""
    names = {node.name for node in nodes}
    addresses = {a for node in nodes for a in client_addresses(node) or memory.links.get(node.name) or ()}
    return {
        key: client
        for key, client in clients.items()
        if key in ids or client.http_addr in addresses or client.attributes.get("unique.consul.name") in names
    }
