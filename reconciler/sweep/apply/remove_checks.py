"""Deletes checks from the catalog, and verifies that they are gone."""

from collections.abc import Sequence

from reconciler.clients.consul import Consul
from reconciler.clients.http.rate_limits import for_each
from reconciler.model.entry import HealthCheck
from reconciler.model.finding import Finding
from reconciler.model.mode import HeldLock
from reconciler.model.read import Fault, FoundOrUnknown, Unknown
from reconciler.plan.result import Removal
from reconciler.state.journal import Journal
from reconciler.sweep.apply.outcomes import finish
from reconciler.sweep.apply.transactions import delete_check


async def remove_checks(
    consul: Consul, journal: Journal, removals: Sequence[Removal], held_lock: HeldLock | None = None
) -> list[Finding]:
    """Returns the findings with their outcomes. A check counts as removed once the catalog no longer has it."""
    findings = [removal.finding for removal in removals]
    journal.begin(findings)
    refusals = [await delete_check(consul, removal, held_lock) for removal in removals]
    catalog = await for_each({finding.node for finding in findings}, consul.node_checks)
    tried = ((f, _failure(f, refusal, catalog[f.node])) for f, refusal in zip(findings, refusals, strict=True))
    return finish(journal, tried, "check deregistered")


def _failure(finding: Finding, refusal: Unknown | None, left: FoundOrUnknown[list[HealthCheck]]) -> str:
    # A token that is refused a write may have lost its read rights too, and then the catalog only looks clean.
    if refusal and refusal.fault in {Fault.DENIED, Fault.TOKEN}:
        return str(refusal)
    if isinstance(left, Unknown):
        return str(refusal or f"it could not be verified: {left}")
    if any(check.check_id == finding.id for check in left.value):
        return str(refusal or "the catalog still has it; the next pass checks it again")
    return ""
