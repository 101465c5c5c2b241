"""Puts a service that the agent holds back into the catalog, as the agent's next full sync would.

Registering it again is not enough: the agent sends only what has changed. An unchanged service would stay away, and a
changed one would return without its unchanged checks or its maintenance mode, and so count as healthy.
"""

from typing import Any

from reconciler.clients import consul_agent
from reconciler.clients.consul import Consul
from reconciler.clients.consul_requests import added_by_consul, catalog_request
from reconciler.model.entry import Layer
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Unknown

_TRIES = 3
_ONLY_ON_THE_AGENT = {"ContentHash", "Datacenter", "CreateIndex", "ModifyIndex"}


async def copy_to_catalog(consul: Consul, node: str, entry_id: str) -> Unknown | None:
    """The agent is only read. A check may change during the write, so it is repeated until the two agree."""
    written = None
    for left in range(_TRIES, -1, -1):
        read = await _on_agent(consul, entry_id)
        if isinstance(read, Unknown):
            return read
        service, checks = read.value
        fields = [{"CheckID": c.check_id, "Name": c.name, "Status": c.status, "Type": c.type} for c in checks]
        if written == (service, fields):
            return None
        if not left:
            break
        with_output = [{**each, "Output": check.output} for each, check in zip(fields, checks, strict=True)]
        request = catalog_request(node, service, with_output)
        if failure := await consul_agent.register(consul, Layer.CATALOG, request, [service["Service"]]):
            return failure
        written = (service, fields)
    return Unknown(Fault.BAD_ANSWER, "it kept changing while it was copied to the catalog", "see its checks")


async def _on_agent(
    consul: Consul, entry_id: str
) -> FoundOrUnknown[tuple[dict[str, Any], list[consul_agent.AgentCheck]]]:
    # The checks are read first: a token that may then read the service has seen them all.
    checks = await consul_agent.declared_checks(consul)
    held = await consul.agent_service(entry_id)
    if isinstance(checks, Unknown):
        return checks
    if isinstance(held, Absent):
        return Unknown(Fault.BAD_ANSWER, "the agent dropped it meanwhile", "the next pass checks it again")
    if isinstance(held, Unknown):
        return held
    service = {name: value for name, value in held.value.whole.items() if value and name not in _ONLY_ON_THE_AGENT}
    for upstream in filter(added_by_consul, service.get("Proxy", {}).get("Upstreams") or ()):
        upstream["CentrallyConfigured"] = True  # The catalog refuses an upstream with neither this nor a listener.
    return Found((service, [check for _, check in sorted(checks.value.items()) if check.service_id == entry_id]))
