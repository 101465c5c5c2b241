"""Reads and follows the queries that belong together: files, Vault's secrets, or one table of an agent."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import partial

from reconciler.clients.api import Api
from reconciler.clients.http.rate_limits import BLOCKING, CONNECTIONS, for_each
from reconciler.clients.templates import reads
from reconciler.clients.templates.changed_services import with_changed_checks, with_changed_instances
from reconciler.clients.templates.query import Kind, Query
from reconciler.clients.vault import Vault
from reconciler.clients.watches import Wake, Watches
from reconciler.host.waiting import woken
from reconciler.jobs.templates.data.kept_leases import KeptLeases
from reconciler.jobs.templates.data.secret import FollowedSecret
from reconciler.jobs.templates.data.time_share import TimeShare
from reconciler.jobs.templates.data.watched_file import WatchedFile
from reconciler.model.read import Fault, Unknown

_FILE_POLL = 0.2
_VAULT_POLL = 0.25  # Only the clock and the token file are looked at this often.
_RETRY = 2.0
_RECHECK = 30.0  # A change of the token's rights wakes no watch, so everything is read again.
_FEW = CONNECTIONS - BLOCKING  # This many services are read in one round trip, so nothing is gained by choosing.
_SLICE = 32  # Queries that are read in the background before a change gets its turn.
_HEAD_START = 0.05  # Further reads leave the processor to a template whose data has just changed.


class QueryGroup(ABC):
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


class FileQueries(QueryGroup):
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
        self._files = {
            query: self._files.get(query) or WatchedFile(query.name, is_source=query.kind is Kind.SOURCE)
            for query in self.readers
        }

    async def _poll(self, queries: list[Query]) -> None:
        if files := {query: self._files[query] for query in queries}:
            # In a thread, since a network file system can hang.
            texts = await asyncio.to_thread(lambda: {query: file.poll() for query, file in files.items()})
            self._store({q: text for q, text in texts.items() if text is not None and self._files.get(q) is files[q]})


class VaultQueries(QueryGroup):
    """Templates that read one path share its answer, and so its lease."""

    def __init__(self, vault: Vault, kept: KeptLeases | None, *, dry_run: bool) -> None:
        super().__init__()
        self._vault, self._follow = vault, partial(FollowedSecret, vault, kept=kept, dry_run=dry_run)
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
        for query in self._secrets.keys() - self.readers.keys():
            self._secrets[query].drop()
        self._secrets = {query: self._secrets.get(query) or self._follow(query) for query in self.readers}

    async def _refresh(self, queries: Collection[Query]) -> None:
        secrets = {query: self._secrets[query] for query in queries}
        fresh = await for_each(secrets, lambda query: secrets[query].refresh())
        self._store({query: answer for query, answer in fresh.items() if self._secrets.get(query) is secrets[query]})


class TableQueries(QueryGroup):
    """Reads what has probably changed at once, and whatever else may have changed in the background.

    Each read holds the lock until its answers are stored, so an older answer never replaces a newer one.
    """

    def __init__(self, api: Api, daemons: Api, table: reads.Table, watches: Watches | None) -> None:
        """`api` reads. The watches use the daemon's token, so that all tasks share them."""
        super().__init__()
        self._api, self._daemons, self._table, self._watches = api, daemons, table, watches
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
            topics = reads.topics(self._daemons, self._table, self.readers)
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
