"""Runs one asyncio task for each member of a changing set."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class TaskSet(Generic[T]):
    def __init__(self, tasks: asyncio.TaskGroup, work: Callable[[T], Coroutine[Any, Any, None]]) -> None:
        self._tasks, self._work = tasks, work
        self._running: dict[str, tuple[T, asyncio.Task[None]]] = {}

    def sync(self, members: Mapping[str, T]) -> None:
        """Starts tasks for new members, cancels those of removed members, and restarts those of changed members."""
        for key, (member, task) in list(self._running.items()):
            if members.get(key) != member:
                task.cancel()
                del self._running[key]
        for key, member in members.items():
            if key not in self._running:
                self._running[key] = (member, self._tasks.create_task(self._work(member), name=key))
