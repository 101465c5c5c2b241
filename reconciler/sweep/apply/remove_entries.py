"""Removes entries and verifies that they are gone. One entry's failure never stops the others."""

import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from reconciler.clients.consul import TRANSACTION_SIZE, Consul
from reconciler.clients.http.rate_limits import CONNECTIONS, for_each
from reconciler.model.entry import Entry, Layer
from reconciler.model.finding import Finding, Outcome
from reconciler.model.mode import HeldLock
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.plan.result import Removal
from reconciler.state.journal import Checks, Journal
from reconciler.sweep.apply.client_guard import RESTS_ON_NO_CLIENT, ClientGuard
from reconciler.sweep.apply.read_checks import read_checks
from reconciler.sweep.apply.transactions import delete, may_exist
from reconciler.sweep.progress import Progress

log = logging.getLogger(__name__)

# The longest that removals wait for their checks to be read. Without them they go on all the same.
_CHECKS_WAIT, _CHECKS_WAIT_EACH = 0.5, 0.0002

_STILL_THERE = Unknown(Fault.BAD_ANSWER, "the catalog still has it", "the next pass checks it again")


async def remove(
    consul: Consul,
    journal: Journal,
    removals: Sequence[Removal],
    held_lock: HeldLock | None = None,
    progress: Progress | None = None,
    guard: ClientGuard | None = None,
    checks: Checks | None = None,
) -> list[Finding]:
    """Returns the findings with their outcomes. An entry counts as removed once the catalog no longer has it."""
    findings = [removal.finding for removal in removals]

    async def deregister(removal: Removal) -> FoundOrUnknown[None]:
        if guard is None or removal.finding.reason not in RESTS_ON_NO_CLIENT:
            return await consul.deregister(removal)
        async with guard.one_at_a_time:
            return await guard.objection() or await consul.deregister(removal)

    if checks is None:
        seconds = _CHECKS_WAIT + _CHECKS_WAIT_EACH * len(removals)
        checks = await read_checks(consul, [removal.entry for removal in removals], seconds)
    journal.begin(findings, checks)
    by_key = {removal.entry.key: removal for removal in removals}
    failures, refused = await _apply(consul, by_key, deregister, held_lock, progress or Progress())
    results = []
    for finding in findings:
        assert finding.entry is not None
        if failure := failures.get(finding.entry.key):
            results.append(finding.ended(Outcome.FAILED, str(failure)))
            continue
        results.append(finding.ended(Outcome.REMOVED))
        if log.isEnabledFor(logging.INFO):
            fields = {"node": finding.node, "id": finding.id, "reason": finding.reason, "detail": finding.detail}
            log.info("service deregistered", extra={**fields, "registration": finding.entry.registration.whole})
    # An entry whose delete was refused may have been gone already when its checks were read.
    journal.finish(results, checks_in_doubt={key for key in refused if not checks.get(key)})
    return results


async def _apply(
    consul: Consul,
    removals: Mapping[str, Removal],
    deregister: Callable[[Removal], Awaitable[FoundOrUnknown[None]]],
    held_lock: HeldLock | None,
    progress: Progress,
) -> tuple[dict[str, Unknown], Collection[str]]:
    """Removes the entries from the agent and then the catalog.

    Returns the failures by entry key, and the keys whose deletes the catalog refused. One of those that is gone anyway
    is no failure.
    """
    failures: dict[str, Unknown] = {}
    refused: dict[str, Unknown] = {}
    entries = [removal.entry for removal in removals.values()]
    held = [entry for entry in entries if Layer.AGENT in entry.layers]
    for wave in _sidecars_first(held):
        answers = await for_each((entry.key for entry in wave), lambda key: deregister(removals[key]))
        failures |= {key: answer for key, answer in answers.items() if isinstance(answer, Unknown)}

    # A catalog delete is undone while the agent holds the entry.
    left = [entry for entry in entries if entry.key not in failures]
    if held:  # The agent has told the catalog itself, unless its token for the service is gone.
        present = await _in_catalog(consul, left, progress)
        left = [entry for entry in left if entry.key in present]
    for wave in _sidecars_first([entry for entry in left if Layer.CATALOG in entry.layers]):
        refused |= await _delete(consul, [removals[entry.key] for entry in wave], held_lock, progress)
    for key, cause in (await _in_catalog(consul, left, progress)).items():
        failures[key] = refused.get(key, cause)
    # A token that is refused a write may have lost its read rights too, and then the catalog only looks clean.
    failures |= {key: cause for key, cause in refused.items() if cause.fault in {Fault.DENIED, Fault.TOKEN}}
    return failures, refused.keys()


def _sidecars_first(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """If the pass is cut short, Nomad can still find a parent, and never a sidecar without one."""
    sidecars = [entry for entry in entries if entry.parent_service is not None]
    return sidecars, [entry for entry in entries if entry.parent_service is None]


async def _delete(
    consul: Consul, removals: list[Removal], held_lock: HeldLock | None, progress: Progress
) -> dict[str, Unknown]:
    size = TRANSACTION_SIZE - bool(held_lock)
    answers = await progress.for_each(
        "Sending transactions",
        range(0, len(removals), size),
        lambda at: delete(consul, removals[at : at + size], held_lock),
    )
    refused: dict[str, Unknown] = {}
    for at, answer in answers.items():
        refused |= {r.entry.key: answer for r in removals[at : at + size]} if isinstance(answer, Unknown) else answer
    return refused


async def _in_catalog(consul: Consul, entries: list[Entry], progress: Progress) -> dict[str, Unknown]:
    """Returns why each entry is not known to be gone, by entry key."""

    async def ids_on(node: str) -> set[str] | Unknown:
        read = await consul.node_services(node)
        if isinstance(read, Found):
            return set(read.value)
        if isinstance(read, Unknown):
            return Unknown(read.fault, f"it could not be verified: {read.cause}", read.fix, read.source)
        return Unknown(Fault.BAD_ANSWER, "it could not be verified: the catalog does not show the node")

    if len({entry.node for entry in entries}) > CONNECTIONS:
        entries = await _not_confirmed_gone(consul, entries, progress)
    catalog = await progress.for_each("Verifying nodes", {entry.node for entry in entries}, ids_on)
    present = {}
    for entry in entries:
        ids = catalog[entry.node]
        if isinstance(ids, Unknown) or entry.id in ids:
            present[entry.key] = ids if isinstance(ids, Unknown) else _STILL_THERE
    return present


async def _not_confirmed_gone(consul: Consul, entries: list[Entry], progress: Progress) -> list[Entry]:
    answers = await progress.for_each(
        "Verifying transactions",
        range(0, len(entries), TRANSACTION_SIZE),
        lambda at: may_exist(consul, entries[at : at + TRANSACTION_SIZE]),
    )
    left = (entries[at : at + TRANSACTION_SIZE] if isinstance(a, Unknown) else a for at, a in answers.items())
    return [entry for batch in left for entry in batch]
