"""The entries that Nomad's agents register for themselves, and remove only on a clean exit."""

from reconciler.core.entry import CLIENT_PREFIX, SERVER_PREFIX, Entry
from reconciler.core.finding import Finding, Reason, Verdict
from reconciler.core.read import Found
from reconciler.core.verdicts.evidence import Evidence


def judge(entry: Entry, evidence: Evidence) -> Finding:
    nomad = evidence.observation.nomad
    if evidence.node.whole and isinstance(nomad.index, Found) and isinstance(nomad.nodes, Found):
        if newer := _successor(entry, evidence):
            detail = f"the Nomad agent has moved from {entry.address} to {newer.address}"
            return Finding.on(entry, Verdict.REMOVE, Reason.AGENT_SUPERSEDED, detail)
        if _down_with_its_host(entry, evidence):
            detail = "its Nomad node is down, and serfHealth was critical for the grace period"
            return Finding.on(entry, Verdict.REMOVE, Reason.HOST_DEAD, detail)
    return Finding.on(entry, Verdict.KEEP, Reason.NOMAD_AGENT, "a Nomad agent's own entry")


def _successor(entry: Entry, evidence: Evidence) -> Entry | None:
    prefix = CLIENT_PREFIX if entry.id.startswith(CLIENT_PREFIX) else SERVER_PREFIX
    others = [
        other
        for other in evidence.node.entries
        if other.id.startswith(prefix) and other.service == entry.service and other.address != entry.address
    ]
    if not evidence.local:
        # A client that has just moved fails its first check, and its servers may still have the old address.
        others = [other for other in others if other.create_index >= entry.create_index]
    if not others or not _silent(entry, evidence):
        return None
    nomad = evidence.observation.nomad
    if prefix == CLIENT_PREFIX:
        if any(node.http_addr == str(entry.address) for node in nomad.known_nodes.values()):
            return None
        current = {client.http_addr for client in evidence.link.ready} if evidence.link else set()
        return next((other for other in others if str(other.address) in current), None)
    # The member list has no HTTP ports, so servers are told apart by host.
    if not isinstance(nomad.server_hosts, Found) or entry.address.host in nomad.server_hosts.value:
        return None
    return next((other for other in others if other.address.host in nomad.server_hosts.value), None)


def _silent(entry: Entry, evidence: Evidence) -> bool:
    """An address that this region does not know may be that of another cluster's agent on the same host."""
    if evidence.local and entry.address.host in evidence.observation.host.addresses:
        return evidence.serving.at([entry.address]) == Found(False)
    was_ours = str(entry.address) in evidence.observation.memory.links.get(entry.node, ())
    return was_ours or entry.id in evidence.node.failing


def _down_with_its_host(entry: Entry, evidence: Evidence) -> bool:
    link = evidence.link
    if evidence.dead_in != 0 or (link and any(client.status != "down" for client in link.clients)):
        return False
    if entry.id.startswith(CLIENT_PREFIX):
        return link is None or str(entry.address) in link.addresses or entry.id in evidence.node.failing
    # A server whose Consul agent alone has died is still a member.
    servers = evidence.observation.nomad.server_hosts
    return link is not None and isinstance(servers, Found) and entry.address.host not in servers.value
