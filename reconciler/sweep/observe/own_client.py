"""Finds the ready Nomad node of this host. The configured address proves nothing: it may be any agent's."""

import socket
import time
from collections.abc import Collection
from urllib.parse import urlsplit

from reconciler.clients.api import quoted
from reconciler.clients.consul import Consul
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.host.ports import own_addresses
from reconciler.host.sockets import listeners
from reconciler.model.address import parse_address
from reconciler.model.allocation import NomadNode
from reconciler.model.back_off import BackOff
from reconciler.model.entry import Entry, Layer
from reconciler.model.memory import Memory
from reconciler.model.observation import ConsulNode, NomadView, Observation
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.plan.links import client_addresses, find_links
from reconciler.sweep.observe.own_nodes import nodes_on
from reconciler.sweep.observe.own_region import pin_region
from reconciler.sweep.observe.shared_reads import NomadNodeReader
from reconciler.sweep.observe.this_host import nodes_of_this_machine
from reconciler.sweep.observe.witnesses import with_renamed_nodes

_NO_CLIENT = Unknown(
    Fault.LOCAL,
    "no ready Nomad client runs on this host",
    "run it on a Nomad client's host, in the host's network, with that host's Consul agent and this region's address",
)


def client_sockets(node: NomadNode) -> frozenset[str]:
    address = parse_address(node.http_addr)
    return listeners(address.port) if address else frozenset()


class OwnClient:
    """A search scans every node on Nomad's leader, so one that finds nothing is repeated ever less often."""

    def __init__(self, consul: Consul | None, nomad: Nomad) -> None:
        self._consul, self._nomad = consul, nomad
        self._failure, self._signs = _NO_CLIENT, frozenset[str]()
        self._search_at, self._retry = 0.0, BackOff(2.0, 60.0)

    async def running(self) -> FoundOrUnknown[NomadNode]:
        node = await self.ready()
        return _NO_CLIENT if isinstance(node, Found) and not client_sockets(node.value) else node

    async def ready(self) -> FoundOrUnknown[NomadNode]:
        """Its client may have just stopped."""
        agent = await self._agents_entries()
        signs = self._signs_of_a_client(agent[1] if agent else None)
        if signs != self._signs:
            self._signs, self._search_at = signs, 0.0
            self._retry.reset()
        if time.monotonic() < self._search_at:
            return self._failure
        nodes = await self._linked(*agent) if agent else await self._without_consul()
        found = nodes if isinstance(nodes, Unknown) else _only_one(nodes.value)
        if isinstance(found, Found):
            self._retry.reset()
        elif found.fault in {Fault.LOCAL, Fault.BAD_ANSWER}:
            self._failure, self._search_at = found, time.monotonic() + self._retry.next()
        return found

    async def _agents_entries(self) -> tuple[str, ConsulNode] | None:
        """The Consul agent's datacenter and entries, or None if it does not answer."""
        if self._consul is None or isinstance(agent := await self._consul.agent(), Unknown):
            return None
        if isinstance(held := await self._consul.agent_services(), Unknown):
            return None
        config, address = agent.value.config, agent.value.member.addr
        entries = (Entry.of(config.node_name, address, service, (Layer.AGENT,)) for service in held.value.values())
        return config.datacenter, ConsulNode(config.node_name, tuple(entries))

    def _signs_of_a_client(self, node: ConsulNode | None) -> frozenset[str]:
        """These change when a client starts here, and cost Nomad nothing."""
        advertised = client_addresses(node) if node else set()
        ports = self._configured_ports() | {a.port for a in map(parse_address, advertised) if a}
        return frozenset(advertised).union(*map(listeners, ports))

    def _configured_ports(self) -> set[int]:
        return {urlsplit(url).port or 0 for url in self._nomad.transport.urls if url.startswith("http")}

    async def _linked(self, datacenter: str, node: ConsulNode) -> FoundOrUnknown[list[NomadNode]]:
        """Of the clients that a pass would link to the Consul agent."""
        assert self._consul is not None
        region = await pin_region(self._nomad, node, datacenter)
        clients = region if isinstance(region, Unknown) else await NomadNodeReader(self._nomad).read(nodes_on(node))
        if isinstance(clients, Unknown):
            return clients
        observation = Observation(0, datacenter, (node,), Memory(), nomad=NomadView(nodes=clients))
        link = find_links(await with_renamed_nodes(self._consul, observation)).get(node.name)
        return _ready_here(link.clients if link else ())

    async def _without_consul(self) -> FoundOrUnknown[list[NomadNode]]:
        name = f'"unique.hostname" in Attributes and Attributes["unique.hostname"] == {quoted(socket.gethostname())}'
        named = await NomadNodeReader(self._nomad).read(f'Status == "ready" and {name}')
        nodes = named if isinstance(named, Unknown) else _ready_here(named.value.values())
        if nodes == Found([]):  # The host may have been renamed since its client started.
            nodes = await self._at_own_address()
        if isinstance(nodes, Unknown):
            return nodes
        # Several clients may share a host.
        ports = tuple(f":{port}" for port in self._configured_ports())
        return Found([node for node in nodes.value if node.http_addr.endswith(ports)] or nodes.value)

    async def _at_own_address(self) -> FoundOrUnknown[list[NomadNode]]:
        stubs = await self._nomad.nodes()
        if isinstance(stubs, Unknown):
            return stubs
        own = own_addresses(stub.address for stub in stubs.value)
        if isinstance(own, Unknown):
            return own
        reads = await for_each((stub.id for stub in stubs.value if stub.address in own.value), self._nomad.node)
        failure = next((read for read in reads.values() if isinstance(read, Unknown)), None)
        return failure or _ready_here([read.value for read in reads.values() if isinstance(read, Found)])


def _ready_here(nodes: Collection[NomadNode]) -> FoundOrUnknown[list[NomadNode]]:
    if isinstance(here := nodes_of_this_machine(nodes), Unknown):
        return here
    return Found([node for node in nodes if node.id in here.value and node.status == "ready"])


def _only_one(nodes: list[NomadNode]) -> FoundOrUnknown[NomadNode]:
    nodes = [node for node in nodes if client_sockets(node)] or nodes
    if len(nodes) > 1:
        cause = f"the Nomad nodes {' and '.join(sorted(node.id for node in nodes))} all claim this host"
        fix = "give each client a Consul agent of its own, or wait until the old node is down"
        return Unknown(Fault.LOCAL, cause, fix)
    return Found(nodes[0]) if nodes else _NO_CLIENT
