"""Decides which agents are this host's. An answer over loopback shows nothing: the port may be forwarded."""

import math
import os
import socket
import time
from collections.abc import Collection

from yarl import URL

from reconciler.clients.consul import CatalogNode, Consul
from reconciler.clients.consul_self import ConsulAgent
from reconciler.config.settings import Endpoint
from reconciler.host.ports import on_own_bridges, own_addresses
from reconciler.host.sockets import open_ports, users_listening_at
from reconciler.model.address import WILDCARDS, Address, is_loopback, parse_address
from reconciler.model.allocation import NomadNode
from reconciler.model.observation import ThisHost
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

_QUERY_TIMEOUT = 3.2  # Serf's, for each digit of the number of members.
_IF_CLONED = "on a clone, stop Consul, delete node-id from its data folder and give it a node_name of its own"


class OwnAgent:
    """Decides `ThisHost.consul_node`, pass after pass."""

    def __init__(self, consul: Consul) -> None:
        self._consul = consul
        self._clash: Unknown | None = None
        self._clash_ends = math.inf

    def node(self, agent: ConsulAgent, listed: CatalogNode | None) -> FoundOrUnknown[str]:
        """`listed` is the catalog's node of that name, if it could be read."""
        here = agent_runs_here(self._consul, agent)
        clash = ThisHost(here).clash or _clash_in_catalog(agent, listed)
        if clash:
            self._clash, self._clash_ends = clash, math.inf
        elif self._clash:
            self._clash_ends = min(self._clash_ends, time.monotonic() + vote_time(agent))
            if time.monotonic() >= self._clash_ends:
                self._clash = None
        return self._clash or here


def vote_time(agent: ConsulAgent) -> float:
    """How long a clone can pass for the original: it takes over the catalog's node before gossip has voted it out."""
    return 1 + _QUERY_TIMEOUT * math.ceil(math.log10(max(agent.stats.serf_lan.members, 1) + 1))


def _clash_in_catalog(agent: ConsulAgent, listed: CatalogNode | None) -> Unknown | None:
    """The second agent of a name reads that name's entries as if they were its own."""
    config, address = agent.config, agent.member.addr
    if not (listed and listed.id and config.node_id) or (listed.id, listed.address) == (config.node_id, address):
        return None
    cause = (
        f"the Consul node name {config.node_name} belongs to another agent: the catalog has node ID {listed.id} "
        f"at {listed.address}, and this agent has node ID {config.node_id} at {address}"
    )
    if listed.id == config.node_id:
        return Unknown(Fault.CLASH, cause, f"{_IF_CLONED}; if this host's address has changed, wait", "consul")
    fix = "give this agent a node_name of its own, or force-leave the other if it is gone for good"
    return Unknown(Fault.CLASH, cause, fix, "consul")


def _left_gossip(agent: ConsulAgent) -> Unknown | None:
    """An agent that loses the vote on its name closes its gossip sockets, and goes on writing to the catalog."""
    member = agent.member
    # With no HTTP socket here either, it runs in a container.
    if all(map(_none_at, _http_addresses(agent))) or not _none_at(_gossip_address(agent)):
        return None
    if isinstance(ports := open_ports(), Unknown):
        return ports
    if member.port in ports.value:
        return None
    cause = (
        f"the Consul agent at {member.addr} has left gossip, as it does when an agent at another address has its "
        f"node name {agent.config.node_name} (a clone has the same node ID too)"
    )
    return Unknown(Fault.CLASH, cause, f"{_IF_CLONED}; if this host's address has changed, restart Consul", "consul")


def _none_at(address: Address) -> bool:
    return users_listening_at(address) == Found(frozenset())


def agent_runs_here(consul: Consul, agent: ConsulAgent) -> FoundOrUnknown[str]:
    """The agent's node name, if it has this host's address or its sockets are here."""
    endpoint, member, name = consul.transport.endpoints[0], agent.member, agent.config.node_name
    if isinstance(own := own_addresses([member.addr, _dialled(endpoint).host]), Unknown):
        return own
    if member.addr in own.value and not is_loopback(member.addr):
        return _left_gossip(agent) or Found(name)
    users = users_listening_at(_gossip_address(agent))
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
    if endpoint.socket:
        bound = (*agent.listeners.http, *agent.listeners.https)
        paths = (url.removeprefix("unix://") for url in bound if url.startswith("unix://"))
        return os.path.realpath(endpoint.socket) in map(os.path.realpath, paths)
    dialled = _dialled(endpoint)
    return any(
        users_listening_at(address) == Found(gossip_users)
        for address in _http_addresses(agent)
        if address.port == dialled.port and address.host in {dialled.host, *WILDCARDS}
    )


def _dialled(endpoint: Endpoint) -> Address:
    url = URL(endpoint.origin)
    return Address("127.0.0.1" if url.host == "localhost" else url.host or "", url.port or 0)


def _gossip_address(agent: ConsulAgent) -> Address:
    return _tcp(agent.listeners.gossip or "") or Address(agent.member.addr, agent.member.port)


def _http_addresses(agent: ConsulAgent) -> list[Address]:
    return [address for address in map(_tcp, (*agent.listeners.http, *agent.listeners.https)) if address]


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
