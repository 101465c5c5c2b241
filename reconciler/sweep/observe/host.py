"""Reads this host's sockets in every pass. Scans its processes and dials its ports only when needed."""

import asyncio
from dataclasses import replace

from reconciler.host.ports import dial, on_own_bridges, own_addresses
from reconciler.host.process_table import Unrelated, has_ended, read_process_table
from reconciler.host.sockets import open_ports
from reconciler.model.address import Address, is_loopback, parse_address
from reconciler.model.allocation import AllocationState
from reconciler.model.entry import Owner
from reconciler.model.observation import HostView, Observation
from reconciler.model.policy import Policy
from reconciler.model.read import Fault, Found, Unknown
from reconciler.plan.evidence import Evidence
from reconciler.plan.planner import gather_evidence
from reconciler.sweep.observe.deaths import Deaths

_MOST_WAITS = 3  # Passes. In a dry run, entries stay.
_DIAL_TIMEOUT = 0.25  # This host's kernel answers at once, and a dead container's address never does.


class HostObserver:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._scanned: set[tuple[str, int]] = set()  # Allocations, each with its index at the last scan.
        self._running: frozenset[str] | None = None  # The client and the tasks at that scan. None if one was missing.
        self._waited = _MOST_WAITS  # A single pass, as of `sync`, has none to follow it.
        self._unrelated: Unrelated = {}
        self.deaths = Deaths()

    async def with_sockets(self, observation: Observation, agent_address: str) -> Evidence:
        [node], view = observation.nodes, observation.nomad
        if isinstance(elsewhere := observation.this_host.consul_node, Unknown):  # Every port would look closed.
            evidence = self._evidence(observation, HostView(elsewhere))
            theirs = {a for a in _to_dial(evidence) if a.host == agent_address and not is_loopback(a.host)}
            return self._evidence(observation, HostView(elsewhere, dialled=await dial(theirs)))
        clients = [observation.memory.client_address, *(client.http_addr for client in view.known_nodes.values())]
        hosts = [a.host for a in (*map(parse_address, clients), *(entry.address for entry in node.entries)) if a]
        own, bridged, ports = own_addresses([agent_address, *hosts]), on_own_bridges(hosts), open_ports()
        if not (isinstance(own, Found) and isinstance(bridged, Found) and isinstance(ports, Found)):
            failure = next(read for read in (own, bridged, ports) if isinstance(read, Unknown))
            return self._evidence(observation, HostView(failure))
        host = HostView(ports, own.value, bridged=bridged.value - own.value)
        return await self._with_dials(self._evidence(observation, host))

    async def with_processes(self, evidence: Evidence) -> Evidence:
        observation, host = evidence.observation, evidence.observation.host
        live = _live_allocations(evidence)
        if isinstance(host.ports, Unknown) or not self._must_scan(evidence, live):
            return evidence
        table = await asyncio.to_thread(read_process_table, self._unrelated)
        client = observation.memory.client_commands
        if isinstance(table, Found) and client and client.isdisjoint(a.command for a in table.value.agents.values()):
            # If it has only just died, its port would still count as open, and another agent would pass for it.
            host = replace(host, ports=open_ports())
        evidence = await self._with_dials(self._evidence(observation, replace(host, processes=table)))
        if isinstance(table, Found):
            self._running = _running(evidence)
        else:  # Only a hidden table stays so.
            self._running = frozenset() if table.fault is Fault.DENIED else None
        self._scanned = live
        self.deaths.watch(evidence)
        return evidence

    def _must_scan(self, evidence: Evidence, live: set[tuple[str, int]]) -> bool:
        """When an allocation is in doubt or has changed, or when a process has ended."""
        nomad, allocations = evidence.observation.nomad, evidence.node.allocations
        finished = {key for key in allocations if nomad.state_of(key) is AllocationState.FINISHED}
        # Noting can wait for the pass that follows a removal. On a busy host a scan would delay that removal by 0.1 s.
        waits = bool(finished) and self._waited < _MOST_WAITS
        self._waited = self._waited + 1 if finished else 0
        if evidence.in_doubt:
            return True
        if waits or not allocations:
            return False
        return self._running is None or bool(live - self._scanned) or any(map(has_ended, self._running))

    async def _with_dials(self, evidence: Evidence) -> Evidence:
        host = evidence.observation.host
        ports = host.ports.value if isinstance(host.ports, Found) else frozenset()
        closed = {a for a in _to_dial(evidence) - host.dialled.keys() if a.host in host.bridged or a.port not in ports}
        if not (wanted := {a for a in closed if a.port and a.host in host.reachable}):
            return evidence
        dialled = {**host.dialled, **await dial(wanted, _DIAL_TIMEOUT)}
        return self._evidence(evidence.observation, replace(host, dialled=dialled))

    def _evidence(self, observation: Observation, host: HostView) -> Evidence:
        return gather_evidence(replace(observation, host=host), self._policy)[0]


def _live_allocations(evidence: Evidence) -> set[tuple[str, int]]:
    nomad = evidence.observation.nomad
    reads = (nomad.allocation(key) for key in evidence.node.allocations if nomad.state_of(key) is AllocationState.LIVE)
    return {(read.value.id, read.value.modify_index) for read in reads if isinstance(read, Found)}


def _running(evidence: Evidence) -> frozenset[str] | None:
    processes = evidence.host.processes
    if not processes.clients or any(map(processes.none_serves, evidence.node.entries)):
        return None
    return processes.clients.union(*map(processes.first_of_each_task, evidence.node.allocations))


def _to_dial(evidence: Evidence) -> set[Address]:
    """Only candidates for removal are dialled. A port behind a NAT rule has no socket."""
    declared, processes, addresses = evidence.observation.declared, evidence.host.processes, set(evidence.host.clients)
    for entry in evidence.node.entries:
        if entry.allocation:
            in_doubt = entry.allocation in evidence.in_doubt and not processes.of(entry.allocation)
            wanted = in_doubt or processes.none_serves(entry)
        elif entry.owner is Owner.DECLARED and declared:
            wanted = entry.id not in declared.services or declared.services[entry.id].running == Found(False)
        else:
            wanted = entry.owner is Owner.NOMAD_AGENT
        if wanted:
            addresses.add(entry.address)
    return addresses
