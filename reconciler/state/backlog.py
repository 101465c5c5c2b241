"""Writes to the journal that failed. They wait in memory until the state file takes them."""

import sqlite3
from collections import deque
from collections.abc import Callable

Write = Callable[[sqlite3.Connection], object]
LIMIT = 10_000  # Rows, of about 2 kB each. A record takes two: its start and its outcome.


class Backlog:
    def __init__(self) -> None:
        self._writes: deque[tuple[Write, int]] = deque()
        self._rows = 0

    def __bool__(self) -> bool:
        return bool(self._writes)

    def add(self, write: Write, rows: int) -> None:
        """Drops the oldest writes past the limit, but never the last one."""
        self._writes.append((write, rows))
        self._rows += rows
        while self._rows > LIMIT and len(self._writes) > 1:
            self._rows -= self._writes.popleft()[1]

    def replay(self, connection: sqlite3.Connection) -> None:
        for write, _ in self._writes:
            write(connection)

    def clear(self) -> None:
        self._writes.clear()
        self._rows = 0
