"""Decides which agents are this host's. An answer over loopback shows nothing: the port may be forwarded."""

import os
import socket
from collections.abc import Collection

from yarl import URL

from reconciler.clients.consul import Consul, ConsulAgent
from reconciler.config.settings import Endpoint
from reconciler.host.ports import on_own_bridges, own_addresses
from reconciler.host.sockets import users_listening_at
from reconciler.model.address import WILDCARDS, Address, is_loopback, parse_address
from reconciler.model.allocation import NomadNode
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown


def agent_runs_here(consul: Consul, agent: ConsulAgent) -> FoundOrUnknown[str]:
    """The agent's node name, if it has this host's address or its sockets are here."""
    endpoint, member, name = consul.transport.endpoints[0], agent.member, agent.config.node_name
    if isinstance(own := own_addresses([member.addr, _dialled(endpoint).host]), Unknown):
        return own
    if member.addr in own.value and not is_loopback(member.addr):
        return Found(name)
    users = users_listening_at(_tcp(agent.listeners.gossip or "") or Address(member.addr, member.port))
    if isinstance(users, Unknown):
        return users
    gossips_here = users.value and (endpoint.socket or _dialled(endpoint).host in own.value)
    # Behind NAT, the gossip socket here may be another agent's: every host's has the same port.
    if gossips_here and (is_loopback(member.addr) or _is_agents_own_socket(endpoint, agent, users.value)):
        return Found(name)
    cause = f"the Consul agent at {endpoint.url} (node {name} at {member.addr}) is not on this host"
    return Unknown(Fault.DENIED, cause, "run in that host's network, or set CONSUL_HTTP_ADDR to this host's agent")


def _is_agents_own_socket(endpoint: Endpoint, agent: ConsulAgent, gossip_users: frozenset[str]) -> bool:
    """Whether the endpoint is where the agent says that it listens, and belongs to the user of the gossip socket."""
    bound = (*agent.listeners.http, *agent.listeners.https)
    if endpoint.socket:
        paths = (url.removeprefix("unix://") for url in bound if url.startswith("unix://"))
        return os.path.realpath(endpoint.socket) in map(os.path.realpath, paths)
    dialled = _dialled(endpoint)
    return any(
        users_listening_at(address) == Found(gossip_users)
        for address in map(_tcp, bound)
        if address and address.port == dialled.port and address.host in {dialled.host, *WILDCARDS}
    )


def _dialled(endpoint: Endpoint) -> Address:
    url = URL(endpoint.origin)
    return Address("127.0.0.1" if url.host == "localhost" else url.host or "", url.port or 0)


def _tcp(url: str) -> Address | None:
    return parse_address(url.removeprefix("tcp://"))


def nodes_of_this_machine(nodes: Collection[NomadNode], seen_at: str = "") -> FoundOrUnknown[frozenset[str]]:
    """The IDs of those whose clients run, or ran, here. `seen_at` is where this host's client last listened."""
    hosts = {host for node in nodes for host in _hosts(node)}
    own, bridged = own_addresses(hosts), on_own_bridges(hosts)
    if isinstance(own, Unknown):
        return own
    if isinstance(bridged, Unknown):
        return bridged
    # Every host has loopback, and most have Docker's bridge at the same address.
    unique = {host for host in own.value - bridged.value - WILDCARDS if not is_loopback(host)}

    def is_here(node: NomadNode) -> bool:
        advertised, fingerprinted = _hosts(node)
        if advertised in unique:
            return True
        # NAT, a DNS name, loopback, or an address that the host has lost. Neither a name nor these prove it alone.
        likely = fingerprinted in unique or {advertised, fingerprinted} <= own.value or node.http_addr == seen_at
        return likely and node.attributes.get("unique.hostname") == socket.gethostname()

    return Found(frozenset(node.id for node in nodes if is_here(node)))


def _hosts(node: NomadNode) -> tuple[str, str]:
    """The host that the client advertises, and the address that it found on its interface."""
    address = parse_address(node.http_addr)
    advertised = address.host if address else ""
    return advertised, node.attributes.get("unique.network.ip-address", advertised)
