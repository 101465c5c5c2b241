"""Small named JSON documents in the state: a pass's memory, the node's eligibility, signals that are due."""

import dataclasses
import json
import sqlite3
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from reconciler.model.read import Found, Unknown
from reconciler.state.database import Database

T = TypeVar("T")


class Document(Generic[T]):
    """While the file cannot be used, this process uses its own copy. It overwrites only what it has read."""

    def __init__(self, database: Database, name: str, shape: type[T]) -> None:
        self._database, self._name, self._adapter = database, name, TypeAdapter(shape)
        self._fields = {f.name for f in dataclasses.fields(shape)} if dataclasses.is_dataclass(shape) else None
        self._value: T | None = None
        self._stored: str | None = None
        self._unknown_fields: dict[str, Any] = {}  # Fields that this release does not use are written back.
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
        if self._fields and self._value is not None:
            self._unknown_fields = {k: v for k, v in json.loads(content).items() if k not in self._fields}

    def save(self, value: T | None, *, always: bool = False) -> bool:
        """None clears it. Writes only a change, unless `always`. Returns False if the write failed."""
        if value == self._value and self._stored is not None and not (self.unsaved or self._unread or always):
            return True
        content = "null" if value is None else self._adapter.dump_json(value).decode()
        if self._unknown_fields and value is not None:
            content = json.dumps(self._unknown_fields | json.loads(content))

        def write(connection: sqlite3.Connection) -> bool:
            # After a failed read there may be nothing to lose, as in the file that replaces a corrupt one.
            if self._unread and self._select(connection) not in {None, self._stored}:
                return False
            connection.execute("INSERT OR REPLACE INTO documents VALUES (?, ?)", [self._name, content])
            return True

        self._value, self.unsaved = value, self._database.write(write) != Found(True)
        if not self.unsaved:
            self._stored, self._unread = content, False
        return not self.unsaved
