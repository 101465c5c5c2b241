"""The host's own witness: whether ports still serve, and whether the Nomad client is up."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from reconciler.core.address import Address, parse_address
from reconciler.core.allocation import IN_DOUBT, Standing
from reconciler.core.entry import Entry, Layer, Owner
from reconciler.core.links import Link, client_addresses
from reconciler.core.observation import ConsulNode, Dial, Observation
from reconciler.core.read import Fault, Found, Listing, Unknown


class Serving:
    def __init__(self, observation: Observation, node: ConsulNode, link: Link | None) -> None:
        self._observation, self._node, self._host = observation, node, observation.host
        self._ports = self._host.ports.value if isinstance(self._host.ports, Found) else frozenset()

        nomad, here = observation.nomad, {client.id for client in link.clients} if link else set()
        holders: defaultdict[Address, set[str]] = defaultdict(set)
        for key, read in nomad.allocations.items():
            if isinstance(read, Found) and nomad.standing(key) is Standing.LIVE and read.value.node_id in here:
                for port in read.value.ports:
                    holders[Address(port.host_ip, port.value)].add(key)
        self._addresses: defaultdict[str, set[Address]] = defaultdict(set)
        memory = observation.memory
        vanished = {key for key in memory.vanished | memory.newest_live if nomad.standing(key) is Standing.NOT_FOUND}
        may_run_on = memory.survivors | vanished
        for entry in node.entries:
            # A socket on a port that has passed to another allocation says nothing of this one.
            # But servers hand out the ports of what they have forgotten, which may still have them.
            held_by = None if entry.allocation in may_run_on else holders.get(entry.address)
            if entry.allocation and entry.address.port and (not held_by or entry.allocation in held_by):
                self._addresses[entry.allocation].add(entry.address)

        self._own_clients = [a for c in (link.ready if link else ()) if (a := parse_address(c.http_addr))]
        self._last_client = parse_address(observation.memory.client_address)
        advertised = [address for text in client_addresses(node) if (address := parse_address(text))]
        self._any_clients = [*self._own_clients, *advertised, *filter(None, [self._last_client])]

    def at(self, addresses: Iterable[Address]) -> Listing[bool]:
        if isinstance(self._host.ports, Unknown):
            return self._host.ports
        doubt = None
        for address in addresses:
            dial = self._host.dialled.get(address)
            if address.port in self._ports or dial is Dial.ACCEPTED:
                return Found(True)
            if address.port and address.host in self._host.addresses and dial is not Dial.REFUSED:
                doubt = Unknown(Fault.LOCAL, f"{address} neither accepted nor refused a connection")
        return doubt or Found(False)

    def serves(self, allocation: str) -> Listing[bool]:
        return self.at(self._addresses[allocation])

    def has_socket(self, allocation: str) -> bool:
        """A socket with the port of a container's own address is some other program's."""
        return any(a.port in self._ports and a.host in self._host.addresses for a in self._addresses[allocation])

    @property
    def client_address(self) -> Address | None:
        """Where this region's client is up on this host, if it is."""
        return next((address for address in self._own_clients if self.at([address]) == Found(True)), None)

    @property
    def any_client_up(self) -> bool:
        return self.at(self._any_clients) == Found(True)

    @cached_property
    def registered_again(self) -> bool:
        """The agent has an entry back that was removed in this boot: a client has run, however briefly."""
        removed = self._observation.memory.removals
        return any(e.allocation and Layer.AGENT in e.layers and e.key in removed for e in self._node.entries)

    def from_earlier_boot(self, allocation: str) -> bool:
        memory = self._observation.memory
        if self.registered_again:
            return False
        return bool(memory.boot) and memory.client_boot not in {"", memory.boot} and allocation in memory.recorded

    def withdrawn(self, entry: Entry) -> bool:
        """Its allocation is still stopping, and Nomad has taken it from the agent."""
        nomad, key = self._observation.nomad, entry.allocation or ""
        stopping = isinstance(read := nomad.allocation(key), Found) and read.value.desired_status != "run"
        return stopping and nomad.standing(key) is Standing.LIVE and self._node.agent_lacks(entry.id)

    @property
    def client_refuses(self) -> bool:
        refused = self._last_client is not None and self._host.dialled.get(self._last_client) is Dial.REFUSED
        return refused and self.at(self._any_clients) == Found(False)

    def to_dial(self) -> set[Address]:
        """Only candidates for removal, and only on this host. A port behind a NAT rule has no socket."""
        nomad, declared = self._observation.nomad, self._observation.declared
        addresses = set(self._any_clients)
        for entry in self._node.entries:
            if entry.allocation:
                in_doubt = nomad.standing(entry.allocation) in IN_DOUBT
                if in_doubt or self.from_earlier_boot(entry.allocation) or self.withdrawn(entry):
                    addresses |= self._addresses[entry.allocation]
            elif declared and (service := declared.services.get(entry.id)):
                if service.running == Found(False):
                    addresses.add(entry.address)
            elif entry.owner is Owner.NOMAD_AGENT:
                addresses.add(entry.address)
        return {a for a in addresses if a.port and a.port not in self._ports and a.host in self._host.addresses}
