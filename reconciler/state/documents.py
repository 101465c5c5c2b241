"""Small named JSON documents in the state: a pass's memory, the node's eligibility, signals that are due."""

import dataclasses
import json
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from reconciler.core.read import Found, Unknown
from reconciler.state.database import Database

T = TypeVar("T")


class Document(Generic[T]):
    """While the file cannot be used, this process goes on with its own copy. It replaces only what it has read."""

    def __init__(self, database: Database, name: str, shape: type[T]) -> None:
        self._database, self._name, self._adapter = database, name, TypeAdapter(shape)
        self._fields = {f.name for f in dataclasses.fields(shape)} if dataclasses.is_dataclass(shape) else None
        self._value: T | None = None
        self._stored: str | None = None
        self._other_releases: dict[str, Any] = {}  # Fields that this release does not use are written back.
        self._unread = False
        self.unsaved = False

    def load(self) -> T | None:
        if self.unsaved and not self._unread:
            return self._value
        query = "SELECT content FROM documents WHERE name = ?"
        read = self._database.read(lambda connection: connection.execute(query, [self._name]).fetchone())
        if isinstance(read, Unknown):
            self._unread = True
            return self._value
        self._unread, content = False, read.value[0] if isinstance(read, Found) and read.value else None
        if content is None and self._stored is not None:
            self._database.warnings.add(f"the state in {self._database.path} was lost; going on from memory")
            self.unsaved = True
        elif content is not None and content != self._stored:
            self._take(content)
        return self._value

    def _take(self, content: str) -> None:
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
            self._other_releases = {k: v for k, v in json.loads(content).items() if k not in self._fields}

    def save(self, value: T | None, *, always: bool = False) -> bool:
        """None clears it. Writes only a change, unless `always`. False if it did not reach the disk."""
        if value == self._value and self._stored is not None and not (self.unsaved or self._unread or always):
            return True
        content = "null" if value is None else self._adapter.dump_json(value).decode()
        if self._other_releases and value is not None:
            content = json.dumps(self._other_releases | json.loads(content))

        # After a failed read it is written only where there is none, as in the file that replaces a corrupt one.
        statement = f"INSERT OR {'IGNORE' if self._unread else 'REPLACE'} INTO documents VALUES (?, ?)"
        written = self._database.write(lambda db: db.execute(statement, [self._name, content]).rowcount)
        self._value, self.unsaved = value, written != Found(1)
        if not self.unsaved:
            self._stored, self._unread = content, False
        return not self.unsaved
