"""Puts a service that the agent holds back into the catalog, as the agent's next full sync would.

Registering it again is not enough: the agent sends only what has changed. An unchanged service would stay away, and a
changed one would return without its unchanged checks or its maintenance mode, and so count as healthy.
"""

from typing import Any

from reconciler.clients import consul_agent
from reconciler.clients.consul import Consul, rule
from reconciler.declared.differences import added_by_consul
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Unknown

_TRIES = 3
_ONLY_ON_THE_AGENT = {"ContentHash", "Datacenter", "CreateIndex", "ModifyIndex"}
_CHECK_FIELDS = {"check_id", "name", "status", "type", "service_id"}


async def copy_to_catalog(consul: Consul, node: str, entry_id: str) -> FoundOrUnknown[None]:
    """The agent is only read. A check may change during the write, so it is repeated until the two agree."""
    written = None
    for left in range(_TRIES, -1, -1):
        read = await _on_agent(consul, entry_id)
        if isinstance(read, Unknown):
            return read
        service, checks = read.value
        fields = [check.model_dump(by_alias=True, include=_CHECK_FIELDS) for check in checks]
        if written == (service, fields):
            return Found(None)
        if not left:
            break
        with_output = [{**each, "Output": check.output} for each, check in zip(fields, checks, strict=True)]
        body = {"Node": node, "SkipNodeUpdate": True, "Service": service, "Checks": with_output}
        needs = rule("service", service["Service"], "write")
        if isinstance(answer := await consul.write("PUT", "/v1/catalog/register", body, needs=needs), Unknown):
            return answer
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
