"""Caches everything that templates read, and wakes a template when its data changes."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from reconciler.clients.agents import Agents
from reconciler.clients.api import Api
from reconciler.clients.watches import Wake, Watches
from reconciler.host.waiting import woken
from reconciler.model.read import Fault, Unknown
from reconciler.templates.data import reads
from reconciler.templates.data.watched_file import WatchedFile
from reconciler.templates.language.query import Kind, Query

_FILE_POLL = 0.2
_RETRY = 2.0
_RECHECK = 30.0  # A change of the token's rights wakes no watch, so everything is read again.
# On a busy cluster, reading one table takes at most this share of the time, after a first burst.
_MAX_TIME_SHARE, _BURST_SECONDS = 0.25, 3.0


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


class _TableQueries(_QueryGroup):
    def __init__(self, api: Api, table: reads.Table, watches: Watches | None) -> None:
        super().__init__()
        self._api, self._table, self._watches = api, table, watches
        self._woken = asyncio.Event()  # Set by any topic.
        self._other_topic_changed = False  # A topic other than the checks has changed.
        self._checks = reads.CheckVersions()

    async def fill(self, queries: Collection[Query]) -> None:
        if any(query not in self.answers for query in queries):
            async with self._reading:  # The first caller reads for all the callers that wait.
                self._store(await reads.read_all(self._api, self.readers.keys() - self.answers.keys(), {}))

    async def follow(self) -> None:
        credit, checked_at = _BURST_SECONDS, time.monotonic()
        while True:
            idle_since = time.monotonic()
            await asyncio.sleep(max(0.0, -credit / _MAX_TIME_SHARE))
            moved = await woken(self._woken, _RETRY)
            started = time.monotonic()
            credit = min(_BURST_SECONDS, credit + (started - idle_since) * _MAX_TIME_SHARE)
            recheck = started - checked_at >= _RECHECK
            checked_at = started if recheck else checked_at
            async with self._reading:
                await self._refresh(moved=moved, recheck=recheck)
            if moved:
                credit = max(-0.5, credit - (time.monotonic() - started))

    def changed(self) -> None:
        if self._watches:
            topics = reads.topics(self._api, self._table, self.readers)
            self._watches.follow(self._wake, [topic for topic in topics if topic.path != reads.CHECKS])
            self._watches.follow(self._woken.set, [topic for topic in topics if topic.path == reads.CHECKS])

    def _wake(self) -> None:
        self._other_topic_changed = True
        self._woken.set()

    async def _refresh(self, *, moved: bool, recheck: bool) -> None:
        everything, self._other_topic_changed = recheck or self._other_topic_changed, False
        good = {query: answer for query, answer in self.answers.items() if not isinstance(answer, Unknown)}
        queries = set(self.answers) if everything else self.answers.keys() - good.keys()
        if moved or recheck:  # Even when all is read again, so that check versions never lag the answers.
            queries.update(await self._checks.affected(self._api, self._table, good))
        self._store(await reads.read_all(self._api, queries, {} if recheck else good))


class QueryCache:
    """Without `following`, it reads each query once and watches nothing. `render` uses it that way."""

    def __init__(self, agents: Agents, following: tuple[asyncio.TaskGroup, Watches] | None = None) -> None:
        self._agents, self._following = agents, following
        self._groups: dict[reads.Table | None, _QueryGroup] = {}
        self._subscriptions: dict[Wake, frozenset[Query]] = {}

    async def get(self, reader: Wake, queries: Collection[Query]) -> dict[Query, Any]:
        """Returns the answers. It also wakes `reader` when one changes, until `keep_only` drops that query."""
        self.keep_only(reader, self._subscriptions.get(reader, frozenset()).union(queries))
        by_group: dict[_QueryGroup | None, list[Query]] = {}
        for query in queries:
            by_group.setdefault(self._group_of(query), []).append(query)
        found: dict[Query, Any] = {query: _agent_disabled(query) for query in by_group.pop(None, [])}
        for group, wanted in by_group.items():
            assert group
            await group.fill(wanted)
        return found | {query: group.answers[query] for group, wanted in by_group.items() if group for query in wanted}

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

    def _group_of(self, query: Query) -> _QueryGroup | None:
        table = None if query.kind is Kind.FILE else reads.table_of(query)
        if table not in self._groups:
            api = self._agents.nomad if query.kind.asks_nomad else self._agents.consul
            tasks, watches = self._following or (None, None)
            if table is None:
                self._groups[table] = _FileQueries()
            elif api:
                self._groups[table] = _TableQueries(api, table, watches)
            else:
                return None
            if tasks:
                tasks.create_task(self._groups[table].follow(), name="template-data")
        return self._groups[table]


def _agent_disabled(query: Query) -> Unknown:
    agent = "nomad" if query.kind.asks_nomad else "consul"
    return Unknown(Fault.LOCAL, f"it needs {agent.capitalize()}", f"run without --no-{agent}, or change the template")
