"""Tells the daemon at once when this host's Nomad client ends, and then when one of its tasks does."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from reconciler.host.process_table import has_ended
from reconciler.plan.evidence import Evidence

T = TypeVar("T")
_POLL, _POLL_EACH = 0.15, 0.001
_POLL_CLIENT = 0.5  # This one runs all day, and waking is most of what an idle daemon costs.
_LINGERING_TIME = 10.0  # A dead container's port stays open until Docker has tidied up, and nothing tells when.


class Deaths:
    def __init__(self) -> None:
        self._watched: frozenset[str] = frozenset()
        self._client_runs = False
        self._died_at, self._look_again_at = -math.inf, math.inf
        self._watching, self._died = asyncio.Event(), asyncio.Event()

    def watch(self, evidence: Evidence) -> None:
        """While a client lives, it would register a dead task's entries again, so its tasks are not watched."""
        host, processes, now = evidence.host, evidence.host.processes, time.monotonic()
        tasks = frozenset[str]().union(*map(processes.first_of_each_task, evidence.node.allocations))
        if processes.table and any(map(has_ended, self._watched)):  # This pass has come before the next poll.
            self._died_at = now
        self._watched = (processes.clients or tasks) if processes.table else self._watched
        self._client_runs = bool(processes.clients)
        dead = (entry for entry in evidence.node.entries if not processes.clients and processes.none_serves(entry))
        lingers = processes.table is None or any(not (host.no_client and host.is_dead(entry)) for entry in dead)
        waited = now - self._died_at
        self._look_again_at = now + waited / 4 if lingers and waited < _LINGERING_TIME else math.inf
        self._watching.set()

    async def follow(self, wake: Callable[[], None]) -> None:
        while await self._watching.wait():
            await asyncio.sleep(_POLL_CLIENT if self._client_runs else max(_POLL, _POLL_EACH * len(self._watched)))
            if any(map(has_ended, self._watched)):
                self._died_at = self._look_again_at = time.monotonic()
            if time.monotonic() >= self._look_again_at:
                self._watched, self._look_again_at, self._client_runs = frozenset(), math.inf, False
                self._died.set()
                wake()
            if not self._watched and self._look_again_at == math.inf:
                self._watching.clear()

    async def unless_one_comes(self, read: Coroutine[Any, Any, T]) -> T | None:
        """Gives the read up, and returns None, if there is a death that no pass has looked at."""
        if self._died.is_set():
            read.close()
        else:
            reading = asyncio.create_task(read, name="read")
            dying = asyncio.create_task(self._died.wait(), name="death")
            try:
                await asyncio.wait((reading, dying), return_when=asyncio.FIRST_COMPLETED)
                if reading.done():
                    return reading.result()
            finally:
                reading.cancel()
                dying.cancel()
        self._died.clear()
        return None
