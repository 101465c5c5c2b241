"""How fast, and how many at once, requests go to one agent."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import TypeVar

from reconciler.clients.http.bodies import TooLarge
from reconciler.model.read import Fault, Unknown

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")

# Consul allows 200 connections per address, shared with Nomad and every template on the host.
CONNECTIONS = 8
BLOCKING = 4


class RateLimiter:
    """The configured rate, slowed further while the agent refuses requests for their rate."""

    def __init__(self, per_second: float) -> None:
        self._gap = 1 / per_second if per_second else 0.0
        self._penalty = self._next = self._slowed_at = 0.0
        self._queue = asyncio.Lock()

    async def wait_for_turn(self) -> None:
        if not (self._gap or self._penalty or self._queue.locked()):
            return
        async with self._queue:  # In order of arrival, so that a pass cannot starve the renewal of the lock.
            while (wait := self._next - time.monotonic()) > 0:  # Checked again after each sleep: the gap may change.
                await asyncio.sleep(wait)
            self._next = time.monotonic() + max(self._gap, self._penalty)

    def slow_down(self) -> None:
        now = time.monotonic()
        if now - self._slowed_at >= self._penalty:  # Requests that were in flight together count once.
            self._penalty, self._slowed_at = min(max(self._penalty * 2, 0.02), 2.0), now
        self._next = now + max(self._gap, self._penalty)

    def speed_up(self) -> None:
        self._penalty = self._penalty * 0.9 if self._penalty > 0.001 else 0.0


async def for_each(keys: Iterable[K], ask: Callable[[K], Awaitable[R]]) -> dict[K, R | Unknown]:
    """Asks about every key within the connection budget.

    An agent that has stopped answering, or whose answers do not end, is not asked again.
    """
    results: dict[K, R | Unknown] = {}
    pending = iter(keys)
    outage: list[Unknown] = []

    async def work() -> None:
        for key in pending:
            if len(outage) >= CONNECTIONS:
                results[key] = outage[-1]
                continue
            result = results[key] = await ask(key)
            if isinstance(result, Unknown) and (result.fault is Fault.UNREACHABLE or isinstance(result, TooLarge)):
                outage.append(result)
            else:
                outage.clear()

    async with asyncio.TaskGroup() as workers:
        for _ in range(CONNECTIONS):
            workers.create_task(work(), name="requests")
    return results
