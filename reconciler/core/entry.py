"""An entry: one service registration on one Consul node. Its ID alone gives its owner."""

import re
from enum import StrEnum
from typing import Any, NamedTuple

from pydantic import ConfigDict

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


class Entry(NamedTuple):
    node: str
    id: str
    service: str
    parent_service: str | None  # What it is the sidecar of. An ordinary port label can imitate the ID's suffix.
    create_index: int
    catalog_index: int
    layers: tuple[Layer, ...]
    address: Address
    as_json: bytes  # The whole registration. As objects, those of a fleet would take several times the memory.
    owner: Owner
    allocation: str | None

    @classmethod
    def of(cls, node: str, node_address: str, registration: ConsulService, layers: tuple[Layer, ...]) -> "Entry":
        sidecar = registration.kind == "connect-proxy"
        return cls(
            node,
            registration.id,
            registration.service,
            str((registration.proxy or {}).get("DestinationServiceName", "")) if sidecar else None,
            registration.create_index,
            registration.modify_index,
            layers,
            Address(registration.address or node_address, registration.port),
            registration.__pydantic_serializer__.to_json(registration, by_alias=True),
            *owner_of(registration.id),
        )

    @property
    def registration(self) -> ConsulService:
        return ConsulService.model_validate_json(self.as_json)

    @property
    def key(self) -> str:
        return f"{self.node}/{self.id}"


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
