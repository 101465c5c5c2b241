"""The part of Consul's API that a pass uses."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast
from urllib.parse import quote

from msgspec import Raw

from reconciler.clients.api import Api, acls_are_off, quoted, segment
from reconciler.clients.consul_self import ConsulAgent
from reconciler.clients.http.transport import Response
from reconciler.clients.watches import Topic
from reconciler.config.redaction import redact
from reconciler.model.entry import NODE_MAINTENANCE, SERVICE_MAINTENANCE, ConsulService, HealthCheck, addressable
from reconciler.model.observation import Members
from reconciler.model.payload import FastPayload, Payload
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
CRITICAL = "/v1/health/state/critical"
_ALIVE = 1
_NOTE_LENGTH = 500
_RIGHTS_PER_REQUEST = 64  # Consul's limit.
_TOKEN_TIMEOUT = 2.0  # An agent with no server would hold the request for 7 s.
TRANSACTION_SIZE = 64  # Consul's limit before 1.14.
# `discovery_max_stale` on the agent would otherwise let any server answer, however far behind.
FROM_THE_LEADER = {"consistent": ""}


def rule(resource: str, name: str, policy: str) -> str:
    return f'{resource} {quoted(name)} {{ policy = "{policy}" }}'


def key_path(key: str) -> str:
    return f"/v1/kv/{quote(key)}"


def node_services_path(node: str) -> str:
    # /v1/catalog/node/:node tests ACLs against the service's ID, and so hides what a rule by name allows.
    return f"/v1/catalog/node-services/{segment(node)}"


class _Key(FastPayload):
    value: bytes | None = None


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


class _OwnToken(Payload):
    namespace: str = ""
    partition: str = ""


class ServiceInstance(Payload):
    address: str
    service_id: str
    service_address: str = ""
    service_port: int = 0


class _Allowed(Payload):
    allow: bool


class Consul(Api):
    _token_unread: Unknown | None = None  # Set while it is not known in which namespace keys are looked up.
    last_note: str | None = None  # What `key_note` last found in the pause key. It outlasts an outage.

    def agent_topic(self) -> Topic:
        """Only to see the agent return."""
        return Topic(self, "/v1/catalog/nodes", (("filter", NO_NODE),))

    def key_topic(self, key: str) -> Topic:
        return Topic(self, key_path(key))

    def services_topic(self, gap: float) -> Topic:
        return Topic(self, "/v1/catalog/services", gap=gap)

    def node_services_topic(self, node: str) -> Topic:
        return Topic(self, node_services_path(node), by_body=True)

    def critical_checks_topic(self, node: str | None = None) -> Topic:
        """A check that flaps must not keep a node's daemon busy."""
        if node is None:
            return Topic(self, CRITICAL, by_body=True, gap=0.25, bytes_per_second=250_000)
        query = (("filter", 'Status == "critical"'),)
        return Topic(self, f"/v1/health/node/{segment(node)}", query, by_body=True, gap=1.0)

    async def agent(self) -> FoundOrUnknown[ConsulAgent]:
        read = await self.get("/v1/agent/self", ConsulAgent, needs=AGENT_READ)
        if isinstance(read, Found) and read.value.config.partition not in {"", "default"}:
            cause = f"the Consul agent is in partition {read.value.config.partition!r}"
            return Unknown(Fault.BAD_ANSWER, cause, "only the default partition is supported", self.source)
        if isinstance(read, Found) and read.value.config.enterprise:
            doubt = await self._check_token_namespace()
            # The agent can say who it is with no server, so an outage only makes a key's absence unknown.
            if doubt and doubt.fault is not Fault.UNREACHABLE:
                return doubt
            self._token_unread = doubt
        return read

    async def _check_token_namespace(self) -> Unknown | None:
        """Enterprise answers from the token's own namespace and partition, where the pause key is not."""
        path = "/v1/acl/token/self"
        answer = await self.send("GET", path, timeout=_TOKEN_TIMEOUT)
        refused = isinstance(answer, Response) and answer.status in {400, 403, 404}
        if acls_are_off(answer) or (refused and self.transport.credentials.token() == Found("")):
            return None  # The anonymous token is of the default namespace.
        if isinstance(token := self.decode(answer, path, _OwnToken, ""), Unknown):
            # Any token may read itself, so no rule would help.
            return self.bad_answer(path, "a refusal") if token.fault is Fault.DENIED else token
        for kind, name in (("partition", token.value.partition), ("namespace", token.value.namespace)):
            if name not in {"", "default"}:
                cause = f"the Consul token is of the {kind} {name!r}, and only the default one is supported"
                return Unknown(Fault.BAD_ANSWER, cause, f"create the token in the default {kind}", self.source)
        return None

    async def agent_services(self) -> FoundOrUnknown[dict[str, ConsulService]]:
        path = "/v1/agent/services"
        read = await self.get(path, dict[str, Raw], needs=SERVICE_READ)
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

    async def instances(self, service: str, tag: str) -> FoundOrUnknown[list[ServiceInstance]]:
        path = f"/v1/catalog/service/{segment(service)}"
        return await self.get(path, list[ServiceInstance], needs=SERVICE_READ, query={"tag": tag})

    async def catalog_indexes(self) -> tuple[int, int]:
        """The indexes of the catalog's nodes and services; 0 where the read failed."""
        nodes = await self.get("/v1/catalog/nodes", list[Raw], needs=NODE_READ, query={"filter": NO_NODE})
        services = await self.get("/v1/catalog/services", dict[str, Raw], needs=SERVICE_READ)
        return nodes.index if isinstance(nodes, Found) else 0, services.index if isinstance(services, Found) else 0

    async def living_members(self) -> FoundOrUnknown[frozenset[str]]:
        read = await self.members()
        return Found(read.value.living) if isinstance(read, Found) else read

    async def members(self) -> FoundOrUnknown[Members]:
        """A filtered or short list is Unknown: it cannot show that a member is dead."""
        read = await self.get("/v1/agent/members", list[_GossipMember], needs=NODE_READ, query={"segment": "_all"})
        allowed = await self.allowed([("node", "?", "read")])
        if isinstance(read, Unknown):
            return read
        if isinstance(allowed, Unknown):
            return allowed
        if read.filtered or allowed.value != [True]:
            return self.denied(NODE_READ, "cannot see every member")
        if _is_one_of_several_segments(read.value):
            cause = "the Consul agent lists the members of only one network segment"
            return Unknown(Fault.LOCAL, cause, "use a Consul server's address in cluster scope", self.source)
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
        # For a name that it lacks, Consul answers with a node whose ID begins like that name. Names ignore case.
        if read.value is None or read.value.node is None or read.value.node.node.lower() != node.lower():
            return Absent(read.index)
        if isinstance(services := self._services(path, read, read.value.services or ()), Unknown):
            return services
        # A node with no service has null. An empty list is what ACLs left of it, and before 1.11 the only sign of that.
        filtered = read.filtered or read.value.services == []
        return Found(NodeServices(read.value.node, services.value), read.index, filtered)

    def _services(
        self, path: str, read: Found[object], texts: Iterable[Raw]
    ) -> FoundOrUnknown[dict[str, ConsulService]]:
        """Decodes the services, and returns them by ID."""
        try:
            return Found({service.id: service for service in map(ConsulService.of, texts)}, read.index, read.filtered)
        except ValueError:
            return self.bad_answer(path, "a service in an unexpected format")

    async def critical_checks(self, node: str | None = None) -> FoundOrUnknown[list[HealthCheck]]:
        path = f"/v1/health/node/{segment(node)}" if node else CRITICAL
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
        return await self.get(CRITICAL, list[HealthCheck], needs=NODE_READ, query=query)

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
            read = self._token_unread or read
            self.last_note = None if isinstance(read, Absent) else self.last_note
            return read
        # Redacted first: a token that is cut in two would not be recognised.
        text = redact(b"".join(each.value or b"" for each in read.value).decode("utf-8-sig", "replace")).strip()
        self.last_note = text if len(text) <= _NOTE_LENGTH else f"{text[:_NOTE_LENGTH]}…"
        return Found(self.last_note, read.index)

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

    async def deregister(self, removal: Removal) -> Unknown | None:
        """Removes the entry from the agent. Its 200 does not mean that the catalog has changed."""
        entry = removal.entry
        if not addressable(entry.id):
            return self._unaddressable(entry.id)
        path = f"/v1/agent/service/deregister/{segment(entry.id)}"
        answer = await self.send("PUT", path)
        if isinstance(answer, Response) and (answer.status == 200 or _names_no_service(answer)):
            return None
        return self.failure(answer, path, rule("service", entry.service, "write"))

    async def force_leave(self, removal: Removal) -> Read[None]:
        """Takes the node off the member list. Absent if this agent does not list it."""
        path = f"/v1/agent/force-leave/{segment(removal.finding.node)}"
        answer = await self.send("PUT", path, {"prune": "1"})
        if isinstance(answer, Response) and answer.status == 200:
            return Found(None)
        if isinstance(answer, Response) and "No node found with name" in answer.text:
            return Absent()
        return self.failure(answer, path, OPERATOR_WRITE)

    def _unaddressable(self, entry_id: str) -> Unknown:
        cause = f"the agent's API cannot name the ID {entry_id!r}, because Consul would read it as another path"
        fix = "stop the agent and delete the service's file from services/ in its data folder"
        return Unknown(Fault.BAD_ANSWER, cause, fix, self.source)


def _is_one_of_several_segments(members: Sequence[_GossipMember]) -> bool:
    """A client knows only its own segment. In the default one, which has no name, the servers list the others."""
    tags = [member.tags or {} for member in members]
    listed = {each.get("segment", "") for each in tags}
    has_others = any(listed) or any(name.startswith("sl_") for each in tags for name in each)
    return has_others and len(listed) == 1


def _names_no_service(answer: Response) -> bool:
    """Whether the agent does not know the service. It answers 404; before 1.11, a deregistration gives 500."""
    text = answer.text.lower()
    return answer.status in {404, 500} and ("unknown service" in text or "unknown proxy service" in text)
