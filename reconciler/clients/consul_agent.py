"""The part of Consul's API that registers services and their checks."""

from collections.abc import Mapping
from typing import Any

from reconciler.clients.api import quoted, segment
from reconciler.clients.consul import SERVICE_READ, Consul, rule
from reconciler.model.entry import DECLARED_PREFIX, HealthCheck, Layer
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown


class AgentCheck(HealthCheck):
    output: str = ""


async def declared_checks(consul: Consul) -> FoundOrUnknown[dict[str, AgentCheck]]:
    query = {"filter": f'ServiceID matches "^{DECLARED_PREFIX}"'}
    return await consul.get("/v1/agent/checks", dict[str, AgentCheck], needs=SERVICE_READ, query=query)


async def checks_of_allocation(consul: Consul, allocation: str) -> FoundOrUnknown[dict[str, HealthCheck]]:
    query = {"filter": f"ServiceID matches {quoted(allocation)}"}
    return await consul.get("/v1/agent/checks", dict[str, HealthCheck], needs=SERVICE_READ, query=query)


async def register(consul: Consul, layer: Layer, request: Mapping[str, Any], names: list[str]) -> Unknown | None:
    """Does not set the agent's `replace-existing-checks`, which would also end an operator's maintenance mode."""
    path = "/v1/agent/service/register" if layer is Layer.AGENT else "/v1/catalog/register"
    return await consul.write("PUT", path, request, needs=" ".join(rule("service", name, "write") for name in names))


async def deregister_check(consul: Consul, check_id: str, service: str) -> Unknown | None:
    path = f"/v1/agent/check/deregister/{segment(check_id)}"
    return await consul.write("PUT", path, needs=rule("service", service, "write"))


async def update_check(consul: Consul, check_id: str, service: str, status: str, output: str) -> Unknown | None:
    path, body = f"/v1/agent/check/update/{segment(check_id)}", {"Status": status, "Output": output}
    return await consul.write("PUT", path, body, needs=rule("service", service, "write"))


async def leader(consul: Consul) -> FoundOrUnknown[str]:
    read = await consul.get("/v1/status/leader", str, needs="")
    if isinstance(read, Found) and not read.value:
        return Unknown(Fault.UNREACHABLE, "Consul has no leader", "check its servers", consul.source)
    return read
