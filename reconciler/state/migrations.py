"""The steps from an empty file to today's format. A released step never changes; append another."""

import json
import re
import sqlite3
from contextlib import suppress

_DEAD_FIELDS = {"survivors", "newest_live", "newest_live_at", "newest_entry", "vanished", "had_sockets"}


def _to_format_1(connection: sqlite3.Connection) -> None:
    connection.execute("CREATE TABLE documents (name TEXT PRIMARY KEY, content TEXT NOT NULL)")
    connection.execute(
        """CREATE TABLE journal (
            number INTEGER PRIMARY KEY, time REAL NOT NULL, node TEXT NOT NULL, id TEXT NOT NULL,
            service TEXT NOT NULL, allocation TEXT, reason TEXT NOT NULL, detail TEXT NOT NULL,
            outcome TEXT, registration TEXT NOT NULL)"""
    )
    connection.execute("CREATE INDEX journal_by_entry ON journal (id, node)")


def _to_format_2(connection: sqlite3.Connection) -> None:
    """The journal's kind, layers and checks leave the registration for columns, and timers are keyed by kind."""
    for column in ("kind TEXT NOT NULL DEFAULT 'service'", "layers TEXT", "checks TEXT"):
        connection.execute(f"ALTER TABLE journal ADD COLUMN {column}")
    # The first records have none of the three. Of those, only a token has no node, and two reasons name their layer.
    connection.execute(
        """UPDATE journal SET
            kind = coalesce(json_extract(registration, '$._journal.kind'), CASE node WHEN '' THEN 'token' END, kind),
            layers = coalesce(
                json_extract(registration, '$._journal.layers'),
                CASE WHEN reason IN ('catalog_ghost', 'service_undeclared') THEN '["catalog"]' END),
            checks = json_extract(registration, '$._journal.checks'),
            registration = json_remove(registration, '$._journal')
        WHERE json_valid(registration)"""
    )
    for name, content in connection.execute("SELECT * FROM documents WHERE name LIKE 'memory/%'").fetchall():
        with suppress(ValueError, AttributeError):  # A damaged one stays as it is, and is reported when it is read.
            memory = {field: value for field, value in json.loads(content).items() if field not in _DEAD_FIELDS}
            memory["timers"] = _waits_to_prune(memory.get("timers", {}))
            memory["other_timers"] = {key: _waits_to_prune(of) for key, of in memory.get("other_timers", {}).items()}
            connection.execute("UPDATE documents SET content = ? WHERE name = ?", [json.dumps(memory), name])


def _waits_to_prune(timers: dict[str, float]) -> dict[str, float]:
    """The grace periods start again: they timed less than their proofs now need."""
    keys = {key: re.sub(r"^prune/(.*)/", r"node/\1/DOWN_IN_NOMAD+NO_CLIENT_ANSWERS@", key) for key in timers}
    return {new: timers[old] for old, new in keys.items() if new != old}


MIGRATIONS = (_to_format_1, _to_format_2)  # `PRAGMA user_version` counts the steps that a file has had.
