"""Lists the tokens of Nomad's workloads, and learns which of them are this cluster's."""

from dataclasses import replace

from reconciler.clients.consul import Consul
from reconciler.clients.consul_tokens import list_workload_tokens
from reconciler.config.settings import Settings
from reconciler.model.entry import SIDECAR_SUFFIX
from reconciler.model.observation import NomadView, WorkloadTokens
from reconciler.model.read import Found
from reconciler.plan.kinds.tokens import own_cluster
from reconciler.state.database import Database
from reconciler.state.documents import Document
from reconciler.sweep.observe.index_cache import IndexCache
from reconciler.sweep.observe.shared_reads import ReadProblems

_NO_POLICY = "ffffffff-ffff-ffff-ffff-ffffffffffff"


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
        read = await list_workload_tokens(self._consul, policy=_NO_POLICY)  # Only for its index.
        if isinstance(read, Found):
            if (unchanged := self._unchanged.at(read.index)) is not None:
                return unchanged
            read = await list_workload_tokens(self._consul)
        if isinstance(read, Found):
            self._unchanged.keep(read.value)
            return read.value
        if self._revoke:
            problems.note(read)
        else:
            problems.warnings.append(f"could not check for leaked tokens: {read}")
        return None

    async def completed(
        self, tokens: WorkloadTokens, key: str, nomad: NomadView, problems: ReadProblems, *, remembers: bool
    ) -> WorkloadTokens:
        """Adds this Nomad's cluster ID, which is remembered under `key`, and whether ACLs may have hidden an entry."""
        cluster = self._configured
        if tokens.identities and not cluster:
            document = self._remembered.setdefault(key, Document(self._database, f"cluster-id/{key}", str))
            cluster = own_cluster(tokens.identities, nomad, document.load() or "")
            if remembers:
                document.save(cluster)
        # Before 1.11 nothing marks a list from which a `deny` rule took a service, so ask for each that matters.
        services = {token.service for token in tokens.identities if token.allocation in nomad.uncertain}
        services |= {token.service for token in tokens.logins if not nomad.is_up(token.node_id)}
        rights = [("service", name + suffix, "read") for name in sorted(services) for suffix in ("", SIDECAR_SUFFIX)]
        problems.entries_may_be_hidden |= await self._consul.allowed(rights) != Found([True] * len(rights))
        return replace(tokens, own_cluster=cluster, all_entries_seen=problems.all_entries_seen)
