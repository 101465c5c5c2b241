"""The part of Consul's API that a pass uses."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

from msgspec import Raw
from pydantic import Field, field_validator

from reconciler.clients.api import Api, acls_are_off, quoted, segment
from reconciler.clients.http.transport import Response
from reconciler.config.redaction import redact
from reconciler.model.entry import NODE_MAINTENANCE, SERVICE_MAINTENANCE, ConsulService, HealthCheck, addressable
from reconciler.model.observation import Members
from reconciler.model.payload import FastPayload, Payload, Slice
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Read, Unknown
from reconciler.plan.result import Removal

AGENT_READ = 'agent_prefix "" { policy = "read" }'
NODE_READ = 'node_prefix "" { policy = "read" }'
SERVICE_READ = 'service_prefix "" { policy = "read" }'
NODE_WRITE = 'node_prefix "" { policy = "write" }'
OPERATOR_WRITE = 'operator = "write"'
ACL_WRITE = 'acl = "write"'
NO_NODE = 'Node == ""'  # A filter for when only the index is wanted.
SERF_HEALTH = 'CheckID == "serfHealth"'
DEAD_OR_IN_MAINTENANCE = f'{SERF_HEALTH} or CheckID matches "^({NODE_MAINTENANCE}|{SERVICE_MAINTENANCE})"'
_ALIVE = 1
_NOTE_LENGTH = 500
_RIGHTS_PER_REQUEST = 64  # Consul's limit.
TRANSACTION_SIZE = 64  # Consul's limit before 1.14.
# `discovery_max_stale` on the agent would otherwise let any server answer, however far behind.
FROM_THE_LEADER = {"consistent": ""}


def rule(resource: str, name: str, policy: str) -> str:
    return f'{resource} {quoted(name)} {{ policy = "{policy}" }}'


def node_services_path(node: str) -> str:
    # /v1/catalog/node/:node tests ACLs against the service's ID, and so hides what a rule by name allows.
    return f"/v1/catalog/node-services/{segment(node)}"


class _Key(FastPayload):
    value: bytes | None = None


class AgentConfig(Payload):
    node_name: str
    datacenter: str
    node_id: str = ""
    version: str = ""
    partition: str = ""

    @property
    def enterprise(self) -> bool:
        return "ent" in self.version.partition("+")[2]


class Member(Payload):
    addr: str
    port: int


class _Gossip(Payload):
    members: int = Field(0, alias="members")


class _Stats(Payload):
    serf_lan: _Gossip = Field(default_factory=_Gossip, alias="serf_lan")


class Listeners(Payload):
    """Where the agent has bound its sockets, as tcp://host:port or unix://path."""

    gossip: str | None = Field(None, alias="SerfBindAddrLAN")
    http: Slice[str] = Field((), alias="HTTPAddrs")
    https: Slice[str] = Field((), alias="HTTPSAddrs")


class ConsulAgent(Payload):
    config: AgentConfig
    member: Member
    stats: _Stats = Field(default_factory=_Stats)
    listeners: Listeners = Field(default_factory=Listeners, alias="DebugConfig")

    @field_validator("listeners", mode="wrap")
    @classmethod
    def _if_readable(cls, value: object, read: Callable[[object], Listeners]) -> Listeners:
        """Consul promises no format for DebugConfig, and only a host behind NAT needs it."""
        try:
            return read(value)
        except ValueError:
            return Listeners()


class CatalogNode(FastPayload):
    node: str
    address: str = ""
    id: str = ""


class NodeServices(NamedTuple):
    node: CatalogNode
    services: dict[str, ConsulService]


class _NodeServices(FastPayload):
    node: CatalogNode | None = None
    services: list[Raw] | None = None


_NODE_SERVICES_OR_NULL = cast(type[_NodeServices | None], _NodeServices | None)


class _GossipMember(FastPayload):
    name: str
    status: int
    tags: dict[str, str] | None = None


class _Allowed(Payload):
    allow: bool


