"""Small named JSON documents in the state: a pass's memory, the node's eligibility, signals that are due."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from reconciler.model.read import Found, Unknown
from reconciler.state.database import Database

T = TypeVar("T")


class Document(Generic[T]):
    """While the file cannot be used, this process uses its own copy. It overwrites only what it has read."""

    def __init__(self, database: Database, name: str, shape: type[T]) -> None:
        self._database, self._name, self._adapter = database, name, TypeAdapter(shape)
        self._value: T | None = None
        self._stored: str | None = None
        self._unread = False
        self.unsaved = False

    def load(self) -> T | None:
        if self.unsaved and not self._unread:
            return self._value
        read = self._database.read(self._select)
        if isinstance(read, Unknown):
            self._unread = True
            return self._value
        self._unread, content = False, read.value if isinstance(read, Found) else None
        if content is None and self._stored is not None:
            self._database.warnings.add(f"the state in {self._database.path} was lost; going on from memory")
            self.unsaved = True
        elif content is not None and content != self._stored:
            self._decode(content)
        return self._value

    def _select(self, connection: sqlite3.Connection) -> str | None:
        row = connection.execute("SELECT content FROM documents WHERE name = ?", [self._name]).fetchone()
        return row[0] if row else None

    def _decode(self, content: str) -> None:
        try:
            self._value = None if content == "null" else self._adapter.validate_json(content)
        except ValidationError:
            aside = f"{self._name} (damaged)"
            statement = "UPDATE OR REPLACE documents SET name = ? WHERE name = ?"
            moved = self._database.write(lambda connection: connection.execute(statement, [aside, self._name]))
            self._unread, self._stored = isinstance(moved, Unknown), None
            self._database.warnings.add(f"{self._name!r} in {self._database.path} is damaged; it is kept as {aside!r}")
            return
        self._stored, self.unsaved = content, False

    def save(self, value: T | None, *, always: bool = False) -> bool:
        """None clears it. Writes only a change, unless `always`. Returns False if the write failed."""
        return self._write(lambda _: value, always=always)

    def update(self, change: Callable[[T | None], T], *, always: bool = False) -> bool:
        """Saves a change to the latest value, so that it never undoes another process's write."""
        self.load()
        return self._write(change, always=always)

    def _write(self, change: Callable[[T | None], T | None], *, always: bool) -> bool:
        value = change(self._value)
        if value == self._value and self._stored is not None and not (self.unsaved or self._unread or always):
            return True

        def write(connection: sqlite3.Connection) -> str | None:
            nonlocal value
            # After a failed read there may be nothing to lose, as in the file that replaces a corrupt one.
            if (latest := self._select(connection)) and latest != self._stored:
                if self._unread:
                    return None
                with suppress(ValidationError):
                    value = change(self._adapter.validate_json(latest))
            content = "null" if value is None else self._adapter.dump_json(value).decode()
            connection.execute("INSERT OR REPLACE INTO documents VALUES (?, ?)", [self._name, content])
            return content

        written = self._database.write(write)
        self._value, self.unsaved = value, True
        if isinstance(written, Found) and written.value:
            self._stored, self._unread, self.unsaved = written.value, False, False
        return not self.unsaved
