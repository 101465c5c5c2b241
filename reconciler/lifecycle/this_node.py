"""Finds this host's Nomad node. The configured address proves nothing: it may be a server's or another client's."""

from urllib.parse import urlsplit

from reconciler.clients.consul import Consul
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import NODE_READ, Nomad
from reconciler.host.ports import own_addresses
from reconciler.host.sockets import listeners
from reconciler.model.address import parse_address
from reconciler.model.allocation import NomadNode
from reconciler.model.entry import Entry, Layer
from reconciler.model.memory import Memory
from reconciler.model.observation import ConsulNode, NomadView, Observation
from reconciler.model.payload import Payload
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.plan.links import find_links
from reconciler.sweep.observe.own_nodes import nodes_on
from reconciler.sweep.observe.own_region import pin_region
from reconciler.sweep.observe.shared_reads import NomadNodeReader
from reconciler.sweep.observe.witnesses import with_renamed_nodes


class _NodeAddress(Payload):
    id: str
    address: str


def client_sockets(node: NomadNode) -> frozenset[str]:
    address = parse_address(node.http_addr)
    return listeners(address.port) if address else frozenset()


async def this_node(consul: Consul | None, nomad: Nomad) -> FoundOrUnknown[str]:
    """The ID of the one ready node whose client listens on this host."""
    read = (await _linked(consul, nomad) if consul else None) or await _at_own_address(nomad)
    if isinstance(read, Unknown):
        return read
    here = sorted(node.id for node in read.value if node.status == "ready" and client_sockets(node))
    if len(here) > 1:
        fix = "give each client a Consul agent of its own, or wait until the old node is down"
        return Unknown(Fault.LOCAL, f"the Nomad nodes {' and '.join(here)} all claim this host", fix)
    fix = "run it on a Nomad client's host, in the host's network, with this region's address"
    return Found(here[0]) if here else Unknown(Fault.LOCAL, "no ready Nomad client runs on this host", fix)


async def _linked(consul: Consul, nomad: Nomad) -> FoundOrUnknown[list[NomadNode]] | None:
    """Returns the clients that a pass would link to the local Consul agent, or None if Consul does not answer."""
    agent = await consul.agent()
    if isinstance(agent, Unknown) or isinstance(held := await consul.agent_services(), Unknown):
        return None
    config, address = agent.value.config, agent.value.member.addr
    entries = (Entry.of(config.node_name, address, service, (Layer.AGENT,)) for service in held.value.values())
    node = ConsulNode(config.node_name, tuple(entries))
    region = await pin_region(nomad, node, config.datacenter)
    clients = region if isinstance(region, Unknown) else await NomadNodeReader(nomad).read(nodes_on(node))
    if isinstance(clients, Unknown):
        return clients
    observation = Observation(0, config.datacenter, (node,), Memory(), nomad=NomadView(nodes=clients))
    link = find_links(await with_renamed_nodes(consul, observation))
    return Found(list(link[node.name].clients) if link else [])


async def _at_own_address(nomad: Nomad) -> FoundOrUnknown[list[NomadNode]]:
    stubs = await nomad.pages("/v1/nodes", list[_NodeAddress], needs=NODE_READ, query={})
    if isinstance(stubs, Unknown):
        return stubs
    own = own_addresses(stub.address for stub in stubs.value)
    if isinstance(own, Unknown):
        return own
    reads = await for_each((stub.id for stub in stubs.value if stub.address in own.value), nomad.node)
    if failure := next((read for read in reads.values() if isinstance(read, Unknown)), None):
        return failure
    # Several clients may share a host.
    ports = tuple(f":{urlsplit(url).port}" for url in nomad.transport.urls if url.startswith("http"))
    return Found([r.value for r in reads.values() if isinstance(r, Found) and r.value.http_addr.endswith(ports)])
