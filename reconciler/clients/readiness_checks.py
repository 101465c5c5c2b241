"""Adds and removes the checks that keep traffic off a task that is not running."""

import hashlib
from collections.abc import Iterable, Set

from reconciler.clients.consul import SERVICE_READ, Consul, rule
from reconciler.clients.consul_agent import deregister_check
from reconciler.clients.consul_requests import check_request
from reconciler.clients.consul_transactions import delete_listed_check, transact
from reconciler.clients.http.rate_limits import for_each
from reconciler.model.entry import Entry, HealthCheck
from reconciler.model.read import Absent, Found, FoundOrUnknown, Unknown
from reconciler.model.traffic import READINESS_CHECK

_NAME = "Task has started"
_NOTES = "Added by consul-reconciler while the task is not running. It passes once the port accepts connections."


def is_readiness(check: HealthCheck) -> bool:
    return check.check_id.startswith(READINESS_CHECK)


def readiness_check_id(entry: Entry) -> str:
    """A digest, since the agent's API cannot name every ID."""
    return READINESS_CHECK + hashlib.sha256(entry.id.encode(errors="replace")).hexdigest()[:40]


async def checks_on_agent(consul: Consul) -> FoundOrUnknown[list[HealthCheck]]:
    read = await consul.get("/v1/agent/checks", dict[str, HealthCheck], needs=SERVICE_READ)
    return Found(list(read.value.values())) if isinstance(read, Found) else read


async def add_readiness_check(consul: Consul, entry: Entry) -> Unknown | Absent | None:
    """The agent runs the check, so it passes with no daemon. Absent if the service has gone meanwhile."""
    probe = {"ServiceID": entry.id, "TCP": str(entry.address), "Interval": "1s", "Timeout": "1s"}
    request = check_request(_NAME, probe, status="critical", notes=_NOTES) | {"ID": readiness_check_id(entry)}
    needs = rule("service", entry.service, "write")
    failure = await consul.write("PUT", "/v1/agent/check/register", request, needs=needs)
    if failure and isinstance(gone := await consul.agent_service(entry.id), Absent):
        return gone
    return failure


async def clear_readiness_checks(consul: Consul, node: str, keep: Set[str] = frozenset()) -> Unknown | None:
    """Removes them from the agent and the catalog, but for the IDs in `keep`. Returns the first failure."""

    def unwanted(checks: Iterable[HealthCheck]) -> dict[str, HealthCheck]:
        return {check.check_id: check for check in checks if is_readiness(check) and check.check_id not in keep}

    if isinstance(held := await checks_on_agent(consul), Unknown):
        return held
    checks = unwanted(held.value)
    answers = await for_each(checks, lambda key: deregister_check(consul, key, checks[key].service_name))
    if any(answers.values()):  # A check may have gone with its service, which each release of Consul says differently.
        if isinstance(held := await checks_on_agent(consul), Unknown):
            return held
        checks = unwanted(held.value)
    refused = [failure for key, failure in answers.items() if failure and key in checks]

    # The agent tells the catalog with the token that added the check. If that is revoked, the check stays critical.
    if isinstance(listed := await consul.node_checks(node), Unknown):
        return listed
    for check in unwanted(listed.value).values():
        if failure := await transact(consul, [delete_listed_check(check)], None):
            refused.append(failure if isinstance(failure, Unknown) else failure[0])
    return next(iter(refused), None)
