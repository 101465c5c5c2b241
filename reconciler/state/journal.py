"""What was removed and why, written before the removal so that a crash cannot hide one."""

import json
import re
import sqlite3
import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reconciler.config.redaction import redact
from reconciler.model.finding import Finding, Kind, Outcome, Reason
from reconciler.model.read import Absent, Found, FoundOrUnknown
from reconciler.state.backlog import Write
from reconciler.state.database import Database

LIMIT = 50_000  # Records, of about 1 kB each.
_LAST = "SELECT max(number) FROM journal WHERE id = :id AND node = :node"
_MORE = "_journal"
_CHECK_FIELDS = ("CheckID", "Name", "Type", "Status", "Notes", "ServiceID", "ServiceName")
_DEFINITION_FIELDS = {
    *("HTTP", "Method", "TCP", "TCPUseTLS", "UDP", "GRPC", "GRPCUseTLS", "TLSServerName", "TLSSkipVerify"),
    *("Interval", "Timeout", "TTL", "DeregisterCriticalServiceAfter", "DisableRedirects", "OutputMaxSize"),
}
_PRIVATE_IN_URL = re.compile(r"(?<=//)[^/]*@|[?#].*", re.DOTALL)

Checks = dict[str, list[dict[str, Any]]]  # By entry key. It lacks an entry whose checks were not read.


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
    layers: list[str] | None  # None if the record does not say.
    checks: list[dict[str, Any]] | None  # Likewise.

    @property
    def is_removal(self) -> bool:
        return self.outcome != Outcome.REGISTERED and self.reason not in {Reason.NOT_REGISTERED, Reason.SERVICE_CHANGED}


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, findings: Sequence[Finding], checks: Checks | None = None) -> None:
        """A finding that has its outcome already needs no `finish`."""
        rows = [{**_row(f), "time": time.time(), "registration": _stored(f, checks or {})} for f in findings]

        def insert(connection: sqlite3.Connection) -> None:
            # A removal that fails in every pass keeps one record, or it would push all others out.
            connection.executemany(f"DELETE FROM journal WHERE number = ({_LAST}) AND outcome = 'failed'", rows)
            connection.executemany(
                "INSERT INTO journal VALUES"
                " (NULL, :time, :node, :id, :service, :allocation, :reason, :detail, :outcome, :registration)",
                rows,
            )
            connection.execute("DELETE FROM journal WHERE number <= (SELECT max(number) FROM journal) - ?", [LIMIT])

        self._write(insert, len(rows))

    def finish(self, findings: Sequence[Finding], checks_in_doubt: Container[str] = ()) -> None:
        """The records of the entries whose keys are in `checks_in_doubt` will not say what checks they had."""
        rows = [_row(f) | {"registration": _stored(f, {}) if f.key in checks_in_doubt else None} for f in findings]
        update = (
            "UPDATE journal SET outcome = :outcome, detail = :detail,"
            f" registration = coalesce(:registration, registration) WHERE number = ({_LAST}) AND outcome IS NULL"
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
            "SELECT time, node, id, service, allocation, reason, detail, outcome, registration FROM journal"
            f" WHERE {' AND '.join(['1', *given])} ORDER BY number DESC LIMIT ?"
        )
        read = self._database.read(lambda connection: connection.execute(query, [*given.values(), limit]).fetchall())
        if isinstance(read, Found):
            return Found(list(map(_record, read.value)))
        return Found([]) if isinstance(read, Absent) else read


def _row(finding: Finding) -> dict[str, Any]:
    return finding.as_json() | {"detail": redact(finding.detail)}


def _stored(finding: Finding, checks: Checks) -> str:
    """Returns the `registration` column. What format 1 has no column for goes under one more key."""
    if entry := finding.entry:
        listed = checks.get(entry.key)
        more: dict[str, Any] = {"layers": entry.layers, "checks": listed and list(map(_without_secrets, listed))}
        registration = entry.registration.whole
    else:
        more, registration = {"kind": finding.kind}, dict(finding.record or {})
        if finding.kind is Kind.CHECK:
            registration = _without_secrets(registration)
    return redact(json.dumps(registration | {_MORE: more}, ensure_ascii=False))


def _record(row: Sequence[Any]) -> Record:
    registration = json.loads(row[-1])
    more = registration.pop(_MORE, {})
    kind = more.get("kind", Kind.SERVICE if row[1] else Kind.TOKEN)  # In an old record, only a token has no node.
    return Record(*(*row[:-1], registration, kind, more.get("layers"), more.get("checks")))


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
