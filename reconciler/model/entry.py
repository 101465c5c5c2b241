"""An entry: one service registration on one Consul node. Its ID alone gives its owner."""

import re
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from reconciler.model.address import Address
from reconciler.model.payload import FastPayload, decoder, go_name

ALLOCATION_PREFIX = "_nomad-task-"
CLIENT_PREFIX = "_nomad-client-"
SERVER_PREFIX = "_nomad-server-"
DECLARED_PREFIX = "_reconciler-"  # Nomad removes any `_nomad-task-*` that it does not know.
SIDECAR_SUFFIX = "-sidecar-proxy"
NODE_MAINTENANCE = "_node_maintenance"  # The IDs of the checks by which Consul keeps maintenance mode.
SERVICE_MAINTENANCE = "_service_maintenance:"
MARK_KEY = "reconciler-mark"  # In Meta, where Consul reserves `consul-`.

# Nothing after the allocation ID is escaped, so nothing else can be parsed out.
_ALLOCATION = re.compile(ALLOCATION_PREFIX + r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-")

Checks = dict[str, list[dict[str, Any]]]  # By entry key, in Consul's names. It lacks an entry whose were not read.


class Layer(StrEnum):
    AGENT = "agent"
    CATALOG = "catalog"


class Owner(StrEnum):
    ALLOCATION = "allocation"
    NOMAD_AGENT = "Nomad agent"
    DECLARED = "declared job"
    OTHER = "someone else"


class Mark(NamedTuple):
    """What cluster scope writes on the catalog's copy of an entry, to see whether the agent erases it."""

    replaces: int  # The entry's index before it was marked.
    control: str  # The ID of the Nomad client's entry, if the same transaction marked that.

    def __str__(self) -> str:
        return f"{self.replaces} {self.control}".strip()


class _Proxy(FastPayload):
    destination_service_name: str = ""


class _Tagged(FastPayload):
    tags: list[str] | None = None


class ConsulService(FastPayload):
    """A registration as Consul returns it. Only what a verdict needs is decoded until `whole` is asked for."""

    id: str
    service: str
    kind: str = ""
    address: str = ""
    port: int = 0
    proxy: _Proxy | None = None
    create_index: int = 0
    modify_index: int = 0
    json: msgspec.Raw = msgspec.Raw(b"{}")

    @classmethod
    def of(cls, json: msgspec.Raw) -> "ConsulService":
        """Raises ValueError."""
        service: ConsulService = decoder(cls)(json)
        service.json = json
        return service

    @property
    def whole(self) -> dict[str, Any]:
        """The full registration but for a mark, in Consul's names. It has the fields above, which Consul may omit."""
        named = {go_name(name): getattr(self, name) for name in self.__struct_fields__ if name != "json"}
        fields = named | {"Proxy": None} | msgspec.json.decode(self.json, type=dict[str, Any])
        if isinstance(meta := fields.get("Meta"), dict):
            meta.pop(MARK_KEY, None)
        return fields

    @property
    def tags(self) -> list[str]:
        tagged: _Tagged = decoder(_Tagged)(self.json)
        return tagged.tags or []

    @property
    def mark(self) -> Mark | None:
        meta = msgspec.json.decode(self.json, type=dict[str, Any]).get("Meta")
        written = re.fullmatch(r"([0-9]{1,20}) ?(.*)", str(meta.get(MARK_KEY))) if isinstance(meta, dict) else None
        return Mark(int(written[1]), written[2]) if written else None


class HealthCheck(FastPayload):
    """A check as Consul lists it, without the parts that may hold a secret. A node's own check has no service."""

    node: str
    check_id: str
    status: str
    name: str = ""
    type: str = ""
    notes: str = ""
    service_id: str = ""
    service_name: str = ""
    create_index: int = 0
    modify_index: int = 0

    @property
    def is_maintenance(self) -> bool:
        return self.check_id == (SERVICE_MAINTENANCE + self.service_id if self.service_id else NODE_MAINTENANCE)


class Entry(msgspec.Struct, frozen=True, gc=False):
    node: str
    id: str
    service: str
    host: str
    layers: tuple[Layer, ...]
    registration: ConsulService  # The catalog's copy if there is one: it has the index for `delete-cas`.
    owner: Owner
    allocation: str | None

    @classmethod
    def of(cls, node: str, node_address: str, service: ConsulService, layers: tuple[Layer, ...]) -> "Entry":
        host = service.address or node_address
        return cls(node, service.id, service.service, host, layers, service, *owner_of(service.id))

    @property
    def address(self) -> Address:
        return Address(self.host, self.registration.port)

    @property
    def key(self) -> str:
        return f"{self.node}/{self.id}"

    @property
    def parent_service(self) -> str | None:
        """The service that this is a sidecar of. The ID cannot tell: a port label can imitate its suffix."""
        if self.registration.kind != "connect-proxy":
            return None
        return (self.registration.proxy or _Proxy()).destination_service_name

    @property
    def names(self) -> tuple[str, ...]:
        """For `include` and `exclude`. A sidecar has its parent's too, so that both go or stay."""
        return (self.service, self.parent_service) if self.parent_service else (self.service,)

    @property
    def create_index(self) -> int:
        return self.registration.create_index

    @property
    def catalog_index(self) -> int:
        return self.registration.modify_index


def owner_of(entry_id: str) -> tuple[Owner, str | None]:
    if match := _ALLOCATION.match(entry_id):
        return Owner.ALLOCATION, match[1]
    if entry_id.startswith((CLIENT_PREFIX, SERVER_PREFIX)):
        return Owner.NOMAD_AGENT, None
    return (Owner.DECLARED if entry_id.startswith(DECLARED_PREFIX) else Owner.OTHER), None


def addressable(entry_id: str) -> bool:
    """Whether the ID is safe in a URL. Consul cleans the path, so `x/../victim` would name another service."""
    *folders, last = entry_id.split("/")
    return bool(entry_id) and not {"", ".", ".."}.intersection(folders) and last not in {".", ".."}
