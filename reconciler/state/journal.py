"""What was removed and why, written before the removal so that a crash cannot hide one."""

import json
import re
import sqlite3
import time
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from reconciler.config.redaction import redact
from reconciler.model.entry import Checks, Layer
from reconciler.model.finding import Finding, Kind, Outcome, Reason
from reconciler.model.read import Absent, Found, FoundOrUnknown
from reconciler.state.database import Database, Write

LIMIT = 50_000  # Records, of about 1 kB each.
_LAST = "SELECT max(number) FROM journal WHERE id = :id AND node = :node AND kind = :kind"
_CHECK_FIELDS = ("CheckID", "Name", "Type", "Status", "Notes", "ServiceID", "ServiceName")
_DEFINITION_FIELDS = {
    *("HTTP", "Method", "TCP", "TCPUseTLS", "UDP", "GRPC", "GRPCUseTLS", "TLSServerName", "TLSSkipVerify"),
    *("Interval", "Timeout", "TTL", "DeregisterCriticalServiceAfter", "DisableRedirects", "OutputMaxSize"),
}
_PRIVATE_IN_URL = re.compile(r"(?<=//)[^/]*@|[?#].*", re.DOTALL)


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
    kind: str
    layers: list[str] | None  # None for all but an entry, and if they were not recorded.
    checks: list[dict[str, Any]] | None  # None if they were not read.

    @property
    def is_removal(self) -> bool:
        return self.outcome != Outcome.REGISTERED and self.reason not in {Reason.NOT_REGISTERED, Reason.SERVICE_CHANGED}


_COLUMNS = [column.name for column in fields(Record)]


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, findings: Sequence[Finding], checks: Checks | None = None) -> None:
        """A finding that has its outcome already needs no `finish`."""
        rows = [_row(finding) | _stored(finding, (checks or {}).get(finding.key)) for finding in findings]
        statement = f"INSERT INTO journal ({', '.join(_COLUMNS)}) VALUES (:{', :'.join(_COLUMNS)})"

        def insert(connection: sqlite3.Connection) -> None:
            connection.executemany(statement, [_after_earlier_try(connection, row) for row in rows])
            connection.execute("DELETE FROM journal WHERE number <= (SELECT max(number) FROM journal) - ?", [LIMIT])

        self._write(insert, len(rows))

    def finish(self, findings: Sequence[Finding], checks_in_doubt: Container[str] = ()) -> None:
        """The records of the entries whose keys are in `checks_in_doubt` will not say what checks they had."""
        rows = [_row(finding) | {"in_doubt": finding.key in checks_in_doubt} for finding in findings]
        update = (
            "UPDATE journal SET outcome = :outcome, detail = :detail,"
            " checks = CASE WHEN :in_doubt AND checks = '[]' THEN NULL ELSE checks END"
            f" WHERE number = ({_LAST}) AND outcome IS NULL"
        )
        self._write(lambda connection: connection.executemany(update, rows), len(rows))

    def catch_up(self) -> bool:
        """Repeats the writes that failed. Returns False if they fail again."""
        return self._write(lambda _: None, 0)

    def _write(self, write: Write, rows: int) -> bool:
        backlog = self._database.backlog

        def in_order(connection: sqlite3.Connection) -> None:
            backlog.replay(connection)
            write(connection)

        written = isinstance(self._database.write(in_order), Found)
        if written:
            backlog.clear()
        elif rows:
            backlog.add(write, rows)
        return written

    def records(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        service: str | None = None,
        reason: str | None = None,
        entry_id: str | None = None,
        id_part: str | None = None,
        limit: int = LIMIT,
    ) -> FoundOrUnknown[list[Record]]:
        """Newest first. `service` is a glob; times are Unix times."""
        filters = {"time >= ?": since, "time <= ?": until, "service GLOB ?": service, "reason = ?": reason}
        filters |= {"id = ?": entry_id, "instr(id, ?)": id_part}
        given = {test: value for test, value in filters.items() if value is not None}
        query = (
            f"SELECT {', '.join(_COLUMNS)} FROM journal"
            f" WHERE {' AND '.join(['1', *given])} ORDER BY number DESC LIMIT ?"
        )
        read = self._database.read(lambda connection: connection.execute(query, [*given.values(), limit]).fetchall())
        if isinstance(read, Found):
            return Found(list(map(_record, read.value)))
        return Found([]) if isinstance(read, Absent) else read


def _row(finding: Finding) -> dict[str, Any]:
    return finding.as_json() | {"kind": finding.kind, "detail": redact(finding.detail)}


def _stored(finding: Finding, checks: list[dict[str, Any]] | None) -> dict[str, Any]:
    registration = _without_secrets(finding.registration) if finding.kind is Kind.CHECK else finding.registration
    return {
        "time": time.time(),
        "registration": _as_text(registration),
        "layers": _as_text(finding.entry.layers) if finding.entry else None,
        "checks": None if checks is None else _as_text(list(map(_without_secrets, checks))),
    }


def _as_text(value: object) -> str:
    return redact(json.dumps(value, ensure_ascii=False))


def _after_earlier_try(connection: sqlite3.Connection, row: dict[str, Any]) -> dict[str, Any]:
    """A try that failed or was cut short may have taken the entry off its agent. Only its record says so."""
    query = f"SELECT number, outcome, registration, layers, checks FROM journal WHERE number = ({_LAST})"
    earlier = connection.execute(f"{query} AND (outcome IS NULL OR outcome = 'failed')", row).fetchone()
    if earlier is None:
        return row
    number, outcome, registration, layers, checks = earlier
    if outcome:  # A removal that fails in every pass keeps one record, or it would push all others out.
        connection.execute("DELETE FROM journal WHERE number = ?", [number])
    if Layer.AGENT in (layers or "") and Layer.AGENT not in (row["layers"] or ""):
        with suppress(ValueError, AttributeError):  # A damaged record must not stop a removal.
            if json.loads(registration).get("CreateIndex") == json.loads(row["registration"]).get("CreateIndex"):
                return row | {"layers": layers, "checks": checks or row["checks"]}
    return row


def _record(row: Sequence[Any]) -> Record:
    values = dict(zip(_COLUMNS, row, strict=True))
    values |= {name: json.loads(values[name] or "null") for name in ("registration", "layers", "checks")}
    return Record(**values)


def _without_secrets(check: Mapping[str, Any]) -> dict[str, Any]:
    """A check's output, headers and body, and its URL's password and query, may each hold a secret."""
    kept = {name: check[name] for name in _CHECK_FIELDS if check.get(name)}
    given = {name: value for name, value in (check.get("Definition") or {}).items() if value and value != "0s"}
    definition = {name: value for name, value in given.items() if name in _DEFINITION_FIELDS}
    if url := definition.get("HTTP"):
        definition["HTTP"] = _PRIVATE_IN_URL.sub("", str(url))
    return (
        kept | ({"Definition": definition} if definition else {}) | ({"Omitted": True} if definition != given else {})
    )
