"""An entry: one service registration on one Consul node. Its ID alone gives its owner."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import ConfigDict
from pydantic_core import from_json, to_json

from reconciler.core.address import Address
from reconciler.core.payload import Payload

ALLOCATION_PREFIX = "_nomad-task-"
CLIENT_PREFIX = "_nomad-client-"
SERVER_PREFIX = "_nomad-server-"
DECLARED_PREFIX = "_reconciler-"  # Nomad removes any `_nomad-task-*` that it does not know.
SIDECAR_SUFFIX = "-sidecar-proxy"

# Nothing after the allocation ID is escaped, so nothing else can be parsed out.
_ALLOCATION = re.compile(ALLOCATION_PREFIX + r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-")


class Layer(StrEnum):
    AGENT = "agent"
    CATALOG = "catalog"


class Owner(StrEnum):
    ALLOCATION = "allocation"
    NOMAD_AGENT = "Nomad agent"
    DECLARED = "declared job"
    OTHER = "someone else"


class ConsulService(Payload):
    """A registration as Consul returns it. The other fields are kept for the journal."""

    model_config = ConfigDict(extra="allow")

    id: str
    service: str
    kind: str = ""
    address: str = ""
    port: int = 0
    proxy: dict[str, Any] | None = None
    create_index: int = 0
    modify_index: int = 0


@dataclass(slots=True)
class ListedService:
    """What a verdict needs of a registration. A fleet's worth of whole ones would double a pass's time and memory."""

    __pydantic_config__ = Payload.model_config

    id: str
    service: str
    kind: str = ""
    address: str = ""
    port: int = 0
    proxy: dict[str, Any] | None = None
    create_index: int = 0
    modify_index: int = 0


class Entry(NamedTuple):
    node: str
    id: str
    service: str
    parent_service: str | None  # What it is the sidecar of. An ordinary port label can imitate the ID's suffix.
    create_index: int
    catalog_index: int
    layers: tuple[Layer, ...]
    address: Address
    source: ConsulService | bytes  # Its whole registration, or Consul's list of its node's services.
    owner: Owner
    allocation: str | None

    @classmethod
    def of(
        cls,
        node: str,
        node_address: str,
        service: ConsulService | ListedService,
        layers: tuple[Layer, ...],
        listing: bytes = b"",
    ) -> "Entry":
        """A ListedService comes with the `listing` that it was read from."""
        return cls(
            node,
            service.id,
            service.service,
            str((service.proxy or {}).get("DestinationServiceName", "")) if service.kind == "connect-proxy" else None,
            service.create_index,
            service.modify_index,
            layers,
            Address(service.address or node_address, service.port),
            listing if isinstance(service, ListedService) else service,
            *owner_of(service.id),
        )

    @property
    def as_json(self) -> bytes:
        if isinstance(self.source, bytes):
            return to_json(_by_id(self.source)[self.id])
        return to_json(self.source, by_alias=True)

    @property
    def registration(self) -> ConsulService:
        return ConsulService.model_validate_json(self.as_json) if isinstance(self.source, bytes) else self.source

    @property
    def key(self) -> str:
        return f"{self.node}/{self.id}"


@lru_cache(maxsize=1)  # Findings are in the order of their nodes.
def _by_id(listing: bytes) -> dict[str, Any]:
    return {service["ID"]: service for service in from_json(listing)["Services"]}


def owner_of(entry_id: str) -> tuple[Owner, str | None]:
    if match := _ALLOCATION.match(entry_id):
        return Owner.ALLOCATION, match[1]
    if entry_id.startswith((CLIENT_PREFIX, SERVER_PREFIX)):
        return Owner.NOMAD_AGENT, None
    return (Owner.DECLARED if entry_id.startswith(DECLARED_PREFIX) else Owner.OTHER), None


def addressable(entry_id: str) -> bool:
    """Whether the agent's API can name it: Consul cleans the path, and `x/../victim` then names another service."""
    *folders, last = entry_id.split("/")
    return bool(entry_id) and not {"", ".", ".."}.intersection(folders) and last not in {".", ".."}
