"""Summarises the journal. SQLite does the counting, because a status page asks every few seconds."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from reconciler.model.finding import Outcome, Reason
from reconciler.model.read import Absent, Found, FoundOrUnknown
from reconciler.state.database import Database

HOUR = 3600
_COLUMNS = ("time", "kind", "node", "id", "service", "allocation", "reason", "outcome", "detail")
# The journal also has registrations.
_IS_REMOVAL = (
    f"outcome IS NOT '{Outcome.REGISTERED}' AND reason NOT IN ('{Reason.NOT_REGISTERED}', '{Reason.SERVICE_CHANGED}')"
)
_TEXT = " || ' ' || ".join(("node", "id", "service", "reason", "detail", "coalesce(outcome, 'not verified')"))


@dataclass(frozen=True, slots=True)
class Activity:
    removed_by_hour: dict[int, int] = field(default_factory=dict)  # By the Unix time at which the hour starts.
    latest: list[dict[str, Any]] = field(default_factory=list)  # Newest first, whatever their outcome.


def read_activity(database: Database, since: int, words: Sequence[str], limit: int) -> FoundOrUnknown[Activity]:
    """Summarises the removals whose records contain all these words, in whatever case."""
    where = f"time >= ? AND {_IS_REMOVAL}" + (f" AND has_words({_TEXT})" if words else "")
    wanted = [word.casefold() for word in words]

    def has_words(text: str) -> bool:  # SQLite's own `lower` knows only ASCII.
        return all(map(text.casefold().__contains__, wanted))

    def query(connection: sqlite3.Connection) -> Activity:
        connection.create_function("has_words", 1, has_words)
        hours = connection.execute(
            f"SELECT CAST(time / {HOUR} AS INTEGER) * {HOUR}, count(*) FROM journal"
            f" WHERE outcome = 'removed' AND {where} GROUP BY 1",
            [since],
        ).fetchall()
        latest = connection.execute(
            f"SELECT {', '.join(_COLUMNS)} FROM journal WHERE {where} ORDER BY number DESC LIMIT ?",
            [since, limit],
        ).fetchall()
        return Activity(dict(hours), [dict(zip(_COLUMNS, row, strict=True)) for row in latest])

    read = database.read(query)
    return Found(Activity()) if isinstance(read, Absent) else read
