"""When each piece of cluster scope's work is due, on the monotonic clock."""

import asyncio
import math
import time
from enum import Enum, auto
from functools import partial

from reconciler.host.waiting import happens


class Work(Enum):
    END_OF_REST = auto()  # No pass begins sooner.
    PASS = auto()  # On the nodes that have changed, if any.
    WHOLE_PASS = auto()
    REGISTRY = auto()
    AUDIT = auto()
    COMPARE_ALLOCATIONS = auto()
    COMPARE_CLIENTS = auto()
    COMPARE_DEAD = auto()


class Timetable:
    def __init__(self) -> None:
        self._due_at = dict.fromkeys(Work, math.inf)
        self._changed = asyncio.Event()
        self.wakers = {work: partial(self.ask, work) for work in Work}  # Made once: Watches tells them by identity.

    def ask(self, work: Work, by: float = -math.inf) -> None:
        """Makes it due now, or by that time. It never postpones."""
        self._due_at[work] = min(self._due_at[work], by)
        self.wake()

    def move(self, work: Work, to: float) -> None:
        self._due_at[work] = to
        self.wake()

    def cancel(self, work: Work) -> None:
        self._due_at[work] = math.inf

    def due_in(self, *works: Work) -> float:
        return min(self._due_at[work] for work in works) - time.monotonic()

    def take_if_due(self, work: Work) -> bool:
        due = self.due_in(work) <= 0
        if due:
            self.cancel(work)
        return due

    async def take_when_due(self, work: Work) -> None:
        while not self.take_if_due(work):
            await self.sleep(self.due_in(work))

    async def sleep(self, seconds: float) -> None:
        """Ends early at a change, or at `wake`."""
        await happens(self._changed, seconds)

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()  # Those who sleep have been woken, and each looks at the timetable before sleeping again.
