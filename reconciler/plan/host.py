"""What the host's processes and ports show about an allocation. Cluster scope can only dial the ports."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from reconciler.model.address import Address, Dial, is_loopback, parse_address
from reconciler.model.allocation import AllocationState, NomadNode
from reconciler.model.entry import Entry
from reconciler.model.observation import ConsulNode, Observation
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.plan.facts import Fact
from reconciler.plan.links import Link, client_addresses
from reconciler.plan.processes import ProcessEvidence


class HostEvidence:
    def __init__(self, observation: Observation, node: ConsulNode, link: Link | None, *, local: bool) -> None:
        self._observation, self._node, self._link, self._local = observation, node, link, local
        self._view, self._memory = observation.host, observation.memory
        self._ports = self._view.ports.value if isinstance(self._view.ports, Found) else frozenset()
        self.processes = ProcessEvidence(observation, node, link)
        self._addresses = defaultdict[str | None, set[Address]](set)
        for entry in (entry for entry in node.entries if entry.address.port):
            self._addresses[entry.allocation].add(entry.address)
        last = parse_address(self._memory.client_address)
        own = filter(None, map(observation.nomad.known_nodes.get, observation.this_host.nomad_nodes))
        known = [*(client.http_addr for client in (*own, *(link.ready if link else ()))), *client_addresses(node)]
        self.clients = {address for address in (last, *map(parse_address, known)) if address}
        closed = self.serves_at(self.clients) == Found(False)
        self.client_refuses = closed and last is not None and self._view.dialled.get(last) is Dial.REFUSED
        # A client starts tasks before it listens, so only the process table can show that there is none.
        self.no_client = closed and self.processes.table is not None and not self.processes.clients

    def facts(self, entry: Entry, allocation: str, *, on_client: bool, before_nomad: bool) -> dict[Fact, object]:
        """`on_client`: a Nomad client here may have the allocation, and so may be about to start it."""
        placed, table = self.processes.placed(allocation), self.processes.table
        quiet = self.sign_of_life(allocation) == Found("")
        started = placed is not None and placed.started
        none_runs = quiet and self.processes.none_runs(allocation) == Found(True) and (started or not on_client)
        closed = quiet and self.serves_at(self._own_addresses(allocation)) == Found(False)
        has_port_here = any(address.host in self._view.reachable for address in self.addresses(allocation))
        return {
            Fact.NO_CLIENT: self.no_client,
            Fact.EARLIER_BOOT: self.from_earlier_boot(allocation),
            Fact.NO_SIGN_OF_LIFE: quiet,
            Fact.NO_TASK_RUNS: none_runs,
            Fact.TASK_DIED: started and self.is_dead(entry),
            Fact.NO_TRACE: none_runs and closed and table and allocation not in table.traces,
            Fact.CLOSED_BEFORE_NOMAD: before_nomad and self.client_refuses and closed and (table or has_port_here),
        }

    def is_dead(self, entry: Entry) -> bool:
        """Whether the tasks behind it are surely gone, and its port does not serve."""
        if not self.processes.none_serves(entry) or isinstance(self._view.ports, Unknown):
            return False
        return self.serves_at(self._own_addresses(entry.allocation or "") & {entry.address}) != Found(True)

    def sign_of_life(self, allocation: str) -> FoundOrUnknown[str]:
        """Describes what shows that a task runs, or "" if nothing does. Unknown if a read failed for now."""
        own = self._own_addresses(allocation)
        if self.processes.of(allocation):
            return Found("one of its tasks still runs")
        if any(self._view.dialled.get(a) is Dial.ACCEPTED for a in own) or self.serves_at(own) == Found(True):
            return Found("one of its ports still serves")
        if untried := sorted(a for a in own if self._view.dialled.get(a) is Dial.UNTRIED):
            return Unknown(Fault.LOCAL, f"{untried[0]} could not be tried from here", "check this host's routes")
        if not self._local:
            udp = sorted(a for a in own if self._view.dialled.get(a) is Dial.NO_TCP)
            return Unknown(Fault.LOCAL, f"{udp[0]} may serve UDP") if udp else Found("")
        if isinstance(ports := self._view.ports, Unknown):
            return Found("") if ports.fault is Fault.DENIED else ports
        if isinstance(table := self._view.processes, Unknown) and table.fault is not Fault.DENIED:
            return table
        # A dead container's address neither accepts nor refuses, so the table decides where it can.
        if isinstance(serves := self.serves_at(own), Unknown) and self.processes.none_runs(allocation) != Found(True):
            return serves
        return Found("")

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

    def runs(self, client: NomadNode) -> bool:
        """Whether that client is this host's. In cluster scope, loopback would be the reconciler's own host."""
        address = parse_address(client.http_addr)
        if not (address and self._link and client.http_addr in self._link.addresses):
            return False
        if self._local:
            return client.id in self._observation.this_host.nomad_nodes and self.serves_at([address]) == Found(True)
        return is_loopback(self._node.address) or not is_loopback(address.host)

    def from_earlier_boot(self, allocation: str) -> bool:
        memory = self._memory
        return bool(memory.boot) and memory.client_boot not in {"", memory.boot} and allocation in memory.recorded
