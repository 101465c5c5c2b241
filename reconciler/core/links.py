"""Which Consul nodes belong to this Nomad region: another cluster's live allocation gives a 404 too."""

from collections import defaultdict
from dataclasses import dataclass

from reconciler.core.allocation import Node
from reconciler.core.entry import CLIENT_PREFIX
from reconciler.core.observation import ConsulNode, Observation


@dataclass(frozen=True, slots=True)
class Link:
    addresses: frozenset[str]  # HTTP addresses of this region's clients there, now or as remembered.
    clients: tuple[Node, ...]  # The Nomad nodes that are, or were, on that Consul node.

    @property
    def ready(self) -> tuple[Node, ...]:
        return tuple(node for node in self.clients if node.status == "ready")


def client_addresses(node: ConsulNode) -> set[str]:
    return {str(entry.address) for entry in node.entries if entry.id.startswith(CLIENT_PREFIX)}


def find_links(observation: Observation) -> dict[str, Link]:
    """By name, the Consul nodes that are linked."""
    by_name: defaultdict[tuple[str, str], list[Node]] = defaultdict(list)
    # A client that names another Consul node has only inherited the address.
    by_address: defaultdict[str, list[Node]] = defaultdict(list)
    for client in observation.nomad.known_nodes.values():
        (by_name[client.consul_node] if client.consul_node else by_address[client.http_addr]).append(client)

    links = {}
    for node in observation.nodes:
        if not node.whole:
            continue  # The entry that shows a coincidence may be among those unread.
        advertised = client_addresses(node)
        clients = by_name[observation.datacenter, node.name] + [c for a in sorted(advertised) for c in by_address[a]]
        addresses = {client.http_addr for client in clients} | observation.memory.links.get(node.name, frozenset())
        if advertised:
            # Where clients advertise themselves, a name alone is a coincidence.
            addresses &= advertised
        if addresses:
            links[node.name] = Link(frozenset(addresses), tuple(clients))
    return links
