"""Revokes leaked tokens."""

from collections.abc import Sequence

from reconciler.clients.consul_tokens import delete_token, list_workload_tokens
from reconciler.model.read import Unknown
from reconciler.plan.result import Removal
from reconciler.sweep.apply.applier import STILL_THERE, Failures, Remover, unverified


class TokenRemover(Remover):
    async def delete(self, removals: Sequence[Removal]) -> Failures:
        return await self.each("Revoking tokens", removals, self._revoke)

    async def _revoke(self, removal: Removal) -> Unknown | None:
        return await self.lock_lost() or await delete_token(self.consul, removal)

    async def still_there(self, removals: Sequence[Removal]) -> Failures:
        if isinstance(read := await list_workload_tokens(self.consul), Unknown):
            return {removal.finding.key: unverified(read) for removal in removals}
        listed = {token.accessor for token in read.value.identities} | {token.accessor for token in read.value.logins}
        return {removal.finding.key: STILL_THERE for removal in removals if removal.finding.id in listed}
