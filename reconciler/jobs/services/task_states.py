"""Tracks whether each declared task runs."""

import asyncio
import time
from collections.abc import Callable, Iterable

from reconciler.jobs.drivers.factory import driver_for
from reconciler.model.jobs.declared_task import DeclaredTask
from reconciler.model.read import Found, FoundOrUnknown, Unknown

_MAX_CONCURRENT = 32
_MIN_INTERVAL = 0.5
_PER_SECOND = 20  # Each poll starts a process.
_PAUSE_FACTOR = 10  # After a poll, pause this many times as long as it took: `docker compose` is slow.
_MAX_INTERVAL = 10.0


def any_runs(states: list[FoundOrUnknown[bool]]) -> FoundOrUnknown[bool]:
    if Found(True) in states:
        return Found(True)
    return next((state for state in states if isinstance(state, Unknown)), Found(False))


class TaskStates:
    def __init__(self) -> None:
        self._followed: dict[str, tuple[DeclaredTask, FoundOrUnknown[bool] | None]] = {}
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT)

    def last(self, task: DeclaredTask) -> FoundOrUnknown[bool] | None:
        """Returns the last state that `follow` saw, if any."""
        followed, state = self._followed.get(task.key, (None, None))
        return state if followed == task else None

    async def read(self, tasks: Iterable[DeclaredTask], must_recheck: set[str]) -> dict[str, FoundOrUnknown[bool]]:
        """Returns states by task key. Polls `must_recheck` tasks again, since a stale "stopped" removes a service."""

        async def state(task: DeclaredTask) -> FoundOrUnknown[bool]:
            last = self.last(task)
            if last is not None and (last != Found(False) or task.key not in must_recheck):
                return last
            async with self._slots:
                fresh = await driver_for(task).running()
            if self.last(task) is not None:  # `follow` must compare with the state that the pass acted on.
                self._followed[task.key] = (task, fresh)
            return fresh

        unique = {task.key: task for task in tasks}
        return dict(zip(unique, await asyncio.gather(*map(state, unique.values())), strict=True))

    async def follow(self, task: DeclaredTask, changed: Callable[[], None]) -> None:
        driver = driver_for(task)
        self._followed[task.key] = (task, None)
        try:
            while True:
                started = time.monotonic()
                state = await driver.running()
                if _plain(state) != _plain(self.last(task)):
                    changed()
                self._followed[task.key] = (task, state)
                rest = _PAUSE_FACTOR * (time.monotonic() - started)
                await asyncio.sleep(max(_MIN_INTERVAL, len(self._followed) / _PER_SECOND, min(rest, _MAX_INTERVAL)))
        finally:
            if self._followed.get(task.key, (None,))[0] == task:
                del self._followed[task.key]


def _plain(state: FoundOrUnknown[bool] | None) -> bool | None:
    return state.value if isinstance(state, Found) else None
