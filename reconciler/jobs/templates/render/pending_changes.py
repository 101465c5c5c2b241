"""Stores what must survive a restart: changes to deliver, files to remove, and what is known of files and sources."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from os.path import lexists

from pydantic import BaseModel

from reconciler.state.database import Database
from reconciler.state.documents import Document


class _Pending(BaseModel):
    # It stores destinations, not signals, so correcting a job file also corrects the signal that is pending.
    due: dict[str, list[str]] = {}
    files: dict[str, str] = {}
    sources: list[str] = []
    has_secrets: dict[str, bool] = {}


class PendingChanges:
    def __init__(self, database: Database) -> None:
        self._document = Document(database, "templates", _Pending)

    def by_target(self) -> dict[str, list[str]]:
        """Returns the changed destinations of each target."""
        return self._load().due

    def files_to_remove(self) -> dict[str, str]:
        """Maps each file to its allocation. The file is removed when that allocation ends."""
        return self._load().files

    def add(self, destination: str, targets: Collection[str]) -> list[str]:
        """Records the change for each target. Returns the targets for which it was not pending already."""
        with self._editing() as entries:
            added = [target for target in targets if destination not in entries.due.get(target, [])]
            for target in added:
                entries.due.setdefault(target, []).append(destination)
        return added

    def mark_delivered(self, target: str, destinations: Collection[str]) -> None:
        with self._editing() as entries:
            if left := [path for path in entries.due.pop(target, []) if path not in destinations]:
                entries.due[target] = left

    def remove_with_allocation(self, destination: str, allocation: str) -> None:
        with self._editing() as entries:
            entries.files[destination] = allocation

    def mark_removed(self, destination: str) -> None:
        with self._editing() as entries:
            entries.files.pop(destination, None)

    def has_secrets(self, destination: str) -> bool | None:
        """None for a file that was not rendered here."""
        return self._load().has_secrets.get(destination)

    def note_secrets(self, destination: str, has_secrets: bool) -> None:
        if self.has_secrets(destination) != has_secrets:
            with self._editing() as entries:
                others = {path: each for path, each in entries.has_secrets.items() if lexists(path)}
                entries.has_secrets = others | {destination: has_secrets}

    def has_existed(self, source: str) -> bool:
        """Tells a key or an item that was deleted from one that has not been written yet."""
        return source in self._load().sources

    def mark_existing(self, source: str) -> None:
        if not self.has_existed(source):
            with self._editing() as entries:
                entries.sources.append(source)

    def keep_sources(self, declared: Collection[str]) -> None:
        with self._editing() as entries:
            entries.sources = [source for source in entries.sources if source in declared]

    def _load(self) -> _Pending:
        return self._document.load() or _Pending()

    @contextmanager
    def _editing(self) -> Iterator[_Pending]:
        before = self._load()
        entries = before.model_copy(deep=True)
        yield entries
        if entries != before or self._document.unsaved:
            self._document.save(entries)
