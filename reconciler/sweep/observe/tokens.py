"""Lists the tokens of Nomad's workloads, and learns which of them are this cluster's."""

from typing import NamedTuple

from reconciler.clients.api import acls_are_off
from reconciler.clients.consul import ACL_WRITE, FROM_THE_LEADER, Consul
from reconciler.clients.http.transport import Response
from reconciler.config.settings import Settings
from reconciler.model.entry import SIDECAR_SUFFIX
from reconciler.model.observation import IdentityToken, LoginToken, NomadView, Observation
from reconciler.model.read import Found, FoundOrUnknown
from reconciler.plan.leftovers.tokens import ListedToken, identity_tokens, login_tokens, own_cluster
from reconciler.state.database import Database
from reconciler.state.documents import Document
from reconciler.sweep.observe.index_cache import IndexCache
from reconciler.sweep.observe.shared_reads import ReadProblems

_NO_POLICY = "ffffffff-ffff-ffff-ffff-ffffffffffff"


class WorkloadTokens(NamedTuple):
    identities: list[IdentityToken]
    logins: list[LoginToken]


class TokenReader:
    def __init__(self, consul: Consul, database: Database, settings: Settings) -> None:
        self._consul, self._database = consul, database
        self._revoke, self._configured = settings.revoke_tokens, settings.cluster.nomad_cluster_id
        self._remembered: dict[str, Document[str]] = {}
        self._unchanged: IndexCache[WorkloadTokens] = IndexCache(consul)

    async def read(self, problems: ReadProblems) -> WorkloadTokens | None:
        """Returns None if the tokens were not listed. That is a failure only with --revoke-tokens."""
        # Asked first, because each refusal is an error in the agent's log.
        if not self._revoke and await self._consul.allowed([("acl", "", "read")]) != Found([True]):
            return None
        read = await list_identity_tokens(self._consul, policy=_NO_POLICY)  # Only for its index.
        if isinstance(read, Found):
            if (unchanged := self._unchanged.at(read.index)) is not None:
                return unchanged
            read = await list_identity_tokens(self._consul)
        if isinstance(read, Found):
            self._unchanged.keep(read.value)
            return read.value
        if self._revoke:
            problems.note(read)
        else:
            problems.warnings.append(f"could not check for leaked tokens: {read}")
        return None

    async def check_rights(self, tokens: WorkloadTokens, nomad: NomadView, problems: ReadProblems) -> None:
        """Before 1.11 nothing marks a list from which a `deny` rule took a service, so ask for each that matters."""
        services = {token.service for token in tokens.identities if token.allocation in nomad.uncertain}
        services |= {token.service for token in tokens.logins if not nomad.is_up(token.node_id)}
        rights = [("service", name + suffix, "read") for name in sorted(services) for suffix in ("", SIDECAR_SUFFIX)]
        problems.entries_may_be_hidden |= await self._consul.allowed(rights) != Found([True] * len(rights))

    def own_cluster(
        self, document_key: str, tokens: list[IdentityToken], observation: Observation, remembers: bool
    ) -> str:
        """Returns this Nomad's cluster ID, or "" if it is not known."""
        if self._configured or not tokens:
            return self._configured
        if document_key not in self._remembered:
            self._remembered[document_key] = Document(self._database, f"cluster-id/{document_key}", str)
        document = self._remembered[document_key]
        cluster = own_cluster(tokens, observation.nomad, document.load() or "")
        if remembers:
            document.save(cluster)
        return cluster


async def list_identity_tokens(consul: Consul, **query: str) -> FoundOrUnknown[WorkloadTokens]:
    path = "/v1/acl/tokens"
    answer = await consul.send("GET", path, FROM_THE_LEADER | query, timeout=30)
    if acls_are_off(answer):
        return Found(WorkloadTokens([], []))
    if isinstance(answer, Response) and answer.status == 200 and answer.body.strip() == b"null":
        return Found(WorkloadTokens([], []), consul.index(answer))
    read = consul.decode(answer, path, list[ListedToken], ACL_WRITE)
    if not isinstance(read, Found):
        return read
    return Found(WorkloadTokens(identity_tokens(read.value), login_tokens(read.value)), read.index)
