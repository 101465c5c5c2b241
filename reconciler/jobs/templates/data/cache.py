"""Caches everything that templates read, and wakes a template when its data changes."""

import asyncio
from collections.abc import Collection
from typing import Any, NamedTuple

from reconciler.clients.agents import Agents
from reconciler.clients.http.transport import Transport
from reconciler.clients.templates import reads
from reconciler.clients.templates.as_task import ConsulAsTask, NomadAsTask, VaultAsTask
from reconciler.clients.templates.query import Kind, PrivateQuery, Query
from reconciler.clients.vault import NOT_READ
from reconciler.clients.watches import Wake, Watches
from reconciler.jobs.templates.data.kept_leases import KeptLeases
from reconciler.jobs.templates.data.query_groups import FileQueries, QueryGroup, TableQueries, VaultQueries
from reconciler.jobs.templates.data.rights import TaskRights
from reconciler.model.read import Fault, Unknown


class _GroupKey(NamedTuple):
    table: reads.Table | Kind
    asks_nomad: bool = False
    token: str | None = None  # None for the daemon's.
    vault_namespace: str = ""


class QueryCache:
    """Without `following`, it reads each query once and watches nothing. `render` uses it that way."""

    def __init__(
        self,
        agents: Agents,
        following: tuple[asyncio.TaskGroup, Watches] | None = None,
        kept: KeptLeases | None = None,
        *,
        dry_run: bool = False,
    ) -> None:
        self._agents, self._following, self._kept, self._dry_run = agents, following, kept, dry_run
        self._groups: dict[_GroupKey, QueryGroup] = {}
        self._followers: dict[_GroupKey, asyncio.Task[None]] = {}
        self._subscriptions: dict[Wake, frozenset[tuple[_GroupKey, Query]]] = {}

    async def get(self, reader: Wake, queries: Collection[Query], rights: TaskRights | None = None) -> dict[Query, Any]:
        """Returns the answers. It also wakes `reader` when one changes, until `keep_only` drops that query."""
        routes = {query: self._route(query, rights) for query in queries}
        sent = {route for route in routes.values() if not isinstance(route, Unknown)}
        self._subscribe(reader, self._subscriptions.get(reader, frozenset()) | sent)
        for query in queries:
            if isinstance(query, PrivateQuery):
                self._stop_logging_paths(query)
        for key in {key for key, _ in sent}:
            await self._groups[key].fill([query for its_key, query in sent if its_key == key])
        found = {}
        for query, route in routes.items():
            answer = route if isinstance(route, Unknown) else self._groups[route[0]].answers[route[1]]
            found[query] = _without_name(query, rights.visible(query, answer) if rights else answer)
        return found

    def keep_only(self, reader: Wake, queries: Collection[Query], rights: TaskRights | None = None) -> None:
        routes = (self._route(query, rights) for query in queries)
        self._subscribe(reader, frozenset(route for route in routes if not isinstance(route, Unknown)))

    def _route(self, query: Query, rights: TaskRights | None) -> tuple[_GroupKey, Query] | Unknown:
        kind = query.kind
        if kind in {Kind.FILE, Kind.SOURCE}:
            return _GroupKey(Kind.FILE), query
        if not kind.asks_vault and not (self._agents.nomad if kind.asks_nomad else self._agents.consul):
            return _agent_disabled(query)
        if isinstance(sent := rights.to_send(query) if rights else query, Unknown):
            return sent
        token = rights.token_for(kind) if rights else None
        if kind.asks_vault:
            return _GroupKey(Kind.SECRET, token=token, vault_namespace=rights.vault_namespace if rights else ""), sent
        return _GroupKey(reads.table_of(sent), kind.asks_nomad, token), sent

    def _subscribe(self, reader: Wake, after: frozenset[tuple[_GroupKey, Query]]) -> None:
        before = self._subscriptions.pop(reader, frozenset())
        if after:
            self._subscriptions[reader] = after
        for key, query in before ^ after:
            group = self._groups.get(key) or self._start(key)
            readers = group.readers.setdefault(query, set())
            readers ^= {reader}
            if not readers:
                del group.readers[query]
                group.answers.pop(query, None)
        for key in {key for key, _ in before ^ after}:
            self._groups[key].changed()
            if not self._groups[key].readers:  # Each allocation may have a token of its own.
                del self._groups[key]
                if follower := self._followers.pop(key, None):
                    follower.cancel()

    def _start(self, key: _GroupKey) -> QueryGroup:
        tasks, watches = self._following or (None, None)
        agents = self._agents
        group: QueryGroup
        if key.table is Kind.FILE:
            group = FileQueries()
        elif isinstance(key.table, Kind):
            vault = agents.vault if key.token is None else VaultAsTask(agents.vault, key.token, key.vault_namespace)
            group = VaultQueries(vault, self._kept, dry_run=self._dry_run)
        else:
            daemons = agents.nomad if key.asks_nomad else agents.consul
            assert daemons
            as_task = NomadAsTask if key.asks_nomad else ConsulAsTask
            group = TableQueries(
                daemons if key.token is None else as_task(daemons, key.token), daemons, key.table, watches
            )
        self._groups[key] = group
        if tasks:
            self._followers[key] = tasks.create_task(group.follow(), name="template-data")
        return group

    def _stop_logging_paths(self, query: Query) -> None:
        """Its name also shows in watches and in requests that it shares with other queries."""
        agents, kind = self._agents, query.kind
        client = agents.vault if kind.asks_vault else agents.nomad if kind.asks_nomad else agents.consul
        if client and isinstance(client.transport, Transport):
            client.transport.logs_paths = False


def _without_name(query: Query, answer: Any) -> Any:
    """A cause or a fix may name what was asked for."""
    if not (isinstance(query, PrivateQuery) and isinstance(answer, Unknown)) or answer is NOT_READ:
        return answer
    cause = f"the read failed ({answer.fault}); its name is not shown, because it may come from a secret"
    return Unknown(answer.fault, cause, source=answer.source)


def _agent_disabled(query: Query) -> Unknown:
    agent = "nomad" if query.kind.asks_nomad else "consul"
    return Unknown(Fault.LOCAL, f"it needs {agent.capitalize()}", f"run without --no-{agent}, or change the template")
