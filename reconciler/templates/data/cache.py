"""Caches everything that templates read, and wakes a template when its data changes."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from reconciler.clients.agents import Agents
from reconciler.clients.api import Api
from reconciler.clients.http.rate_limits import BLOCKING, CONNECTIONS, for_each
from reconciler.clients.http.transport import Transport
from reconciler.clients.vault import Vault
from reconciler.clients.watches import Wake, Watches
from reconciler.host.waiting import woken
from reconciler.model.read import Fault, Unknown
from reconciler.templates.data import reads
from reconciler.templates.data.changed_services import with_changed_checks, with_changed_instances
from reconciler.templates.data.secret import FollowedSecret
from reconciler.templates.data.time_share import TimeShare
from reconciler.templates.data.watched_file import WatchedFile
from reconciler.templates.language.query import Kind, PrivateQuery, Query

_FILE_POLL = 0.2
_VAULT_POLL = 0.25  # Only the clock and the token file are looked at this often.
_RETRY = 2.0
_RECHECK = 30.0  # A change of the token's rights wakes no watch, so everything is read again.
_FEW = CONNECTIONS - BLOCKING  # This many services are read in one round trip, so nothing is gained by choosing.
_SLICE = 32  # Queries that are read in the background before a change gets its turn.
_HEAD_START = 0.05  # Further reads leave the processor to a template whose data has just changed.


class _QueryGroup(ABC):
    """Queries that are read together."""

    def __init__(self) -> None:
        self.readers: dict[Query, set[Wake]] = {}
        self.answers: reads.Answers = {}
        self._reading = asyncio.Lock()

    @abstractmethod
    async def fill(self, queries: Collection[Query]) -> None:
        """Returns once every query has an answer."""

    @abstractmethod
    async def follow(self) -> None: ...

    @abstractmethod
    def changed(self) -> None:
        """Called after queries were added or removed."""

    def _store(self, fresh: reads.Answers) -> None:
        for query in fresh.keys() & self.readers.keys():
            if query in self.answers and self.answers[query] != fresh[query]:
                for wake in self.readers[query]:
                    wake()
            self.answers[query] = fresh[query]


class _FileQueries(_QueryGroup):
    def __init__(self) -> None:
        super().__init__()
        self._files: dict[Query, WatchedFile] = {}

    async def fill(self, queries: Collection[Query]) -> None:
        while True:
            async with self._reading:
                await self._poll([query for query in self.readers if query not in self.answers])
            if all(query in self.answers for query in queries):
                return
            await asyncio.sleep(_FILE_POLL)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_FILE_POLL)
            async with self._reading:
                await self._poll(list(self.readers))

    def changed(self) -> None:
        self._files = {query: self._files.get(query) or WatchedFile(query.name) for query in self.readers}

    async def _poll(self, queries: list[Query]) -> None:
        if files := {query: self._files[query] for query in queries}:
            # In a thread, since a network file system can hang.
            texts = await asyncio.to_thread(lambda: {query: file.poll() for query, file in files.items()})
            self._store({q: text for q, text in texts.items() if text is not None and self._files.get(q) is files[q]})


class _VaultQueries(_QueryGroup):
    """Templates that read one path share its answer, and so its lease."""

    def __init__(self, vault: Vault) -> None:
        super().__init__()
        self._vault = vault
        self._secrets: dict[Query, FollowedSecret] = {}

    async def fill(self, queries: Collection[Query]) -> None:
        if any(query not in self.answers for query in queries):
            async with self._reading:
                await self._refresh(self.readers.keys() - self.answers.keys())

    async def follow(self) -> None:
        while True:  # It takes only queries that have an answer, so it never reads one that `fill` is reading.
            await asyncio.sleep(_VAULT_POLL)
            token = self._vault.token()
            if due := [query for query in self.answers if self._secrets[query].is_due(token)]:
                await self._refresh(due)

    def changed(self) -> None:
        self._secrets = {q: self._secrets.get(q) or FollowedSecret(self._vault, q) for q in self.readers}

    async def _refresh(self, queries: Collection[Query]) -> None:
        secrets = {query: self._secrets[query] for query in queries}
        fresh = await for_each(secrets, lambda query: secrets[query].refresh())
        self._store({query: answer for query, answer in fresh.items() if self._secrets.get(query) is secrets[query]})


class _TableQueries(_QueryGroup):
    """Reads what has probably changed at once, and whatever else may have changed in the background.

    Each read holds the lock until its answers are stored, so an older answer never replaces a newer one.
    """

    def __init__(self, api: Api, table: reads.Table, watches: Watches | None) -> None:
        super().__init__()
        self._api, self._table, self._watches = api, table, watches
        self._woken = asyncio.Event()  # Set by any topic.
        self._other_topic_changed = False  # A topic other than the checks has changed.
        self._backlog: set[Query] = set()
        self._backlog_grew = asyncio.Event()
        self._head_start_ends = 0.0

    async def fill(self, queries: Collection[Query]) -> None:
        if any(query not in self.answers for query in queries):
            async with self._reading:  # The first caller reads for all the callers that wait.
                self._store(await reads.read_all(self._api, self.readers.keys() - self.answers.keys(), {}))

    async def follow(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_backlog(), name="template-backlog")
            share = TimeShare()
            while True:
                await share.wait_for_turn()
                await self._head_start()  # One registration wakes two topics.
                moved = await woken(self._woken, _RETRY)
                async with self._reading:
                    started = time.monotonic()
                    await self._refresh(moved=moved)
                if moved:
                    share.spend(time.monotonic() - started)

    def changed(self) -> None:
        if self._watches:
            topics = reads.topics(self._api, self._table, self.readers)
            self._watches.follow(self._wake, [topic for topic in topics if topic.path != reads.CHECKS])
            self._watches.follow(self._woken.set, [topic for topic in topics if topic.path == reads.CHECKS])

    def _wake(self) -> None:
        self._other_topic_changed = True
        self._woken.set()

    async def _refresh(self, *, moved: bool) -> None:
        everything, self._other_topic_changed = self._other_topic_changed, False
        good = self._good(self.answers)
        services = {query: answer for query, answer in good.items() if query.kind is Kind.SERVICE}
        queries = set(self.answers) if moved else self.answers.keys() - good.keys()
        if moved and not (everything and len(services) <= _FEW):
            by_checks, by_instances = await asyncio.gather(
                with_changed_checks(self._api, self._table, services),
                with_changed_instances(self._api, self._table, services if everything else {}),
            )
            queries -= services.keys() - by_checks - by_instances
        fresh = await reads.read_all(self._api, queries, good)
        self._store(fresh)
        if any(query in good and answer != good[query] for query, answer in fresh.items()):
            self._head_start_ends = time.monotonic() + _HEAD_START
        if everything and (unread := services.keys() - queries):
            self._backlog |= unread
            self._backlog_grew.set()

    async def _follow_backlog(self) -> None:
        share, checked_at = TimeShare(), time.monotonic()
        while True:
            await share.wait_for_turn()
            await woken(self._backlog_grew, checked_at + _RECHECK - time.monotonic())
            queries, self._backlog = self._backlog, set()
            if time.monotonic() - checked_at >= _RECHECK:
                checked_at = time.monotonic()
                await self._read_in_slices(list(self.answers), trusting=False)
            else:
                share.spend(await self._read_in_slices(list(queries), trusting=True))

    async def _read_in_slices(self, queries: list[Query], *, trusting: bool) -> float:
        """Returns the seconds that the reads took."""
        seconds, size = 0.0, _SLICE
        while queries:
            await self._head_start()
            async with self._reading:
                started = time.monotonic()
                some, queries = [query for query in queries[:size] if query in self.answers], queries[size:]
                fresh = await reads.read_all(self._api, some, self._good(some) if trusting else {})
                self._store(fresh)
            seconds += time.monotonic() - started
            if any(isinstance(answer, Unknown) and answer.fault is Fault.UNREACHABLE for answer in fresh.values()):
                size = len(queries)  # Or each slice would wait for its own timeouts.
        return seconds

    async def _head_start(self) -> None:
        await asyncio.sleep(max(0.0, self._head_start_ends - time.monotonic()))

    def _good(self, queries: Collection[Query]) -> reads.Answers:
        return {query: self.answers[query] for query in queries if not isinstance(self.answers[query], Unknown)}


class QueryCache:
    """Without `following`, it reads each query once and watches nothing. `render` uses it that way."""

    def __init__(self, agents: Agents, following: tuple[asyncio.TaskGroup, Watches] | None = None) -> None:
        self._agents, self._following = agents, following
        self._groups: dict[reads.Table | Kind, _QueryGroup] = {}
        self._subscriptions: dict[Wake, frozenset[Query]] = {}

    async def get(self, reader: Wake, queries: Collection[Query]) -> dict[Query, Any]:
        """Returns the answers. It also wakes `reader` when one changes, until `keep_only` drops that query."""
        self.keep_only(reader, self._subscriptions.get(reader, frozenset()).union(queries))
        by_group: dict[_QueryGroup | None, list[Query]] = {}
        for query in queries:
            by_group.setdefault(self._group_of(query), []).append(query)
            if isinstance(query, PrivateQuery):
                self._stop_logging_paths(query)
        found: dict[Query, Any] = {query: _agent_disabled(query) for query in by_group.pop(None, [])}
        for group, wanted in by_group.items():
            assert group
            await group.fill(wanted)
        for group, wanted in by_group.items():
            found |= {query: _without_name(query, group.answers[query]) for query in wanted if group}
        return found

    def keep_only(self, reader: Wake, queries: Collection[Query]) -> None:
        before, after = self._subscriptions.pop(reader, frozenset()), frozenset(queries)
        if after:
            self._subscriptions[reader] = after
        touched = set()
        for query in before ^ after:
            if group := self._group_of(query):
                touched.add(group)
                readers = group.readers.setdefault(query, set())
                readers ^= {reader}
                if not readers:
                    del group.readers[query]
                    group.answers.pop(query, None)
        for group in touched:
            group.changed()

    def _stop_logging_paths(self, query: Query) -> None:
        """Its name also shows in watches and in requests that it shares with other queries."""
        agents, kind = self._agents, query.kind
        client = agents.vault if kind.asks_vault else agents.nomad if kind.asks_nomad else agents.consul
        if client and isinstance(client.transport, Transport):
            client.transport.logs_paths = False

    def _group_of(self, query: Query) -> _QueryGroup | None:
        kind = query.kind
        table = Kind.SECRET if kind.asks_vault else kind if kind is Kind.FILE else reads.table_of(query)
        if table not in self._groups:
            api = self._agents.nomad if query.kind.asks_nomad else self._agents.consul
            tasks, watches = self._following or (None, None)
            if isinstance(table, Kind):
                self._groups[table] = _FileQueries() if table is Kind.FILE else _VaultQueries(self._agents.vault)
            elif api:
                self._groups[table] = _TableQueries(api, table, watches)
            else:
                return None
            if tasks:
                tasks.create_task(self._groups[table].follow(), name="template-data")
        return self._groups[table]


def _without_name(query: Query, answer: Any) -> Any:
    """A cause or a fix may name what was asked for."""
    if not (isinstance(query, PrivateQuery) and isinstance(answer, Unknown)):
        return answer
    cause = f"the read failed ({answer.fault}); its name is not shown, because it may come from a secret"
    return Unknown(answer.fault, cause, source=answer.source)


def _agent_disabled(query: Query) -> Unknown:
    agent = "nomad" if query.kind.asks_nomad else "consul"
    return Unknown(Fault.LOCAL, f"it needs {agent.capitalize()}", f"run without --no-{agent}, or change the template")
