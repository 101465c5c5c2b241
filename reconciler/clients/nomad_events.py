"""Nomad's event stream. Events only say where to look.

From 1.11.2, Nomad logs an error for every stream that its reader closes, so one is kept for as long as it works.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from reconciler.clients.http.transport import Query
from reconciler.clients.nomad import Nomad
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.back_off import BackOff
from reconciler.model.payload import FastPayload, decoder
from reconciler.model.read import Found

log = logging.getLogger(__name__)

FROM_NOW = 2**62
_FIRST_LINE = 3.0  # Nomad sends a heartbeat at once,
_SILENCE = 35.0  # and then every 30 s.
_NAMESPACE_POLL = 120.0
_MAX_LINE = 64 * 2**20


class _Payload(FastPayload):
    allocation: Allocation | None = None
    node: NomadNode | None = None


class Event(FastPayload):
    type: str
    key: str
    payload: _Payload

    @property
    def deregistered_node(self) -> bool:
        return self.type == "NodeDeregistration"

    @property
    def deregistered_job(self) -> str | None:
        """A purge deletes the job's allocations, and they get no event of their own."""
        return self.key if self.type in {"JobDeregistered", "JobBatchDeregistered"} else None


class _Line(FastPayload):
    index: int = 0
    events: list[Event] | None = None


class EventStream:
    """Calls `missed` whenever events may have been lost: when the stream fails, and when it works again."""

    def __init__(
        self,
        nomad: Nomad,
        tasks: asyncio.TaskGroup,
        heard: Callable[[Sequence[Event]], None],
        missed: Callable[[], None],
    ) -> None:
        self._nomad, self._tasks, self._heard, self._missed = nomad, tasks, heard, missed
        self._topics: tuple[str, ...] = ()
        self._index = FROM_NOW
        self._task: asyncio.Task[None] | None = None
        self._after_a_gap = False
        self._opened_at = -math.inf
        self.failed = False  # Its follower then needs blocking queries.

    def follow(self, topics: Iterable[str], index: int = FROM_NOW) -> None:
        """Replaces the subscription, if it differs. Nomad sends what it still has from `index` on."""
        wanted = tuple(sorted(topics))
        if wanted != self._topics:
            self._topics, self._index = wanted, index
            self._start()

    def restart(self, unless_opened_after: float = math.inf) -> None:
        if self._opened_at > unless_opened_after and not self.failed:
            return
        self._index, self._after_a_gap = FROM_NOW, True
        self._start()

    def _start(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = self._tasks.create_task(self._run(), name="events") if self._topics else None

    async def _run(self) -> None:
        retry = BackOff(0.1, 60.0, jitter=True)
        retry.next()  # Only a stream that has worked gets the shortest wait.
        while True:
            self._opened_at = time.monotonic()
            async with asyncio.TaskGroup() as tasks:
                renewal = tasks.create_task(self._restart_for_new_namespaces(), name="namespaces")
                await self._subscribe()
                renewal.cancel()
            if time.monotonic() - self._opened_at > _SILENCE:
                retry.reset()
            self._index = FROM_NOW
            if not self.failed:
                log.debug("event stream ended; using blocking queries")
                self.failed = True
                self._missed()
            await asyncio.sleep(retry.next())

    async def _restart_for_new_namespaces(self) -> None:
        """A subscription lacks the namespaces that were made after it. A node's events belong to none."""
        if all(topic.startswith("Node") for topic in self._topics):
            return
        known = await self._nomad.namespaces()
        while True:
            await asyncio.sleep(_NAMESPACE_POLL)
            now = await self._nomad.namespaces()
            if isinstance(now, Found) and not (isinstance(known, Found) and now.value <= known.value):
                self.restart()
                return

    async def _subscribe(self) -> None:
        """Returns when the stream ends or falls silent. From Nomad 1.11.2, a refusal is a 200 that sends nothing."""
        unread = bytearray()

        def receive(chunk: bytes) -> None:
            silence.reschedule(asyncio.get_running_loop().time() + _SILENCE)
            unread.extend(chunk)
            if len(unread) > _MAX_LINE:
                raise ValueError("the line is too long")
            if b"\n" not in chunk:
                return
            *lines, unread[:] = unread.split(b"\n")
            for line in map(decoder(_Line), filter(None, lines)):
                if self._after_a_gap or self.failed:
                    self._after_a_gap = self.failed = False
                    self._missed()
                if line.events:
                    self._index = line.index
                    self._heard(line.events)

        query: Query = {**self._nomad.always, "namespace": "*", "index": self._index, "topic": self._topics}
        with suppress(TimeoutError, ValueError, RecursionError):
            async with asyncio.timeout(_FIRST_LINE) as silence:
                await self._nomad.transport.request("GET", "/v1/event/stream", query, None, math.inf, receive)
