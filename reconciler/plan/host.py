"""What the host's processes and ports show about an allocation. Cluster scope can only dial the ports."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from reconciler.model.address import Address, is_loopback, parse_address
from reconciler.model.allocation import AllocationState, NomadNode
from reconciler.model.observation import ConsulNode, Dial, Observation, ProcessTable
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.plan.links import Link, client_addresses
from reconciler.plan.proofs import Fact

_PORT_SERVES = "one of its ports still serves"


class HostEvidence:
    def __init__(self, observation: Observation, node: ConsulNode, link: Link | None, *, local: bool) -> None:
        self._observation, self._node, self._link, self._local = observation, node, link, local
        self._view, self._memory = observation.host, observation.memory
        self._ports = self._view.ports.value if isinstance(self._view.ports, Found) else frozenset()
        self._table = self._view.processes.value if isinstance(self._view.processes, Found) else None
        self._addresses = defaultdict[str | None, set[Address]](set)
        for entry in (entry for entry in node.entries if entry.address.port):
            self._addresses[entry.allocation].add(entry.address)
        last = parse_address(self._memory.client_address)
        known = [*(client.http_addr for client in (link.ready if link else ())), *client_addresses(node)]
        self.clients = {address for address in (last, *map(parse_address, known)) if address}
        refused = last is not None and self._view.dialled.get(last) is Dial.REFUSED
        self.client_is_down = refused and self.serves_at(self.clients) == Found(False)

    def facts(self, allocation: str) -> frozenset[Fact]:
        if self.sign_of_life(allocation) != Found(""):
            return frozenset()
        table, memory, addresses = self.table_that_shows(allocation), self._memory, self.addresses(allocation)
        by_table = table and (allocation in memory.processes or table.shows(self._drivers(allocation), surely=True))
        by_ports = allocation in memory.had_sockets and self.serves_at(addresses) == Found(False)
        closed = self.serves_at(self._own_addresses(allocation)) == Found(False)
        observed = {
            Fact.NO_SIGN_OF_LIFE: True,
            Fact.OBSERVABLE: table or any(address.host in self._view.reachable for address in addresses),
            Fact.NO_TASK_RUNS: by_table or by_ports,
            Fact.NO_TRACE: table and allocation not in table.traces and closed,
            Fact.EARLIER_BOOT: self.from_earlier_boot(allocation),
            Fact.NO_CLIENT_YET: self.client_is_down,
        }
        return frozenset(fact for fact, holds in observed.items() if holds)

    def sign_of_life(self, allocation: str) -> FoundOrUnknown[str]:
        """Describes what shows that a task runs, or "" if nothing does. Unknown if a read that it needs failed."""
        own, processes, table = self._own_addresses(allocation), self._view.processes, self.table_that_shows(allocation)
        if not self._local:
            return Found(_PORT_SERVES * any(self._view.dialled.get(address) is Dial.ACCEPTED for address in own))
        # With no process table to go by, a port that Nomad has given away may still be this allocation's.
        serves = self.serves_at(own if table else self.addresses(allocation))
        if self.processes(allocation) or serves == Found(True):
            return Found("one of its tasks still runs" if self.processes(allocation) else _PORT_SERVES)
        if isinstance(self._view.ports, Unknown):
            return self._view.ports
        if isinstance(processes, Unknown) and processes.fault is not Fault.DENIED:
            return processes
        # A dead container's address neither accepts nor refuses, so the table decides where it can.
        return serves if isinstance(serves, Unknown) and not table else Found("")

    def processes(self, allocation: str) -> frozenset[str]:
        """The allocation's processes. Those seen earlier count too, because a task outlives its killed executor."""
        seen = self._memory.processes.get(allocation, frozenset())
        return (seen & self._table.all).union(self._table.tasks.get(allocation, ())) if self._table else frozenset()

    def table_that_shows(self, allocation: str) -> ProcessTable | None:
        """The process table. None if it was not read, or the job uses a driver whose tasks have no process here."""
        drivers = self._drivers(allocation)
        return self._table if self._table and (drivers is None or self._table.shows(drivers)) else None

    def _drivers(self, allocation: str) -> set[str] | None:
        group = read.value.group if isinstance(read := self._observation.nomad.allocation(allocation), Found) else None
        return {task.runs_under for task in group.tasks} if group else None

    def addresses(self, allocation: str) -> set[Address]:
        return self._addresses[allocation]

    def _own_addresses(self, allocation: str) -> set[Address]:
        """Its addresses, except those reassigned to a live allocation: an answer there says nothing of this one."""
        live = self._observation.nomad.state_of(allocation) is AllocationState.LIVE
        return self.addresses(allocation) - (set() if live else self._live_addresses)

    @cached_property
    def _live_addresses(self) -> set[Address]:
        nomad, here = self._observation.nomad, {client.id for client in self._link.clients} if self._link else set()
        taken = {e.address for e in self._node.entries if nomad.state_of(e.allocation or "") is AllocationState.LIVE}
        for key, read in nomad.allocations.items() if self._local else ():
            if isinstance(read, Found) and nomad.state_of(key) is AllocationState.LIVE and read.value.node_id in here:
                taken.update(Address(port.host_ip, port.value) for port in read.value.ports)
        return taken

    def serves_at(self, addresses: Iterable[Address]) -> FoundOrUnknown[bool]:
        """Whether any address serves. For a container's address, a host socket on that port is another program's."""
        if isinstance(self._view.ports, Unknown):
            return self._view.ports
        doubt = None
        for address in addresses:
            dial = self._view.dialled.get(address)
            if dial is Dial.ACCEPTED or (address.port in self._ports and address.host not in self._view.bridged):
                return Found(True)
            if address.port and address.host in self._view.reachable and dial is not Dial.REFUSED:
                doubt = Unknown(Fault.LOCAL, f"{address} neither accepted nor refused a connection")
        return doubt or Found(False)

    def has_socket(self, allocation: str) -> bool:
        return any(a.port in self._ports and a.host in self._view.addresses for a in self._own_addresses(allocation))

    def runs(self, client: NomadNode) -> bool:
        """Whether that client is this host's. In cluster scope, loopback would be the reconciler's own host."""
        address = parse_address(client.http_addr)
        if not (address and self._link and client.http_addr in self._link.addresses):
            return False
        if self._local:
            return self.serves_at([address]) == Found(True)
        return is_loopback(self._node.address) or not is_loopback(address.host)

    def from_earlier_boot(self, allocation: str) -> bool:
        memory = self._memory
        return bool(memory.boot) and memory.client_boot not in {"", memory.boot} and allocation in memory.recorded
