"""The entries that Nomad's agents register for themselves, and remove only on a clean exit."""

from collections.abc import Iterator
from enum import Enum, auto

from reconciler.model.address import Address, Dial
from reconciler.model.entry import CLIENT_PREFIX, SERVER_PREFIX, Entry
from reconciler.model.finding import Reason, Verdict
from reconciler.model.read import Found
from reconciler.plan.evidence import Evidence, Pass
from reconciler.plan.judge import AT_ONCE, EntrySubject, Facts, Observed, Proof, Stay, Subject, Wait
from reconciler.plan.links import own_servers, server_addresses


class F(Enum):
    MOVED = auto()  # Nomad has the agent at the address of another entry.
    OLD_ADDRESS_UNUSED = auto()
    DOWN_IN_NOMAD = auto()
    NO_ANSWER = auto()
    HOST_GONE = auto()


class AgentEntry(EntrySubject):
    proofs = (
        Proof(Reason.AGENT_SUPERSEDED, {F.MOVED, F.OLD_ADDRESS_UNUSED}, AT_ONCE),
        Proof(
            Reason.HOST_DEAD,
            {F.DOWN_IN_NOMAD, F.NO_ANSWER},
            {F.HOST_GONE},
            "its Nomad agent is down, and its host is not alive in Consul",
        ),
    )

    @classmethod
    def subjects(cls, this: Pass) -> Iterator[Subject]:
        return (cls(this, evidence, entry) for evidence in this.nodes for entry in evidence.node.agent_entries)

    def said(self) -> str:
        newer = successor(self.entry, self.evidence)
        return f"the Nomad agent has moved from {self.entry.address} to {newer.address}" if newer else ""

    def grace_left(self, proof: Proof, period: float | None = None) -> float:
        return self.evidence.dead_in or 0.0

    def observed(self) -> Observed:
        entry, evidence = self.entry, self.evidence
        if not evidence.all_read:
            return {}
        newer = successor(entry, evidence)
        return {
            F.MOVED: newer,
            F.OLD_ADDRESS_UNUSED: newer and _old_address_is_unused(entry.address, newer.address, evidence),
            F.DOWN_IN_NOMAD: given_up(entry, evidence),
            F.NO_ANSWER: evidence.observation.host.dialled.get(entry.address) is not Dial.ACCEPTED,
            F.HOST_GONE: evidence.host_gone,
        }

    def why_it_stays(self, facts: Facts, wait: Wait | None) -> Stay:
        return Stay(Verdict.KEEP, Reason.NOMAD_AGENT, "a Nomad agent's own entry")


def successor(entry: Entry, evidence: Evidence) -> Entry | None:
    """The entry with the address that Nomad now has for the agent, if that is another one."""
    prefix = CLIENT_PREFIX if entry.id.startswith(CLIENT_PREFIX) else SERVER_PREFIX
    others = [
        other
        for other in evidence.node.entries
        if other.id.startswith(prefix) and other.service == entry.service and other.address != entry.address
    ]
    if not evidence.local:
        # The servers may still have the old address of a client that has just moved.
        others = [other for other in others if other.create_index >= entry.create_index]
    if not others:
        return None
    nomad = evidence.observation.nomad
    if prefix == CLIENT_PREFIX:
        if any(node.http_addr == str(entry.address) for node in nomad.known_nodes.values()):
            return None
        current = {client.http_addr for client in evidence.ready_clients.values()}
        return next((other for other in others if str(other.address) in current), None)
    # The member list has no HTTP ports, so servers are told apart by host.
    hosts = _hosts_of_living_servers(evidence)
    if hosts is None or entry.address.host in hosts:
        return None
    return next((other for other in others if other.address.host in hosts), None)


def _old_address_is_unused(old: Address, new: Address, evidence: Evidence) -> bool:
    """An address that this region does not know needs checking: another cluster's agent may be using it."""
    view, memory, name = evidence.observation.host, evidence.observation.memory, evidence.node.name
    if evidence.local and isinstance(view.ports, Found):
        # Where the host has lost the old address, a socket on the same port is the successor's.
        successor_has_port = old.host not in view.addresses and old.port == new.port
        return evidence.host.serves_at([old]) == Found(False) or successor_has_port
    servers = {address.rpartition(":")[0].strip("[]") for address in memory.servers.get(name, ())}
    was_ours = str(old) in memory.links.get(name, ()) or (old.host != new.host and old.host in servers)
    return was_ours or view.dialled.get(old) is Dial.REFUSED


def given_up(entry: Entry, evidence: Evidence) -> bool:
    """Whether Nomad reports all of its agents on that host as down, and this entry belongs to one of them."""
    link, servers = evidence.link, evidence.observation.nomad.servers
    if link and any(client.status != "down" for client in link.clients):
        return False
    if entry.id.startswith(CLIENT_PREFIX):
        return str(entry.address) in link.addresses if link else evidence.linked
    # A server whose Consul agent alone has died is still a member.
    if isinstance(servers, Found) and own_servers(evidence.observation, evidence.node):
        here = server_addresses(evidence.node)
        return not any(server.alive and server.addresses & here for server in servers.value)
    hosts = _hosts_of_living_servers(evidence)
    return evidence.linked and hosts is not None and entry.address.host not in hosts


def _hosts_of_living_servers(evidence: Evidence) -> set[str] | None:
    servers = evidence.observation.nomad.servers
    return {host for s in servers.value if s.alive for host in s.hosts} if isinstance(servers, Found) else None
