"""The part of Nomad's API that a pass uses. No read is `stale`: a follower gives 404 for a new allocation."""

from dataclasses import dataclass
from typing import TypeVar

from pydantic import Field

from reconciler.clients.api import Api, quoted, segment
from reconciler.clients.http.transport import Query, Response, Transport
from reconciler.clients.pages import PageReader
from reconciler.clients.watches import Topic
from reconciler.model.address import Address, parse_address
from reconciler.model.allocation import Allocation, AllocationState, NomadNode, state_of
from reconciler.model.observation import Server
from reconciler.model.payload import Map, Payload, Slice
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Read, Unknown
from reconciler.model.registry import ServiceRecord

T = TypeVar("T")
NODE_READ = 'node { policy = "read" }'
READ_JOB = 'namespace "*" { capabilities = ["read-job"] }'
DELETE_RECORDS = (
    'namespace "*" { capabilities = ["read-job", "delete-service-registration"] }'
    " (before Nomad 1.11.2, only nomad-registry-old.hcl allows it)"
)
_NO_ALLOCATION = "00000000-0000-0000-0000-000000000000"
_HIDDEN = """may not read some allocations' namespace (a rule for one namespace replaces the rule for "*")"""


def node_path(node_id: str) -> str:
    return f"/v1/node/{segment(node_id)}"


class NodeStub(Payload):
    id: str
    modify_index: int
    address: str = ""


class _Namespace(Payload):
    name: str


class _ServiceName(Payload):
    service_name: str


class _NamespaceServices(Payload):
    namespace: str
    services: Slice[_ServiceName]


class _Member(Payload):
    addr: str
    port: int = 0
    status: str
    tags: Map[str] = Field(default_factory=dict)

    def server(self, region: str) -> Server:
        gossip, host = Address(self.addr, self.port), self.tags.get("rpc_addr", self.addr)
        port = parse_address(f":{self.tags.get('port')}") or gossip
        return Server(gossip, Address(host, port.port), self.status == "alive", self.tags.get("region") == region)


class _Members(Payload):
    server_region: str
    members: Slice[_Member]


@dataclass(frozen=True, slots=True)
class Region:
    """Nomad's API has no cluster ID, so the servers' IDs identify the cluster."""

    name: str
    servers: frozenset[str]


