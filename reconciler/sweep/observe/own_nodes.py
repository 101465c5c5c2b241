"""Finds the Nomad nodes of this host. A search scans every node on Nomad's leader, so known IDs are tried first."""

from collections.abc import Collection, Mapping

from reconciler.clients.api import quoted
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.host.sockets import listeners
from reconciler.model.address import parse_address
from reconciler.model.allocation import NomadNode
from reconciler.model.observation import ConsulNode
from reconciler.model.read import Found, FoundOrUnknown, Unknown
from reconciler.plan.links import client_addresses
from reconciler.sweep.observe.shared_reads import NomadNodeReader


def nodes_on(node: ConsulNode) -> str:
    """Nomad's filter for the nodes that may run on this Consul node."""
    name = f'("unique.consul.name" in Attributes and Attributes["unique.consul.name"] == {quoted(node.name)})'
    return " or ".join([name, *(f"HTTPAddr == {quoted(address)}" for address in sorted(client_addresses(node)))])


class OwnNodes:
    def __init__(self, nomad: Nomad) -> None:
        self._nomad = nomad
        self._searched: tuple[int, str, frozenset[str]] | None = None  # The index, the filter and what it found.

    async def read(self, node: ConsulNode, ids: Collection[str]) -> FoundOrUnknown[Mapping[str, NomadNode]]:
        reads = (await for_each(ids, self._nomad.node)).values()
        if failure := next((read for read in reads if isinstance(read, Unknown)), None):
            return failure
        known = {read.value.id: read.value for read in reads if isinstance(read, Found) and _is_on(read.value, node)}
        if known and not _unknown_client_listens(known.values(), node):
            return Found(known)
        if isinstance(index := await self._nomad.nodes_index(), Unknown):
            return index
        if self._searched == (index.value, nodes_on(node), frozenset(known)):
            return Found(known)
        found = await NomadNodeReader(self._nomad, known).read(nodes_on(node))
        if isinstance(found, Found):
            self._searched = (index.value, nodes_on(node), frozenset(found.value))
        return found


def _is_on(client: NomadNode, node: ConsulNode) -> bool:
    """The same test as `nodes_on`."""
    return client.attributes.get("unique.consul.name") == node.name or client.http_addr in client_addresses(node)


def _unknown_client_listens(known: Collection[NomadNode], node: ConsulNode) -> bool:
    """While no client listens, as after a boot, there is no new node to find."""
    up = {client.http_addr for client in known if client.status not in {"down", "disconnected"}}
    others = map(parse_address, client_addresses(node).union(client.http_addr for client in known) - up)
    return any(address and listeners(address.port) for address in others)
