"""Finds out who listens where this region's client was. Its successor has the same address, and the same entry."""

from dataclasses import replace
from enum import Enum, auto

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_client import ask_client, for_each_client, is_another_clusters
from reconciler.host.ports import dial
from reconciler.model.address import Dial, is_loopback, parse_address
from reconciler.model.allocation import AllocationState, NomadNode
from reconciler.model.observation import ConsulNode, Observation
from reconciler.model.read import Found, Unknown
from reconciler.plan.links import find_links
from reconciler.sweep.observe.shared_reads import ReadProblems

_DIAL_TIMEOUT = 0.5  # Every pass over a dead host waits this long.


class _Listener(Enum):
    MAYBE_OURS = auto()
    MOVED = auto()  # Another cluster's client, on the same host.
    ANOTHER_HOST = auto()  # Another cluster's client, on a host that was given a dead one's address.


async def with_other_clusters(nomad: Nomad, observation: Observation, problems: ReadProblems) -> Observation:
    """Ends the link of each Consul node on which another cluster's client shows."""
    if not (former := _former_clients(nomad, observation)):
        return observation
    dialled = await dial({address for _, c in former if (address := parse_address(c.http_addr))}, _DIAL_TIMEOUT)
    accepting = {address for address, result in dialled.items() if result is Dial.ACCEPTED}
    answering = [(node, client) for node, client in former if parse_address(client.http_addr) in accepting]
    answers = await for_each_client(range(len(answering)), lambda at: _who_listens(nomad, observation, *answering[at]))
    listeners = [(answering[at][0].name, who) for at, who in answers.items()]
    names = frozenset(node.name for node, _ in answering)
    if failure := next((who for _, who in listeners if isinstance(who, Unknown)), None):
        # Which nodes are this region's is then not known. That holds their entries, and keeps the links.
        return replace(observation, answering=names, nomad=replace(observation.nomad, nodes=problems.note(failure)))
    moved = {name for name, who in listeners if who is _Listener.MOVED}
    return replace(
        observation,
        answering=names,
        readdressed=names - {name for name, who in listeners if who is not _Listener.ANOTHER_HOST},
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


async def _who_listens(
    nomad: Nomad, observation: Observation, node: ConsulNode, client: NomadNode
) -> _Listener | Unknown:
    unknown = [key for key in sorted(node.allocations) if observation.nomad.state_of(key) is AllocationState.NOT_FOUND]
    all_ours, dead = bool(node.allocations) and not unknown, node.dead_since is not None
    if all_ours and not dead:
        return _Listener.MAYBE_OURS
    if isinstance(foreign := await is_another_clusters(nomad, client), Unknown):
        return foreign
    if not foreign:
        return _Listener.MAYBE_OURS
    # A new host may have been given a dead one's address. Its client then has none of the dead one's allocations.
    if dead and (asked := unknown or sorted(node.allocations)):
        answers = await ask_client(nomad, client, asked, in_region=False)
        if answers == Found(dict.fromkeys(asked, Found(False))):
            return _Listener.ANOTHER_HOST
    return _Listener.MAYBE_OURS if all_ours else _Listener.MOVED
