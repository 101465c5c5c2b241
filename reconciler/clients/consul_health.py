"""Checks with their output, and the instances that pass. Only the reports on traffic read these."""

from reconciler.clients.api import segment
from reconciler.clients.consul import CRITICAL, FROM_THE_LEADER, NODE_READ, SERVICE_READ, CatalogNode, Consul
from reconciler.model.payload import FastPayload
from reconciler.model.read import Found, FoundOrUnknown, Unknown
from reconciler.model.traffic import CheckState


class _Service(FastPayload):
    id: str


class _Instance(FastPayload):
    node: CatalogNode
    service: _Service


async def on_agent(consul: Consul) -> FoundOrUnknown[list[CheckState]]:
    read = await consul.get("/v1/agent/checks", dict[str, CheckState], needs=SERVICE_READ)
    return Found(list(read.value.values())) if isinstance(read, Found) else read


async def of_node(consul: Consul, node: str) -> FoundOrUnknown[list[CheckState]]:
    path = f"/v1/health/node/{segment(node)}"
    return await consul.get(path, list[CheckState], needs=NODE_READ, query=FROM_THE_LEADER)


async def critical(consul: Consul) -> FoundOrUnknown[list[CheckState]]:
    return await consul.get(CRITICAL, list[CheckState], needs=NODE_READ, query=FROM_THE_LEADER)


async def offered(consul: Consul, service: str) -> FoundOrUnknown[set[tuple[str, str]]]:
    """The node and the ID of each instance that no check hides. `?passing` would leave out those that only warn."""
    path, query = f"/v1/health/service/{segment(service)}", {"stale": "", "filter": 'not Checks.Status == "critical"'}
    if isinstance(read := await consul.get(path, list[_Instance], needs=SERVICE_READ, query=query), Unknown):
        return read
    if isinstance(
        allowed := await consul.allowed([("node", "?", "read")]), Unknown
    ):  # Before 1.11 it filters silently.
        return allowed
    if read.filtered or allowed.value != [True]:
        return consul.denied(NODE_READ, "cannot see every instance")
    return Found({(one.node.node, one.service.id) for one in read.value})
