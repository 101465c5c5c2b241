"""Finds out who listens where this region's client was. Its successor has the same address, and the same entry."""

from dataclasses import replace

from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_client import ask_client, is_another_clusters
from reconciler.host.ports import dial
from reconciler.model.address import is_loopback, parse_address
from reconciler.model.allocation import AllocationState, NomadNode
from reconciler.model.observation import ConsulNode, Dial, Observation
from reconciler.model.read import Found
from reconciler.plan.links import find_links

_DIAL_TIMEOUT = 0.5  # Every pass over a dead host waits this long.


async def with_other_clusters(nomad: Nomad, observation: Observation) -> Observation:
    """Ends the link of each Consul node on which another cluster's client shows."""
    if not (former := _former_clients(nomad, observation)):
        return observation
    dialled = await dial({address for _, c in former if (address := parse_address(c.http_addr))}, _DIAL_TIMEOUT)
    accepting = {address for address, result in dialled.items() if result is Dial.ACCEPTED}
    answering = [(node, client) for node, client in former if parse_address(client.http_addr) in accepting]
    moved: set[str] = set()

    async def ask(number: int) -> None:  # Returns nothing, so that clients which hang do not end the round.
        node, client = answering[number]
        if await _has_moved(nomad, observation, node, client):
            moved.add(node.name)

    await for_each(range(len(answering)), ask)
    return replace(
        observation,
        answering=frozenset(node.name for node, _ in answering),
        other_clusters=frozenset(moved),
        memory=observation.memory.without_links(moved),
    )


def _former_clients(nomad: Nomad, observation: Observation) -> list[tuple[ConsulNode, NomadNode]]:
    """The clients behind each link that no ready client upholds. Of a purged one, only the address is left."""
    if not isinstance(observation.nomad.nodes, Found):
        return []
    links, known = find_links(observation), observation.nomad.known_nodes.values()
    by_address, ready = {c.http_addr: c for c in known}, {c.http_addr for c in known if c.status == "ready"}
    tls = nomad.transport.urls[0].startswith("https:")
    return [
        (node, by_address.get(text) or NomadNode(id="", name=node.name, http_addr=text, tls_enabled=tls))
        for node in observation.nodes
        if (link := links.get(node.name)) and not link.ready
        for text in sorted(link.addresses - ready)
        if (address := parse_address(text))
        # In cluster scope, where a node has an address, loopback would be the reconciler's own host.
        and (not node.address or is_loopback(node.address) or not is_loopback(address.host))
    ]


async def _has_moved(nomad: Nomad, observation: Observation, node: ConsulNode, client: NomadNode) -> bool:
    unknown = [key for key in sorted(node.allocations) if observation.nomad.state_of(key) is AllocationState.NOT_FOUND]
    if (node.allocations and not unknown) or not await is_another_clusters(nomad, client):
        return False
    if node.dead_since is None or not unknown:
        return True
    # A new host may have been given a dead one's address. Its client then has none of the dead one's allocations.
    return await ask_client(nomad, client, unknown, in_region=False) != Found(dict.fromkeys(unknown, Found(False)))
