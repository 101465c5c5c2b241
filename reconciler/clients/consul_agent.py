"""The part of Consul's API that declared jobs use: registering on the agent, and its checks."""

from collections.abc import Mapping
from typing import Any

from reconciler.clients.api import segment
from reconciler.clients.consul import SERVICE_READ, Consul, rule
from reconciler.model.entry import DECLARED_PREFIX
from reconciler.model.payload import Payload
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown


class AgentCheck(Payload):
    check_id: str
    status: str
    name: str = ""
    type: str = ""
    output: str = ""
    service_id: str = ""


async def declared_checks(consul: Consul) -> FoundOrUnknown[dict[str, AgentCheck]]:
    query = {"filter": f'ServiceID matches "^{DECLARED_PREFIX}"'}
    return await consul.get("/v1/agent/checks", dict[str, AgentCheck], needs=SERVICE_READ, query=query)


async def register(consul: Consul, request: Mapping[str, Any], names: list[str]) -> FoundOrUnknown[None]:
    """Does not set `replace-existing-checks`, which would also end an operator's maintenance mode."""
    needs = " ".join(rule("service", name, "write") for name in names)
    return await consul.write("PUT", "/v1/agent/service/register", request, needs=needs)


async def deregister_check(consul: Consul, check_id: str, service: str) -> FoundOrUnknown[None]:
    path = f"/v1/agent/check/deregister/{segment(check_id)}"
    return await consul.write("PUT", path, needs=rule("service", service, "write"))


async def update_check(consul: Consul, check_id: str, service: str, status: str, output: str) -> FoundOrUnknown[None]:
    path, body = f"/v1/agent/check/update/{segment(check_id)}", {"Status": status, "Output": output}
    return await consul.write("PUT", path, body, needs=rule("service", service, "write"))


async def leader(consul: Consul) -> FoundOrUnknown[str]:
    read = await consul.get("/v1/status/leader", str, needs="")
    if isinstance(read, Found) and not read.value:
        return Unknown(Fault.UNREACHABLE, "Consul has no leader", "check its servers", consul.source)
    return read
