"""Reads this host's sockets in every pass. Scans its processes and dials its ports only when needed."""

import asyncio
from dataclasses import replace

from reconciler.clients.consul import ConsulAgent
from reconciler.host.ports import dial, on_own_bridges, own_addresses
from reconciler.host.process_table import read_process_table
from reconciler.host.sockets import open_ports
from reconciler.model.address import Address, parse_address
from reconciler.model.allocation import AllocationState
from reconciler.model.entry import Owner
from reconciler.model.observation import HostView, Observation
from reconciler.model.policy import Policy
from reconciler.model.read import Fault, Found, Unknown
from reconciler.plan.evidence import Evidence
from reconciler.plan.planner import gather_evidence

_MOST_WAITS = 3  # Passes. In a dry run, entries stay.
_DIAL_TIMEOUT = 0.25  # This host's kernel answers at once, and a dead container's address never does.
_PORTS_NOT_VISIBLE = Unknown(Fault.LOCAL, "the host's ports are not visible from here (a container, or another host?)")


class HostObserver:
    def __init__(self) -> None:
        self._scanned: set[tuple[str, int]] = set()  # Allocations, each with its index at the last scan.
        self._waited = _MOST_WAITS  # A single pass, as of `sync`, has none to follow it.

    async def sockets(
        self, agent: ConsulAgent, observation: Observation, policy: Policy, *, on_loopback: bool
    ) -> HostView:
        """`on_loopback` says how the Consul agent was reached."""
        [node], view = observation.nodes, observation.nomad
        clients = [observation.memory.client_address, *(client.http_addr for client in view.known_nodes.values())]
        hosts = [a.host for a in (*map(parse_address, clients), *(entry.address for entry in node.entries)) if a]
        own, bridged, ports = own_addresses([agent.member.addr, *hosts]), on_own_bridges(hosts), open_ports()
        if not (isinstance(own, Found) and isinstance(bridged, Found) and isinstance(ports, Found)):
            return HostView(next(read for read in (own, bridged, ports) if isinstance(read, Unknown)))
        if not ((on_loopback or agent.member.addr in own.value) and agent.member.port in ports.value):
            return HostView(_PORTS_NOT_VISIBLE)  # Every port would look closed.
        host = HostView(ports, own.value, bridged=bridged.value - own.value)
        [evidence] = gather_evidence(replace(observation, host=host), policy)
        closed = {a for a in _to_dial(evidence) if a.host in host.bridged or a.port not in ports.value}
        wanted = {a for a in closed if a.port and a.host in host.reachable}
        return replace(host, dialled=await dial(wanted, _DIAL_TIMEOUT))

    async def processes(self, evidence: Evidence) -> HostView:
        """Scans when an allocation is in doubt, or to note the tasks of one that has changed."""
        host, nomad = evidence.observation.host, evidence.observation.nomad
        reads = (nomad.allocation(entry.allocation) for entry in evidence.node.entries if entry.allocation)
        known = [read.value for read in reads if isinstance(read, Found)]
        live = {(a.id, a.modify_index) for a in known if nomad.state_of(a.id) is AllocationState.LIVE}
        # Noting can wait for the pass that follows a removal. On a busy host a scan would delay that removal by 0.1 s.
        removes = any(nomad.state_of(allocation.id) is AllocationState.FINISHED for allocation in known)
        waits = removes and self._waited < _MOST_WAITS
        self._waited = self._waited + 1 if removes else 0
        if isinstance(host.ports, Unknown) or not (evidence.in_doubt or (live - self._scanned and not waits)):
            return host
        table = await asyncio.to_thread(read_process_table)
        if isinstance(table, Found) or table.fault is Fault.DENIED:  # Any other failure may pass.
            self._scanned = live
        return replace(host, processes=table)


def _to_dial(evidence: Evidence) -> set[Address]:
    """Only candidates for removal are dialled. A port behind a NAT rule has no socket."""
    declared, addresses = evidence.observation.declared, set(evidence.host.clients)
    for entry in evidence.node.entries:
        service = declared.services.get(entry.id) if declared else None
        stopped = service is not None and service.running == Found(False)
        if stopped or entry.allocation in evidence.in_doubt or entry.owner is Owner.NOMAD_AGENT:
            addresses.add(entry.address)
    return addresses
