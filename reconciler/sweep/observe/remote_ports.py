"""Which ports cluster scope tries: only a host's own addresses. A container's would reach one on this host."""

from collections.abc import Iterable, Sequence

from reconciler.host.ports import DIALS_AT_ONCE
from reconciler.model.address import Address, is_loopback, parse_address
from reconciler.model.mode import Mode
from reconciler.model.read import Found
from reconciler.plan.brakes import breaker_cause, count_fleet
from reconciler.plan.evidence import Evidence
from reconciler.plan.kinds import agent_entries


def addresses_to_dial(nodes: Sequence[Evidence], mode: Mode) -> set[Address]:
    """A dead host's ports take a whole timeout. So all are tried before a removal, and else only one round of them."""
    needed = {address for evidence in nodes for address in _of_living_host(evidence)}
    if not (dead := _dead(nodes)):
        return needed
    observation, policy = dead[0].observation, dead[0].policy
    braked = not mode.force and breaker_cause(observation, policy, count_fleet(observation, nodes))
    ready = {client.http_addr for client in observation.nomad.known_nodes.values() if client.status == "ready"}
    optional: list[Address] = []
    for evidence in dead:
        addresses = _of_dead_host(evidence, ready)
        if braked or evidence.dead_in:
            optional += addresses
        else:
            needed |= addresses
    return needed.union(optional[:DIALS_AT_ONCE])


def may_serve_udp(nodes: Sequence[Evidence]) -> list[Address]:
    """The tasks' ports on hosts whose agents cannot be asked. One allocation's are together, so that it can go."""
    doubted = ((evidence, allocation) for evidence in _dead(nodes) for allocation in sorted(evidence.in_doubt))
    return list(dict.fromkeys(a for evidence, key in doubted for a in sorted(evidence.host.addresses(key))))


def _dead(nodes: Sequence[Evidence]) -> list[Evidence]:
    return [evidence for evidence in nodes if evidence.dead_in is not None and not evidence.ready_clients]


def _of_living_host(evidence: Evidence) -> set[Address]:
    node, link = evidence.node, evidence.link
    addresses = {entry.address for entry in node.agent_entries if agent_entries.successor(entry, evidence)}
    not_on_client = (allocation for allocation in evidence.in_doubt if evidence.client_has(allocation) == Found(False))
    addresses.update(address for allocation in not_on_client for address in evidence.host.addresses(allocation))
    if not addresses:
        return addresses
    clients = (client.http_addr for client in (link.ready if link else ()) if evidence.host.runs(client))
    hosts = {node.address, *_hosts(clients)}
    return {address for address in addresses if address.host in hosts}


def _of_dead_host(evidence: Evidence, ready: set[str]) -> set[Address]:
    """An address at which another client is now ready has passed to another host."""
    node, clients = evidence.node, evidence.link.addresses if evidence.link else frozenset()
    hosts = {host for host in _hosts(clients) if is_loopback(node.address) or not is_loopback(host)}
    hosts = (hosts | {node.address}) - _hosts(clients & ready)
    entries = (e for e in node.entries if e.allocation in evidence.in_doubt or e in node.agent_entries)
    return {entry.address for entry in entries if entry.address.port and entry.address.host in hosts}


def _hosts(addresses: Iterable[str]) -> set[str]:
    return {address.host for address in map(parse_address, addresses) if address}
