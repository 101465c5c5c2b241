"""Changes the catalog. /v1/catalog/deregister is never called: with an empty ID it deletes the node."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from reconciler.clients.consul import FROM_THE_LEADER, NODE_WRITE, Consul, rule
from reconciler.clients.http.transport import Response
from reconciler.model.entry import MARK_KEY, Entry, HealthCheck, Mark
from reconciler.model.mode import HeldLock
from reconciler.model.payload import Payload
from reconciler.model.read import Fault, Found, Unknown
from reconciler.plan.result import Removal

_PATH = "/v1/txn"


class Operation(NamedTuple):
    body: dict[str, Any]
    needs: str


class _TransactionError(Payload):
    op_index: int
    what: str


class _Rollback(Payload):
    errors: list[_TransactionError]


async def transact(
    consul: Consul, operations: Sequence[Operation], held_lock: HeldLock | None
) -> dict[int, Unknown] | Unknown:
    """Returns the refusals by position, any one of which rolls all back, or the failure of the whole request."""
    guards = []
    if held_lock:
        guards.append({"KV": {"Verb": "check-session", "Key": held_lock.key, "Session": held_lock.session}})
    answer = await consul.send("PUT", _PATH, body=[*guards, *(operation.body for operation in operations)])
    if isinstance(answer, Response) and answer.status == 200:
        return {}
    errors = _errors(consul, answer)
    if held_lock and 0 in errors:
        cause = f"the lock {held_lock.key} is no longer held ({errors[0]})"
        return Unknown(Fault.DENIED, cause, "its new holder takes over", consul.source)
    refused = {
        at: _refusal(consul, operation.needs, errors[at + len(guards)])
        for at, operation in enumerate(operations)
        if at + len(guards) in errors
    }
    return refused or consul.failure(answer, _PATH, operations[0].needs)


def delete_entry(removal: Removal) -> Operation:
    entry = removal.entry
    service = {"ID": entry.id, "Service": entry.service, "ModifyIndex": entry.catalog_index}
    return _unless_changed("Service", rule("service", entry.service, "write"), Node=entry.node, Service=service)


def delete_check(removal: Removal) -> Operation:
    return _delete_check(removal.finding.registration)


def delete_listed_check(check: HealthCheck) -> Operation:
    """For a readiness check, which is the daemon's own and needs no proof."""
    return _delete_check(msgspec.to_builtins(check))


def _delete_check(check: Mapping[str, Any]) -> Operation:
    # Consul takes the service's name for the ACL test from the request.
    named = {name: check[name] for name in ("Node", "CheckID", "ServiceID", "ServiceName", "ModifyIndex")}
    owner = ("service", check["ServiceName"]) if check["ServiceID"] else ("node", check["Node"])
    return _unless_changed("Check", rule(*owner, "write"), Check=named)


def delete_node(removal: Removal) -> list[Operation]:
    """Fails if the host has been back: `cas` needs the check's index, or with 0 its absence. It goes with its node."""
    name, index = removal.finding.node, removal.finding.registration["DeadSince"]
    check = {"Node": name, "CheckID": "serfHealth", "Status": "critical", "ModifyIndex": index}
    bodies = {"Check": {"Verb": "cas", "Check": check}}, {"Node": {"Verb": "delete", "Node": {"Node": name}}}
    return [Operation(body, NODE_WRITE) for body in bodies]


def mark_entry(entry: Entry, mark: Mark) -> Operation:
    service = entry.registration.whole
    service["Meta"] = (service.get("Meta") or {}) | {MARK_KEY: str(mark)}
    body = {"Service": {"Verb": "cas", "Node": entry.node, "Service": service}}
    return Operation(body, rule("service", entry.service, "write"))


async def may_exist(consul: Consul, entries: Sequence[Entry]) -> list[Entry]:
    """A transaction names the entries that are missing, which saves reading each node."""
    gets = [
        {"Service": {"Verb": "get", "Node": e.node, "Service": {"ID": e.id, "Service": e.service}}} for e in entries
    ]
    errors = _errors(consul, await consul.send("PUT", _PATH, FROM_THE_LEADER, gets))
    return [entry for number, entry in enumerate(entries) if not errors.get(number, "").endswith("doesn't exist")]


def _unless_changed(kind: str, needs: str, **fields: object) -> Operation:
    return Operation({kind: {"Verb": "delete-cas", **fields}}, needs)


def _errors(consul: Consul, answer: Response | Unknown) -> dict[int, str]:
    if isinstance(answer, Unknown) or answer.status != 409:
        return {}
    read = consul.decode(Response(200, answer.headers, answer.body), _PATH, _Rollback, "")
    return {error.op_index: error.what for error in read.value.errors} if isinstance(read, Found) else {}


def _refusal(consul: Consul, needs: str, what: str) -> Unknown:
    if "Permission denied" in what:
        return consul.denied(needs)
    cause = "it has changed meanwhile" if "index is stale" in what else f"Consul refused: {what}"
    return Unknown(Fault.BAD_ANSWER, cause, "the next pass checks it again", consul.source)
