"""Writes marks to the catalog. `plan.marks` says what they are for."""

import logging
from collections.abc import Sequence
from typing import Any

from reconciler.clients.consul import TRANSACTION_SIZE, Consul, rule
from reconciler.clients.http.transport import Response
from reconciler.model.entry import MARK_KEY, Entry, Mark
from reconciler.model.mode import HeldLock
from reconciler.model.read import Fault, Unknown
from reconciler.plan.result import Marking
from reconciler.sweep.apply.transactions import lock_guard, lock_lost, refusal, refusals
from reconciler.sweep.progress import Progress

log = logging.getLogger(__name__)

_BATCH = TRANSACTION_SIZE - 2  # Beside the lock and the control.


async def mark(
    consul: Consul, markings: Sequence[Marking], held_lock: HeldLock | None, progress: Progress
) -> list[Unknown]:
    """Returns the failures. An entry that has changed since it was read is none: the next pass judges it again."""

    async def on_one_node(number: int) -> list[Unknown]:
        entries, control, failures = markings[number].entries, markings[number].control, []
        for at in range(0, len(entries), _BATCH):
            last = at + _BATCH >= len(entries)  # Erased, the control is then newer than every mark.
            failures += await _send(consul, entries[at : at + _BATCH], control if last else None, held_lock)
        return failures

    if not markings:
        return []
    answers = await progress.for_each("Marking entries", range(len(markings)), on_one_node)
    return [failure for a in answers.values() for failure in ([a] if isinstance(a, Unknown) else a)]


async def _send(
    consul: Consul, entries: Sequence[Entry], control: Entry | None, held_lock: HeldLock | None
) -> list[Unknown]:
    guards = lock_guard(held_lock)
    failures: list[Unknown] = []
    while entries:
        marked = [*entries, control] if control else entries
        operations = [_with_mark(entry, Mark(entry.catalog_index, control.id if control else "")) for entry in marked]
        answer = await consul.send("PUT", "/v1/txn", body=[*guards, *operations])
        if isinstance(answer, Response) and answer.status == 200:
            log.info("entries marked", extra={"node": entries[0].node, "ids": [entry.id for entry in entries]})
            break
        refused = refusals(consul, answer)
        if held_lock and 0 in refused:
            return [*failures, lock_lost(consul, held_lock, refused[0])]
        named = {entry.id: refused[number] for number, entry in enumerate(marked, len(guards)) if number in refused}
        if not named:
            return [*failures, consul.failure(answer, "/v1/txn", 'service_prefix "" { policy = "write" }')]
        # One refused operation rolls all back, so the others are sent again without it.
        causes = (refusal(consul, rule("service", e.service, "write"), named[e.id]) for e in entries if e.id in named)
        failures += [cause for cause in causes if cause.fault is Fault.DENIED]
        entries = [entry for entry in entries if entry.id not in named]
        control = None if control and control.id in named else control
    return failures


def _with_mark(entry: Entry, value: Mark) -> dict[str, Any]:
    service = entry.registration.whole
    service["Meta"] = (service.get("Meta") or {}) | {MARK_KEY: str(value)}
    return {"Service": {"Verb": "cas", "Node": entry.node, "Service": service}}
