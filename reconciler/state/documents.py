"""Small named JSON documents in the state: a pass's memory, the node's eligibility, signals that are due."""

from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from reconciler.core.read import Found
from reconciler.state.database import Database

T = TypeVar("T")


class Document(Generic[T]):
    """While the file cannot be written, this process goes on with its own copy."""

    def __init__(self, database: Database, name: str, shape: type[T]) -> None:
        self._database, self._name, self._adapter = database, name, TypeAdapter(shape)
        self._value: T | None = None
        self._stored: str | None = None
        self.unsaved = False

    def load(self) -> T | None:
        if self.unsaved:
            return self._value
        query = "SELECT content FROM documents WHERE name = ?"
        read = self._database.read(lambda connection: connection.execute(query, [self._name]).fetchone())
        content = read.value[0] if isinstance(read, Found) and read.value else None
        if content is None and self._stored is not None:
            self._database.warnings.add(f"the state in {self._database.path} was lost; going on from memory")
            self.unsaved = True
        elif content != self._stored:
            try:
                self._value = None if content == "null" else self._adapter.validate_json(content or "")
                self._stored = content
            except ValidationError:
                self._database.warnings.add(f"{self._name!r} in {self._database.path} is damaged; starting it anew")
        return self._value

    def save(self, value: T | None, *, always: bool = False) -> bool:
        """None clears it. Writes only a change, unless `always`. False if it did not reach the disk."""
        if value == self._value and self._stored is not None and not (self.unsaved or always):
            return True
        content = "null" if value is None else self._adapter.dump_json(value).decode()

        statement = "INSERT OR REPLACE INTO documents VALUES (?, ?)"
        written = self._database.write(lambda connection: connection.execute(statement, [self._name, content]))
        self._value, self._stored, self.unsaved = value, content, not isinstance(written, Found)
        return not self.unsaved
