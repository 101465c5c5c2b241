"""What was removed and why, written before the removal so that a crash cannot hide one."""

import json
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reconciler.config.redaction import redact
from reconciler.model.finding import Finding
from reconciler.model.read import Absent, Found, FoundOrUnknown
from reconciler.state.database import Database

LIMIT = 50_000  # Records, of about 1 kB each.
_LAST = "SELECT max(number) FROM journal WHERE id = :id AND node = :node"


@dataclass(frozen=True, slots=True)
class Record:
    time: float
    node: str
    id: str
    service: str
    allocation: str | None
    reason: str
    detail: str
    outcome: str | None  # None if the process ended before it knew.
    registration: dict[str, Any]


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, findings: Sequence[Finding]) -> None:
        rows = [{**_row(finding), "time": time.time(), "registration": _registration(finding)} for finding in findings]

        def insert(connection: sqlite3.Connection) -> None:
            # A removal that fails in every pass keeps one record, or it would push all others out.
            connection.executemany(f"DELETE FROM journal WHERE number = ({_LAST}) AND outcome = 'failed'", rows)
            connection.executemany(
                "INSERT INTO journal VALUES"
                " (NULL, :time, :node, :id, :service, :allocation, :reason, :detail, NULL, :registration)",
                rows,
            )
            connection.execute("DELETE FROM journal WHERE number <= (SELECT max(number) FROM journal) - ?", [LIMIT])

        self._database.write(insert)

    def finish(self, findings: Sequence[Finding]) -> None:
        update = f"UPDATE journal SET outcome = :outcome, detail = :detail WHERE number = ({_LAST}) AND outcome IS NULL"
        self._database.write(lambda connection: connection.executemany(update, [_row(f) for f in findings]))

    def records(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        service: str | None = None,
        reason: str | None = None,
        entry_id: str | None = None,
        limit: int = LIMIT,
    ) -> FoundOrUnknown[list[Record]]:
        """Newest first. `service` is a glob; times are Unix times."""
        filters = {"time >=": since, "time <=": until, "service GLOB": service, "reason =": reason, "id =": entry_id}
        given = {test: value for test, value in filters.items() if value is not None}
        query = (
            "SELECT time, node, id, service, allocation, reason, detail, outcome, registration FROM journal"
            f" WHERE {' AND '.join(['1', *(f'{test} ?' for test in given)])} ORDER BY number DESC LIMIT ?"
        )
        read = self._database.read(lambda connection: connection.execute(query, [*given.values(), limit]).fetchall())
        if isinstance(read, Found):
            return Found([Record(*(*row[:-1], json.loads(row[-1]))) for row in read.value])
        return Found([]) if isinstance(read, Absent) else read


def _row(finding: Finding) -> dict[str, Any]:
    return finding.as_json() | {"detail": redact(finding.detail)}


def _registration(finding: Finding) -> str:
    other = {"kind": finding.kind, "record": finding.record} if finding.record else {}
    return redact(json.dumps(finding.entry.registration.whole if finding.entry else other, ensure_ascii=False))