class Consul(Api):
    async def agent(self) -> FoundOrUnknown[ConsulAgent]:
        read = await self.get("/v1/agent/self", ConsulAgent, needs=AGENT_READ)
        if isinstance(read, Found) and (partition := read.value.config.partition) not in {"", "default"}:
            cause = f"the Consul agent is in partition {partition!r}"
            return Unknown(Fault.BAD_ANSWER, cause, "only the default partition is supported", self.source)
        return read

    async def agent_services(self) -> FoundOrUnknown[dict[str, ConsulService]]:
        read = await self.get(path := "/v1/agent/services", dict[str, Raw], needs=SERVICE_READ)
        return read if isinstance(read, Unknown) else self._services(path, read, read.value.values())

    async def agent_service(self, entry_id: str) -> Read[ConsulService]:
        if not addressable(entry_id):
            return self._unaddressable(entry_id)
        path = f"/v1/agent/service/{segment(entry_id)}"
        read = await self.find(path, Raw, needs=SERVICE_READ, absent=_names_no_service)
        if not isinstance(read, Found):
            return read
        one = self._services(path, read, [read.value])
        return one if isinstance(one, Unknown) else Found(next(iter(one.value.values())))

    async def nodes(self) -> FoundOrUnknown[list[CatalogNode]]:
        return await self.get("/v1/catalog/nodes", list[CatalogNode], needs=NODE_READ, query=FROM_THE_LEADER)

    async def catalog_indexes(self) -> tuple[int, int]:
        """The indexes of the catalog's nodes and services; 0 where the read failed."""
        nodes = await self.get("/v1/catalog/nodes", list[Raw], needs=NODE_READ, query={"filter": NO_NODE})
        services = await self.get("/v1/catalog/services", dict[str, Raw], needs=SERVICE_READ)
        return nodes.index if isinstance(nodes, Found) else 0, services.index if isinstance(services, Found) else 0

    async def living_members(self) -> FoundOrUnknown[frozenset[str]]:
        return Found(read.value.living) if isinstance(read := await self.members(), Found) else read

    async def members(self) -> FoundOrUnknown[Members]:
        """A filtered list is Unknown: it cannot show that a member is dead."""
        read = await self.get("/v1/agent/members", list[_GossipMember], needs=NODE_READ)
        allowed = await self.allowed([("node", "?", "read")])
        if isinstance(read, Unknown) or isinstance(allowed, Unknown):
            return read if isinstance(read, Unknown) else cast(Unknown, allowed)
        if read.filtered or allowed.value != [True]:
            return self.denied(NODE_READ, "cannot see every member")
        living = frozenset(member.name for member in read.value if member.status == _ALIVE)
        servers = frozenset(member.name for member in read.value if (member.tags or {}).get("role") == "consul")
        if living.isdisjoint(servers):
            cause = "the Consul agent sees no server"
            return Unknown(Fault.UNREACHABLE, cause, "check that it has joined", self.source)
        return Found(Members(living, servers))

    async def catalog_node(self, node: str) -> Read[NodeServices]:
        """Absent also when the token may not read the node: Consul gives the same answer."""
        path = node_services_path(node)
        read = await self.get(path, _NODE_SERVICES_OR_NULL, needs=NODE_READ, query=FROM_THE_LEADER)
        if isinstance(read, Unknown):
            return read
        if read.value is None or read.value.node is None or not read.value.node.node:
            return Absent(read.index)
        if isinstance(services := self._services(path, read, read.value.services or ()), Unknown):
            return services
        # A node with no service has null. An empty list is what ACLs left of it, and before 1.11 the only sign of that.
        filtered = read.filtered or read.value.services == []
        return Found(NodeServices(read.value.node, services.value), read.index, filtered)

    async def node_services(self, node: str) -> Read[dict[str, ConsulService]]:
        read = await self.catalog_node(node)
        return Found(read.value.services, read.index, read.filtered) if isinstance(read, Found) else read

    def _services(
        self, path: str, read: Found[object], texts: Iterable[Raw]
    ) -> FoundOrUnknown[dict[str, ConsulService]]:
        """Decodes the services, and returns them by ID."""
        try:
            return Found({service.id: service for service in map(ConsulService.of, texts)}, read.index, read.filtered)
        except ValueError:
            return self.bad_answer(path, "a service in an unexpected format")

    async def critical_checks(self, node: str | None = None) -> FoundOrUnknown[list[HealthCheck]]:
        path = f"/v1/health/node/{segment(node)}" if node else "/v1/health/state/critical"
        query = {**FROM_THE_LEADER, "filter": 'Status == "critical"'}
        return await self.get(path, list[HealthCheck], needs=NODE_READ, query=query)

    async def node_checks(self, node: str) -> FoundOrUnknown[list[HealthCheck]]:
        path = f"/v1/health/node/{segment(node)}"
        return await self.get(path, list[HealthCheck], needs=NODE_READ, query=FROM_THE_LEADER)

    async def agent_checks(self) -> FoundOrUnknown[frozenset[str]]:
        """Returns the IDs of the agent's checks. ACLs filter them, before Consul 1.11 silently."""
        read = await self.get("/v1/agent/checks", dict[str, Raw], needs=SERVICE_READ)
        return Found(frozenset(read.value), filtered=read.filtered) if isinstance(read, Found) else read

    async def dead_or_in_maintenance(self) -> FoundOrUnknown[list[HealthCheck]]:
        """Returns each critical `serfHealth`, and the checks of maintenance mode."""
        query = {**FROM_THE_LEADER, "filter": DEAD_OR_IN_MAINTENANCE}
        return await self.get("/v1/health/state/critical", list[HealthCheck], needs=NODE_READ, query=query)

    async def serf_health(self, node: str) -> FoundOrUnknown[str]:
        """Returns the status of the node's `serfHealth` check, or "" if it has none."""
        query = {**FROM_THE_LEADER, "filter": SERF_HEALTH}
        read = await self.get(f"/v1/health/node/{segment(node)}", list[HealthCheck], needs=NODE_READ, query=query)
        return Found(next((check.status for check in read.value), "")) if isinstance(read, Found) else read

    async def key_note(self, key: str, *, consistent: bool = True) -> Read[str]:
        """The start of a key's text, fit to be shown."""
        read = await self.find(
            f"/v1/kv/{key}",
            list[_Key],
            needs=rule("key", key, "read"),
            absent=lambda answer: self.index(answer) > 0,
            query=FROM_THE_LEADER if consistent else None,
        )
        if not isinstance(read, Found):
            return read
        # Redacted first: a token that is cut in two would not be recognised.
        text = redact(b"".join(each.value or b"" for each in read.value).decode("utf-8-sig", "replace")).strip()
        return Found(text if len(text) <= _NOTE_LENGTH else f"{text[:_NOTE_LENGTH]}…", read.index)

    async def allowed(self, rights: Sequence[tuple[str, str, str]]) -> FoundOrUnknown[list[bool]]:
        """Whether the token has each (resource, name, access). The endpoint is internal, and may be refused."""
        path = "/v1/internal/acl/authorize"
        asked = [{"Resource": resource, "Segment": name, "Access": access} for resource, name, access in rights]
        allowed: list[bool] = []
        for start in range(0, len(asked), _RIGHTS_PER_REQUEST):
            answer = await self.send("POST", path, body=asked[start : start + _RIGHTS_PER_REQUEST])
            if acls_are_off(answer):
                return Found([True] * len(rights))
            if isinstance(read := self.decode(answer, path, list[_Allowed], ""), Unknown):
                return read
            allowed += [right.allow for right in read.value]
        return Found(allowed)

    async def deregister(self, removal: Removal) -> FoundOrUnknown[None]:
        """Removes the entry from the agent. Its 200 does not mean that the catalog has changed."""
        entry = removal.entry
        if not addressable(entry.id):
            return self._unaddressable(entry.id)
        path = f"/v1/agent/service/deregister/{segment(entry.id)}"
        answer = await self.send("PUT", path)
        if isinstance(answer, Response) and (answer.status == 200 or _names_no_service(answer)):
            return Found(None)
        return self.failure(answer, path, rule("service", entry.service, "write"))

    def _unaddressable(self, entry_id: str) -> Unknown:
        cause = f"the agent's API cannot name the ID {entry_id!r}, because Consul would read it as another path"
        fix = "stop the agent and delete the service's file from services/ in its data folder"
        return Unknown(Fault.BAD_ANSWER, cause, fix, self.source)


def _names_no_service(answer: Response) -> bool:
    """Whether the agent does not know the service. It answers 404; before 1.11, a deregistration gives 500."""
    text = answer.text.lower()
    return answer.status in {404, 500} and ("unknown service" in text or "unknown proxy service" in text)
