"""A template of a Nomad task reads with that task's rights, and no more."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from reconciler.clients.templates.as_task import OR_TRUST_IT
from reconciler.clients.templates.query import Kind, Query
from reconciler.model.read import Fault, Unknown

JOB_VARIABLES = "nomad/jobs"


@dataclass(frozen=True)
class TaskRights:
    """An empty token is the anonymous one."""

    namespace: str
    variables: Collection[str]  # What Nomad lets the task read with no policy.
    consul: str = field(repr=False)
    nomad: str | None = field(repr=False)  # None if Nomad keeps it to itself. The daemon then reads `variables` for it.
    vault: str = field(repr=False)
    vault_namespace: str = ""

    def token_for(self, kind: Kind) -> str | None:
        """None for the daemon's."""
        return self.vault if kind.asks_vault else self.nomad if kind.asks_nomad else self.consul

    def to_send(self, query: Query) -> Query | Unknown:
        """What to ask the agent in place of the query."""
        if query.kind.asks_vault and not self.vault:
            return Unknown(Fault.DENIED, "the task has no Vault token", f"give it a vault block, {OR_TRUST_IT}")
        if self.nomad is not None or query.kind not in {Kind.NOMAD_VAR, Kind.NOMAD_VAR_LIST}:
            return query
        own = (("namespace", self.namespace),)
        if query.kind is Kind.NOMAD_VAR_LIST and query.parameters in {own, (("namespace", "*"),)}:
            return Query(Kind.NOMAD_VAR_LIST, JOB_VARIABLES, own)
        if query.parameters == own and query.name in self.variables:
            return query
        fix = f"if a policy grants it more, add identity {{ file = true }} to the task; {OR_TRUST_IT}"
        return Unknown(Fault.DENIED, f"the task may read only its own variables under {JOB_VARIABLES}", fix)

    def visible(self, query: Query, answer: Any) -> Any:
        """The part of the answer that the task would get."""
        if self.nomad is None and query.kind is Kind.NOMAD_VAR_LIST and isinstance(answer, list):
            return [row for row in answer if row["Path"] in self.variables and row["Path"].startswith(query.name)]
        return answer