class Nomad(Api):
    pin_is_tentative = False  # No region had a ready client on this host, so the next pass chooses again.

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport)
        self._pages = PageReader(self)

    @property
    def pinned(self) -> str:
        """The region that every request names; empty until it is known."""
        return self.always.get("region", "")

    def nodes_topic(self, gap: float) -> Topic:
        """Every change to any node or allocation wakes it."""
        return Topic(self, "/v1/nodes", (("per_page", "1"),), gap=gap)

    def allocations_topic(self) -> Topic:
        return Topic(self, "/v1/allocations", (("namespace", "*"), ("per_page", "1")))

    def node_topic(self, node_id: str) -> Topic:
        return Topic(self, node_path(node_id))

    def node_allocations_topic(self, node_id: str) -> Topic:
        return Topic(self, f"{node_path(node_id)}/allocations")

    async def allocation(self, allocation_id: str) -> Read[Allocation]:
        """The only read that tells an absent allocation from a hidden one."""
        path = f"/v1/allocation/{segment(allocation_id)}"
        answer = await self.send("GET", path)
        if isinstance(answer, Response):
            # A proxy's 404, or a wrong path's, has neither these words nor the index.
            if answer.status == 404 and answer.text == "alloc not found" and "X-Nomad-Index" in answer.headers:
                return Absent(self.index(answer))
            if answer.status == 500 and "Unknown allocation" in answer.text:
                return self.denied(READ_JOB, _HIDDEN)
        read = self.decode(answer, path, Allocation, READ_JOB)
        if isinstance(read, Found) and read.value.id != allocation_id:
            return self.bad_answer(path, "another allocation")
        return read

    async def state_of(self, allocation_id: str) -> AllocationState:
        read, nodes = await self.allocation(allocation_id), {}
        if isinstance(read, Found) and read.value.ended_by_itself:
            node = await self.node(read.value.node_id)
            nodes = {node.value.id: node.value} if isinstance(node, Found) else {}
        return state_of(read, nodes)

    async def allocations_index(self) -> FoundOrUnknown[int]:
        """Returns the allocations table's index. It comes with any 404, and needs no ACL rule."""
        read = await self.allocation(_NO_ALLOCATION)
        if isinstance(read, Found):
            return self.bad_answer("/v1/allocation", "an allocation that cannot exist")
        if isinstance(read, Absent):
            return Found(read.index)
        return self.unknown_token() if read.fault is Fault.DENIED else read

    async def reads_some_namespace(self) -> FoundOrUnknown[list[Allocation]]:
        query: Query = {"namespace": "*", "per_page": 1}
        return await self.get("/v1/allocations", list[Allocation], needs=READ_JOB, query=query)

    async def allocations(self, shape: type[list[T]], **query: str) -> FoundOrUnknown[list[T]]:
        """Lists every namespace. Nomad silently omits those that the token may not read."""
        return await self._pages.read("/v1/allocations", shape, READ_JOB, {**query, "namespace": "*"})

    async def blocked_evaluations(self, shape: type[list[T]]) -> FoundOrUnknown[list[T]]:
        return await self._pages.read("/v1/evaluations", shape, READ_JOB, {"namespace": "*", "status": "blocked"})

    async def node_allocations(self, node_id: str, shape: type[list[T]]) -> FoundOrUnknown[list[T]]:
        """Returns them with their jobs. Nomad silently omits those that the token may not read."""
        return await self.get(f"{node_path(node_id)}/allocations", shape, needs=NODE_READ)

    async def nodes(self, expression: str = "") -> FoundOrUnknown[list[NodeStub]]:
        query = {"filter": expression} if expression else {}
        return await self._pages.read("/v1/nodes", list[NodeStub], NODE_READ, query)

    async def nodes_index(self) -> FoundOrUnknown[int]:
        first = await self.get("/v1/nodes", list[NodeStub], needs=NODE_READ, query={"per_page": 1})
        return Found(first.index) if isinstance(first, Found) else first

    async def node(self, node_id: str) -> Read[NomadNode]:
        return await self.node_as(node_id, NomadNode)

    async def node_as(self, node_id: str, shape: type[T]) -> Read[T]:
        return await self.find(node_path(node_id), shape, needs=NODE_READ, absent=lambda a: a.text == "node not found")

    async def service_names(self) -> FoundOrUnknown[list[tuple[str, str]]]:
        """Returns each namespace and name in Nomad's own registry. Hidden namespaces are silently left out."""
        read = await self.get("/v1/services", list[_NamespaceServices], needs=READ_JOB, query={"namespace": "*"})
        if isinstance(read, Unknown):
            return read
        return Found(sorted({(n.namespace, s.service_name) for n in read.value for s in n.services}), read.index)

    async def service_records(self, namespace: str, name: str, only: str = "") -> FoundOrUnknown[list[ServiceRecord]]:
        """`only` is an ID. With the namespace "*" Nomad would find nothing."""
        query = {"namespace": namespace} | ({"filter": f"ID == {quoted(only)}"} if only else {})
        return await self._pages.read(f"/v1/service/{segment(name)}", list[ServiceRecord], READ_JOB, query)

    async def delete_service_record(self, record: ServiceRecord) -> Unknown | None:
        path = f"/v1/service/{segment(record.service_name)}/{segment(record.id)}"
        return await self.write("DELETE", path, needs=DELETE_RECORDS, query={"namespace": record.namespace})

    async def namespaces(self) -> FoundOrUnknown[frozenset[str]]:
        """Nomad silently omits those that the token may not read."""
        read = await self.get("/v1/namespaces", list[_Namespace], needs=READ_JOB)
        return Found(frozenset(each.name for each in read.value)) if isinstance(read, Found) else read

    async def regions(self) -> FoundOrUnknown[list[str]]:
        return await self.get("/v1/regions", list[str], needs="")

    async def servers(self) -> FoundOrUnknown[tuple[Server, ...]]:
        """Returns the servers of every federated region."""
        read = await self.get("/v1/agent/members", _Members, needs=NODE_READ)
        if isinstance(read, Unknown):
            return read
        name = self.pinned or read.value.server_region
        return Found(tuple(member.server(name) for member in read.value.members))

    async def region(self) -> FoundOrUnknown[Region]:
        """Pins the region of the first agent to answer: the next answer may come from another region's."""
        read = await self.get("/v1/agent/members", _Members, needs=NODE_READ)
        if isinstance(read, Unknown):
            return read
        # This call is not forwarded to another region, but the list has the servers of all that are federated.
        name = self.always.setdefault("region", read.value.server_region)
        tags = [member.tags for member in read.value.members]
        return Found(Region(name, frozenset(t["id"] for t in tags if t.get("region") == name and "id" in t)))
