"""Listing Nomad's service identity tokens, and revoking those that have leaked."""

import logging
from collections.abc import Sequence

from reconciler.clients.api import acls_are_off, segment
from reconciler.clients.consul import ACL_WRITE, FROM_THE_LEADER, Consul, Fence
from reconciler.clients.consul_locks import check_fence
from reconciler.clients.transport import Answer
from reconciler.config.settings import Settings
from reconciler.core.finding import Finding, Outcome, Verdict
from reconciler.core.observation import Observation
from reconciler.core.read import Fault, Found, Listing, Unknown
from reconciler.core.tokens import ConsulToken, IdentityToken, identity_tokens, own_cluster
from reconciler.state.database import Database
from reconciler.state.documents import Document
from reconciler.state.journal import Journal
from reconciler.sweep.progress import Progress
from reconciler.sweep.reuse import Reusable
from reconciler.sweep.sight import Gaps

log = logging.getLogger(__name__)

_NO_POLICY = "ffffffff-ffff-ffff-ffff-ffffffffffff"


class Tokens:
    def __init__(self, consul: Consul, database: Database, settings: Settings) -> None:
        self._consul, self._database = consul, database
        self._revoke, self._configured = settings.revoke_tokens, settings.cluster.nomad_cluster_id
        self._remembered: dict[str, Document[str]] = {}
        self._unchanged: Reusable[list[IdentityToken]] = Reusable(consul)

    async def read(self, gaps: Gaps) -> list[IdentityToken] | None:
        """None if they were not listed. That is a fault only when they are to be revoked."""
        # Asked first, because each refusal is an error in the agent's log.
        if not self._revoke and await self._consul.allowed([("acl", "", "read")]) != Found([True]):
            return None
        read = await self._list(policy=_NO_POLICY)  # Only for its index.
        if isinstance(read, Found):
            if (unchanged := self._unchanged.at(read.index)) is not None:
                return unchanged
            read = await self._list()
        if isinstance(read, Found):
            self._unchanged.keep(read.value)
            return read.value
        if self._revoke:
            gaps.note(read)
        else:
            gaps.warnings.append(f"leaked tokens were not looked for: {read}")
        return None

    def own_cluster(self, subject: str, tokens: list[IdentityToken], observation: Observation, remembers: bool) -> str:
        """This Nomad's cluster ID, or nothing if it is not known."""
        if self._configured or not tokens:
            return self._configured
        if subject not in self._remembered:
            self._remembered[subject] = Document(self._database, f"cluster-id/{subject}", str)
        document = self._remembered[subject]
        cluster = own_cluster(tokens, observation.nomad, document.load() or "")
        if remembers:
            document.save(cluster)
        return cluster

    async def revoke(self, findings: Sequence[Finding], fence: Fence | None, progress: Progress) -> list[Finding]:
        """The same findings, the leaked ones with their outcome. A token counts as revoked once it is not listed."""
        leaked = {finding.id: finding for finding in findings if finding.verdict is Verdict.REMOVE}
        if not (leaked and self._revoke):
            return list(findings)
        journal = Journal(self._database)
        journal.begin(list(leaked.values()))
        answers = await progress.for_each("Revoking tokens", leaked, lambda accessor: self._delete(accessor, fence))
        after = await self._list()
        left = {token.accessor for token in after.value} if isinstance(after, Found) else leaked.keys()
        still_there = after if isinstance(after, Unknown) else Unknown(Fault.BAD_ANSWER, "Consul still lists it")
        for accessor, answer in answers.items():
            finding = leaked[accessor]
            if isinstance(answer, Unknown) or accessor in left:
                leaked[accessor] = finding.ended(
                    Outcome.FAILED, str(answer if isinstance(answer, Unknown) else still_there)
                )
            else:
                leaked[accessor] = finding.ended(Outcome.REMOVED)
                log.info(
                    "token revoked", extra={"accessor": accessor, "service": finding.service, "detail": finding.detail}
                )
        journal.finish(list(leaked.values()))
        return [leaked.get(finding.id, finding) for finding in findings]

    async def _list(self, **query: str) -> Listing[list[IdentityToken]]:
        path = "/v1/acl/tokens"
        answer = await self._consul.send("GET", path, FROM_THE_LEADER | query, timeout=30)
        if acls_are_off(answer):
            return Found([])
        if isinstance(answer, Answer) and answer.status == 200 and answer.body.strip() == b"null":
            return Found([], self._consul.index(answer))
        read = self._consul.decode(answer, path, list[ConsulToken], ACL_WRITE)
        return Found(identity_tokens(read.value), read.index) if isinstance(read, Found) else read

    async def _delete(self, accessor: str, fence: Fence | None) -> Listing[None]:
        # A transaction cannot delete a token, so the lock is checked just before.
        if fence and isinstance(held := await check_fence(self._consul, fence), Unknown):
            return held
        path = f"/v1/acl/token/{segment(accessor)}"
        answer = await self._consul.send("DELETE", path)
        if isinstance(answer, Answer) and answer.status in {200, 404}:  # Nomad may have got there first.
            return Found(None)
        return self._consul.failure(answer, path, ACL_WRITE)
