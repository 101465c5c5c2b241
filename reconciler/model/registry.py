"""Nomad's own service registry, which holds the services with `provider = "nomad"`."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field

from reconciler.model.address import Address, Dial
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.payload import FastPayload
from reconciler.model.read import Found, FoundOrUnknown, Read


class ServiceRecord(FastPayload, kw_only=True):
    id: str
    service_name: str
    namespace: str
    node_id: str
    datacenter: str = ""
    job_id: str = ""
    alloc_id: str
    tags: list[str] | None = None
    address: str = ""
    port: int = 0
    create_index: int = 0
    modify_index: int

    @property
    def endpoint(self) -> Address | None:
        """None without a port, and for a host name: a job may advertise any name, such as a load balancer's."""
        try:
            return Address(str(ipaddress.ip_address(self.address)), self.port) if self.port else None
        except ValueError:
            return None


@dataclass(frozen=True)
class Registry:
    """The records, and what was read about them afterwards."""

    records: tuple[ServiceRecord, ...] = ()
    allocations: Mapping[str, Read[Allocation]] = field(default_factory=dict)  # Of every record.
    nodes: FoundOrUnknown[Mapping[str, NomadNode]] = field(default_factory=lambda: Found({}))
    ports: Mapping[Address, Dial] = field(default_factory=dict)  # Of what is in doubt, and of its clients.
    client_has: Mapping[str, FoundOrUnknown[bool]] = field(default_factory=dict)  # By allocation.
    whole: bool = True  # False if a read failed.
    warning: str = ""  # Why, where that does not make the pass incomplete.

    def port(self, address: Address) -> Dial:
        return self.ports.get(address, Dial.UNTRIED)

    @property
    def known_nodes(self) -> Mapping[str, NomadNode]:
        return self.nodes.value if isinstance(self.nodes, Found) else {}
