"""Revokes leaked tokens, and verifies that they are gone."""

import logging
from collections.abc import Sequence

from reconciler.clients.api import segment
from reconciler.clients.consul import ACL_WRITE, Consul
from reconciler.clients.consul_locks import check_lock_is_held
from reconciler.clients.http.transport import Response
from reconciler.model.finding import Finding, Outcome
from reconciler.model.mode import HeldLock
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.plan.result import Removal
from reconciler.state.journal import Journal
from reconciler.sweep.observe.tokens import list_identity_tokens
from reconciler.sweep.progress import Progress

log = logging.getLogger(__name__)


async def revoke(
    consul: Consul, journal: Journal, removals: Sequence[Removal], held_lock: HeldLock | None, progress: Progress
) -> list[Finding]:
    """Returns the findings with their outcomes. A token counts as revoked once it is not listed."""
    leaked = {removal.finding.id: removal for removal in removals}
    journal.begin([removal.finding for removal in removals])
    answers = await progress.for_each("Revoking tokens", leaked, lambda key: _delete(consul, leaked[key], held_lock))
    after = await list_identity_tokens(consul)
    left = {token.accessor for kind in after.value for token in kind} if isinstance(after, Found) else leaked.keys()
    still_there = after if isinstance(after, Unknown) else Unknown(Fault.BAD_ANSWER, "Consul still lists it")
    results = []
    for accessor, removal in leaked.items():
        finding, answer = removal.finding, answers[accessor]
        if isinstance(answer, Unknown) or accessor in left:
            results.append(finding.ended(Outcome.FAILED, str(answer if isinstance(answer, Unknown) else still_there)))
            continue
        results.append(finding.ended(Outcome.REMOVED))
        log.info("token revoked", extra={"accessor": accessor, "service": finding.service, "detail": finding.detail})
    journal.finish(results)
    return results


async def _delete(consul: Consul, removal: Removal, held_lock: HeldLock | None) -> FoundOrUnknown[None]:
    # A transaction cannot delete a token, so the lock is checked just before.
    if held_lock and isinstance(held := await check_lock_is_held(consul, held_lock), Unknown):
        return held
    path = f"/v1/acl/token/{segment(removal.finding.id)}"
    answer = await consul.send("DELETE", path)
    if isinstance(answer, Response) and answer.status in {200, 404}:  # Nomad may have got there first.
        return Found(None)
    return consul.failure(answer, path, ACL_WRITE)
