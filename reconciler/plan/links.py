"""Which Consul nodes belong to this Nomad region: another cluster's live allocation gives a 404 too."""

from collections import defaultdict
from dataclasses import dataclass

from reconciler.model.allocation import NomadNode
from reconciler.model.entry import CLIENT_PREFIX, SERVER_PREFIX
from reconciler.model.observation import ConsulNode, Observation
from reconciler.model.read import Found


@dataclass(frozen=True, slots=True)
class Link:
    addresses: frozenset[str]  # HTTP addresses of this region's clients there, now or as remembered.
    clients: tuple[NomadNode, ...]  # The Nomad nodes that are, or were, on that Consul node.

    @property
    def ready(self) -> tuple[NomadNode, ...]:
        return tuple(node for node in self.clients if node.status == "ready")


def client_addresses(node: ConsulNode) -> set[str]:
    return {str(entry.address) for entry in node.agent_entries if entry.id.startswith(CLIENT_PREFIX)}


def server_addresses(node: ConsulNode) -> set[str]:
    return {str(entry.address) for entry in node.agent_entries if entry.id.startswith(SERVER_PREFIX)}


def agent_may_have_moved(node: ConsulNode) -> bool:
    """A server has several ports, so it is told from its successor by host."""
    return len(client_addresses(node)) > 1 or len({entry.address.host for entry in node.agent_entries}) > 1


def own_servers(observation: Observation, node: ConsulNode) -> frozenset[str]:
    """The addresses of this region's servers that have entries there, now or as remembered."""
    if not (here := server_addresses(node)):
        return frozenset()
    read = observation.nomad.servers
    servers = read.value if isinstance(read, Found) else ()
    known = {address for server in servers if server.in_region for address in server.addresses}
    return observation.memory.servers.get(node.name, frozenset()).union(known).intersection(here)


def find_links(observation: Observation) -> dict[str, Link]:
    """Returns the link of each Consul node that belongs to this region, by node name."""
    by_name: defaultdict[tuple[str, str], list[NomadNode]] = defaultdict(list)
    by_address: defaultdict[str, list[NomadNode]] = defaultdict(list)
    for client in observation.nomad.known_nodes.values():
        if client.consul_node:
            by_name[client.consul_node].append(client)
        # A client that names a Consul node which is alive has only inherited another node's address.
        if not client.consul_node or _names_a_former_node(client, observation):
            by_address[client.http_addr].append(client)

    links = {}
    for node in observation.nodes:
        if not node.whole:
            continue  # The entry that shows a coincidence may be among those unread.
        if node.name in observation.other_clusters:
            continue
        advertised = client_addresses(node)
        clients = by_name[observation.datacenter, node.name] + [c for a in sorted(advertised) for c in by_address[a]]
        addresses = {client.http_addr for client in clients} | observation.memory.links.get(node.name, frozenset())
        if advertised:
            # Where clients advertise themselves, a name alone is a coincidence.
            addresses &= advertised
        if addresses:
            links[node.name] = Link(frozenset(addresses), tuple({client.id: client for client in clients}.values()))
    return links


def may_be_renamed(observation: Observation) -> bool:
    """Whether a Consul node has a ready client's address, though no client names it. The member list tells why."""
    ready = [client for client in observation.nomad.known_nodes.values() if client.status == "ready"]
    named, addresses = {c.consul_node for c in ready}, {c.http_addr for c in ready if c.consul_node}
    unnamed = (node for node in observation.nodes if (observation.datacenter, node.name) not in named)
    return any(node.dead_since is None and client_addresses(node) & addresses for node in unnamed)


def _names_a_former_node(client: NomadNode, observation: Observation) -> bool:
    """A client keeps its Consul agent's old name until it is reloaded."""
    members, (datacenter, name) = observation.members, client.consul_node or ("", "")
    current = client.status == "ready" and datacenter == observation.datacenter
    return current and isinstance(members, Found) and name not in members.value
