"""Nomad's event stream. Events only say where to look."""

import asyncio
import logging
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from reconciler.clients.http.transport import Query
from reconciler.clients.nomad import Nomad
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.payload import FastPayload, decoder

log = logging.getLogger(__name__)

FROM_NOW = 2**62
_FIRST_LINE = 3.0  # Nomad sends a heartbeat at once,
_SILENCE = 35.0  # and then every 30 s.
_RENEW_AFTER = 120.0  # A subscription does not include namespaces that were made after it.
_MAX_LINE = 64 * 2**20
_MIN_BACK_OFF, _MAX_BACK_OFF = 0.1, 60.0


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
        self.failed = False  # Its follower then needs blocking queries.

    def follow(self, topics: Iterable[str], index: int = FROM_NOW) -> None:
        """Replaces the subscription, if it differs. Nomad sends what it still has from `index` on."""
        if self._topics != (wanted := tuple(sorted(topics))):
            self._topics, self._index = wanted, index
            self._start()

    def restart(self) -> None:
        self._index, self._after_a_gap = FROM_NOW, True
        self._start()

    def _start(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = self._tasks.create_task(self._run(), name="events") if self._topics else None

    async def _run(self) -> None:
        back_off, loop = _MIN_BACK_OFF, asyncio.get_running_loop()
        while True:
            started = loop.time()
            with suppress(TimeoutError):
                async with asyncio.timeout(_RENEW_AFTER) as renewal:
                    await self._subscribe()
            if not renewal.expired():
                back_off = _MIN_BACK_OFF if loop.time() - started > _SILENCE else min(back_off * 2, _MAX_BACK_OFF)
                self._index = FROM_NOW
                if not self.failed:
                    log.debug("event stream ended; using blocking queries")
                    self.failed = True
                    self._missed()
                await asyncio.sleep(back_off * random.uniform(0.5, 1))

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
                await self._nomad.transport.request("GET", "/v1/event/stream", query, None, 2 * _RENEW_AFTER, receive)
