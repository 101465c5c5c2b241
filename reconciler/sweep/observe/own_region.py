"""Finds the region of this host's Nomad client, and the servers to ask while that client is down."""

import math
import random
import time

from yarl import URL

from reconciler.clients.consul import Consul, ServiceInstance
from reconciler.clients.nomad import Nomad
from reconciler.config.settings import Endpoint
from reconciler.model.address import Address, is_loopback, parse_address
from reconciler.model.allocation import NomadNode
from reconciler.model.entry import SERVER_PREFIX
from reconciler.model.memory import Memory
from reconciler.model.observation import ConsulNode, NomadView, Observation
from reconciler.model.read import Found, FoundOrUnknown, Unknown
from reconciler.plan.links import Link, find_links
from reconciler.sweep.observe.own_nodes import nodes_on
from reconciler.sweep.observe.shared_reads import NomadNodeReader

_REFRESH_INTERVAL = 600.0


async def pin_region(nomad: Nomad, node: ConsulNode, datacenter: str, remembered: str = "") -> FoundOrUnknown[str]:
    """Pins requests to this host's region. Federated regions share `nomad` in Consul, so any of them may answer."""
    if nomad.pinned and not nomad.pin_is_tentative:
        return Found(nomad.pinned)
    regions = await nomad.regions()
    if isinstance(regions, Unknown):
        return regions
    ranks = {}
    for region in regions.value:
        link = await _link_in(region, nomad, node, datacenter) if len(regions.value) > 1 else None
        ranks[region] = (len(regions.value) == 1 or bool(link and link.ready), region == remembered, link is not None)
    best = max(ranks, key=ranks.__getitem__, default="")
    if best and any(ranks[best]):
        nomad.always["region"] = best
    elif isinstance(answering := await nomad.region(), Unknown):
        return answering
    nomad.pin_is_tentative = not (best and ranks[best][0])
    return Found(nomad.pinned)


async def _link_in(region: str, nomad: Nomad, node: ConsulNode, datacenter: str) -> Link | None:
    there = Nomad(nomad.transport)
    there.always["region"] = region
    view = NomadView(nodes=await NomadNodeReader(there).read(nodes_on(node)))
    return find_links(Observation(0, datacenter, (node,), Memory(), nomad=view)).get(node.name)


def reached_only_through(nomad: Nomad, client: NomadNode) -> bool:
    """Whether every configured address is this client's, so that Nomad is out of reach when it crashes."""
    own = parse_address(client.http_addr)
    return all(
        endpoint.socket or (own and url.port == own.port and (url.host == own.host or is_loopback(url.host or "")))
        for endpoint in nomad.transport.endpoints
        for url in [URL(endpoint.origin)]
    )


class ServerAddresses:
    def __init__(self, consul: Consul, nomad: Nomad) -> None:
        self._consul, self._nomad, self._learnt_at = consul, nomad, -math.inf

    async def use(self, memory: Memory) -> None:
        own = NomadNode(id="", http_addr=memory.client_address)
        urls = memory.server_urls if reached_only_through(self._nomad, own) else ()
        name = f"server.{self._nomad.pinned or memory.region}.nomad"
        await self._nomad.transport.fall_back_on([Endpoint(url=url, tls_server_name=name) for url in urls])

    async def learn(self, client: NomadNode, known: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the servers' URLs. The token goes only to hosts that Nomad names; Consul gives just the ports."""
        own = parse_address(client.http_addr)
        if not (own and reached_only_through(self._nomad, client)):
            return ()
        if time.monotonic() - self._learnt_at < _REFRESH_INTERVAL and known:
            return known
        servers = await self._nomad.servers()
        listed = await self._consul.instances("nomad", tag="http")
        if isinstance(servers, Unknown) or isinstance(listed, Unknown):
            return known
        self._learnt_at = time.monotonic()
        entries = [Address(i.service_address or i.address, i.service_port) for i in listed.value if _is_server(i)]
        addresses = set()
        for server in (server for server in servers.value if server.alive and server.in_region):
            addresses |= {a for a in entries if a.host in server.hosts} or {Address(server.rpc.host, own.port)}
        urls = [f"{'https' if client.tls_enabled else 'http'}://{address}" for address in addresses]
        # Shuffled, so that a fleet's daemons do not all ask one server.
        return known if set(urls) == set(known) else tuple(random.sample(urls, len(urls)))


def _is_server(instance: ServiceInstance) -> bool:
    return instance.service_id.startswith(SERVER_PREFIX) and 0 < instance.service_port < 65536
