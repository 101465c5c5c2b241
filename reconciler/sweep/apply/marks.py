"""Writes marks to the catalog. `plan.marks` says what they are for."""

import logging
from collections.abc import Sequence

from reconciler.clients.consul import TRANSACTION_SIZE, Consul
from reconciler.clients.consul_transactions import mark_entry, transact
from reconciler.model.entry import Entry, Mark
from reconciler.model.mode import HeldLock
from reconciler.model.read import Fault, Unknown
from reconciler.plan.result import Marking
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
    """One refused operation rolls all back, so the others are sent again without it."""
    failures: list[Unknown] = []
    while entries:
        marked = [*entries, control] if control else entries
        operations = [mark_entry(entry, Mark(entry.catalog_index, control.id if control else "")) for entry in marked]
        if isinstance(refused := await transact(consul, operations, held_lock), Unknown):
            return [*failures, refused]
        if not refused:
            log.info("entries marked", extra={"node": entries[0].node, "ids": [entry.id for entry in entries]})
            break
        if refused.pop(len(entries), None):
            control = None
        failures += [refusal for refusal in refused.values() if refusal.fault is Fault.DENIED]
        entries = [entry for at, entry in enumerate(entries) if at not in refused]
    return failures
