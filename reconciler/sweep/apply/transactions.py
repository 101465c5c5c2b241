"""Deletes from the catalog. /v1/catalog/deregister is never called: with an empty ID it deletes the node."""

from collections.abc import Sequence
from typing import Any

from reconciler.clients.consul import FROM_THE_LEADER, Consul, rule
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.http.transport import Response
from reconciler.model.entry import Entry, HealthCheck
from reconciler.model.finding import Reason
from reconciler.model.mode import HeldLock
from reconciler.model.payload import Payload
from reconciler.model.read import Fault, Found, Unknown
from reconciler.plan.result import Removal

_HOST_RETURNED = Unknown(Fault.BAD_ANSWER, "its host has returned meanwhile", "the next pass checks it again")


class _TransactionError(Payload):
    op_index: int
    what: str


class _Rollback(Payload):
    errors: list[_TransactionError]


def lock_guard(held_lock: HeldLock | None) -> list[dict[str, Any]]:
    """The operation that fails a transaction once the lock is lost, if there is a lock."""
    return [{"KV": {"Verb": "check-session", "Key": held_lock.key, "Session": held_lock.session}}] if held_lock else []


async def delete(consul: Consul, removals: Sequence[Removal], held_lock: HeldLock | None) -> dict[str, Unknown]:
    """Deletes each entry, unless it changed after it was read. Returns the failures by entry key."""
    guards = lock_guard(held_lock)
    failures: dict[str, Unknown] = {}
    while True:
        failures |= await _on_returned_hosts(consul, [r for r in removals if r.entry.key not in failures])
        if not (left := [removal.entry for removal in removals if removal.entry.key not in failures]):
            return failures
        answer = await consul.send("PUT", "/v1/txn", body=[*guards, *map(_delete_cas, left)])
        if isinstance(answer, Response) and answer.status == 200:
            return failures
        # One refused operation rolls all back, so the others are sent again without it.
        refused = refusals(consul, answer)
        if held_lock and 0 in refused:
            return failures | {entry.key: lock_lost(consul, held_lock, refused[0]) for entry in left}
        named = {
            entry.key: refusal(consul, rule("service", entry.service, "write"), refused[number])
            for number, entry in enumerate(left, len(guards))
            if number in refused
        }
        needs = 'service_prefix "" { policy = "write" }'
        failures |= named or {entry.key: consul.failure(answer, "/v1/txn", needs) for entry in left}


async def delete_check(consul: Consul, removal: Removal, held_lock: HeldLock | None) -> Unknown | None:
    """Deletes the check, unless it changed after it was read. Returns the failure."""
    check, guards = HealthCheck.model_validate(removal.finding.record), lock_guard(held_lock)
    # Consul takes the service's name for the ACL test from the request.
    named = check.model_dump(by_alias=True, include={"node", "check_id", "service_id", "service_name", "modify_index"})
    answer = await consul.send("PUT", "/v1/txn", body=[*guards, _unless_changed("Check", Check=named)])
    if isinstance(answer, Response) and answer.status == 200:
        return None
    needs = rule("service", check.service_name, "write") if check.service_id else rule("node", check.node, "write")
    refused = refusals(consul, answer)
    if held_lock and 0 in refused:
        return lock_lost(consul, held_lock, refused[0])
    what = refused.get(len(guards))
    return refusal(consul, needs, what) if what else consul.failure(answer, "/v1/txn", needs)


async def may_exist(consul: Consul, entries: Sequence[Entry]) -> list[Entry]:
    """A transaction names the entries that are missing, which saves reading each node."""
    gets = [
        {"Service": {"Verb": "get", "Node": e.node, "Service": {"ID": e.id, "Service": e.service}}} for e in entries
    ]
    refused = refusals(consul, await consul.send("PUT", "/v1/txn", FROM_THE_LEADER, gets))
    return [entry for number, entry in enumerate(entries) if not refused.get(number, "").endswith("doesn't exist")]


async def _on_returned_hosts(consul: Consul, removals: Sequence[Removal]) -> dict[str, Unknown]:
    """A transaction cannot test a check, so each dead host is looked up again just before one is sent."""
    dead = [removal.entry for removal in removals if removal.finding.reason is Reason.HOST_DEAD]
    reads = await for_each({entry.node for entry in dead}, consul.serf_health)
    return {
        entry.key: read if isinstance(read, Unknown) else _HOST_RETURNED
        for entry in dead
        if isinstance(read := reads[entry.node], Unknown) or read.value not in {"critical", ""}
    }


def lock_lost(consul: Consul, held_lock: HeldLock, what: str) -> Unknown:
    cause = f"the lock {held_lock.key} is no longer held ({what})"
    return Unknown(Fault.DENIED, cause, "its new holder takes over", consul.source)


def _delete_cas(entry: Entry) -> dict[str, Any]:
    service = {"ID": entry.id, "Service": entry.service, "ModifyIndex": entry.catalog_index}
    return _unless_changed("Service", Node=entry.node, Service=service)


def _unless_changed(kind: str, **fields: object) -> dict[str, Any]:
    return {kind: {"Verb": "delete-cas", **fields}}


def refusals(consul: Consul, answer: Response | Unknown) -> dict[int, str]:
    if isinstance(answer, Unknown) or answer.status != 409:
        return {}
    read = consul.decode(Response(200, answer.headers, answer.body), "/v1/txn", _Rollback, "")
    return {error.op_index: error.what for error in read.value.errors} if isinstance(read, Found) else {}


def refusal(consul: Consul, needs: str, what: str) -> Unknown:
    if "Permission denied" in what:
        return consul.denied(needs)
    cause = "it changed after it was read" if "index is stale" in what else f"Consul refused: {what}"
    return Unknown(Fault.BAD_ANSWER, cause, "the next pass checks it again", consul.source)
