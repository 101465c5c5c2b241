"""The SQLite file: where it is, its format, and what happens when it cannot be used."""

import os
import sqlite3
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Read, Unknown
from reconciler.state.migrations import MIGRATIONS

T = TypeVar("T")
SHARED_FOLDER = Path("/var/lib/consul-reconciler")
_BUSY_TIMEOUT = 1.0  # A hook must not wait long for a daemon that is frozen in a write.
_CORRUPT = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
FORMAT = len(MIGRATIONS)
Write = Callable[[sqlite3.Connection], object]
BACKLOG_LIMIT = 10_000  # Rows, of about 2 kB each. A record takes two: its start and its outcome.


def default_folder() -> Path:
    """Returns the folder that the daemon and the hooks share. A user who may not read it gets their own."""
    if os.geteuid() == 0 or os.access(SHARED_FOLDER, os.R_OK | os.X_OK):
        return SHARED_FOLDER
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), SHARED_FOLDER.name)  # noqa: PTH111


class _NewerFormatError(Exception):
    pass


class Backlog:
    """Writes to the journal that failed. They wait in memory until the state file takes them."""

    def __init__(self) -> None:
        self._writes: deque[tuple[Write, int]] = deque()
        self._rows = 0

    def __bool__(self) -> bool:
        return bool(self._writes)

    def add(self, write: Write, rows: int) -> None:
        """Drops the oldest writes past the limit, but never the last one."""
        self._writes.append((write, rows))
        self._rows += rows
        while self._rows > BACKLOG_LIMIT and len(self._writes) > 1:
            self._rows -= self._writes.popleft()[1]

    def replay(self, connection: sqlite3.Connection) -> None:
        for write, _ in self._writes:
            write(connection)

    def clear(self) -> None:
        self._writes.clear()
        self._rows = 0


class Database:
    """Opened for each use, so that a file that is deleted, repaired or remounted meanwhile just works. Never raises."""

    def __init__(self, folder: Path | None, backlog: Backlog | None = None) -> None:
        """Only the daemon has a backlog."""
        self.path = (folder or default_folder()).absolute() / "state.db"
        self.warnings: set[str] = set()  # For the next report.
        self._daemon = backlog is not None
        self.backlog = Backlog() if backlog is None else backlog

    def read(self, query: Callable[[sqlite3.Connection], T]) -> Read[T]:
        """Returns Absent if the file does not exist, and does not create it."""
        try:
            try:
                self.path.stat()  # From Python 3.14, `exists` takes a folder that is closed for an empty one.
            except (FileNotFoundError, NotADirectoryError):
                return Absent()
            # `rw` lets SQLite roll back a write that a power cut interrupted, and falls back to reading only.
            with closing(
                sqlite3.connect(f"{self.path.as_uri()}?mode=rw", timeout=_BUSY_TIMEOUT, uri=True)
            ) as connection:
                version = _version(connection)
                if 0 < version < FORMAT:
                    return self.write(query) if self._daemon else Found(_query_migrated_copy(connection, query))
                return Found(query(connection)) if version else Absent()
        except (sqlite3.Error, OSError, _NewerFormatError) as error:
            return self._failure("read", error)

    def write(self, change: Callable[[sqlite3.Connection], T]) -> FoundOrUnknown[T]:
        try:
            try:
                return Found(self._transaction(change))
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _CORRUPT:
                    raise
                aside = self.path.replace(self.path.with_suffix(".corrupt"))
                self.warnings.add(f"the state file was corrupt and is kept as {aside}; a new one was started")
                return Found(self._transaction(change))
        except (sqlite3.Error, OSError, _NewerFormatError) as error:
            return self._failure("written", error)

    def _transaction(self, change: Callable[[sqlite3.Connection], T]) -> T:
        self._create()
        with closing(sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            _migrate(connection)
            result = change(connection)
            connection.execute("COMMIT")
            return result

    def _create(self) -> None:
        folder = self.path.parent
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.path.touch(mode=0o640, exist_ok=False)
            if os.geteuid() == 0:  # A run by root must not lock the daemon's user out.
                os.chown(self.path, folder.stat().st_uid, folder.stat().st_gid, follow_symlinks=False)

    def _failure(self, verb: str, error: Exception) -> Unknown:
        cause = error.strerror if isinstance(error, OSError) else error
        fix = "free or repair its folder, or name another with --state-dir"
        if isinstance(error, _NewerFormatError):
            fix = "upgrade, or name another folder with --state-dir"
        failure = Unknown(Fault.LOCAL, f"the state file {self.path} cannot be {verb}: {cause}", fix)
        self.warnings.add(str(failure))
        return failure


def _migrate(connection: sqlite3.Connection) -> None:
    for step in MIGRATIONS[_version(connection) :]:
        step(connection)
    connection.execute(f"PRAGMA user_version = {FORMAT}")


def _query_migrated_copy(connection: sqlite3.Connection, query: Callable[[sqlite3.Connection], T]) -> T:
    """A command's read leaves the file as it is: its user may not write it, and an older daemon may use it."""
    with closing(sqlite3.connect("")) as copy:  # A temporary file.
        connection.backup(copy)
        _migrate(copy)
        return query(copy)


def _version(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise _NewerFormatError(f"it has format {version}, and this release knows {FORMAT}")
    return version
