"""Deletes checks from the catalog."""

from collections.abc import Sequence

from reconciler.clients.consul_transactions import delete_check, transact
from reconciler.clients.http.rate_limits import for_each
from reconciler.model.read import Unknown
from reconciler.plan.result import Removal
from reconciler.sweep.apply.applier import STILL_THERE, Failures, Remover, unverified


class CheckRemover(Remover):
    async def delete(self, removals: Sequence[Removal]) -> Failures:
        failures = {}
        for removal in removals:
            refused = await transact(self.consul, [delete_check(removal)], self.held_lock)
            failures[removal.finding.key] = refused if isinstance(refused, Unknown) else refused.get(0)
        return failures

    async def still_there(self, removals: Sequence[Removal]) -> Failures:
        catalog = await for_each({removal.finding.node for removal in removals}, self.consul.node_checks)
        left = {}
        for finding in (removal.finding for removal in removals):
            if isinstance(read := catalog[finding.node], Unknown):
                left[finding.key] = unverified(read)
            elif any(check.check_id == finding.id for check in read.value):
                left[finding.key] = STILL_THERE
        return left
