"""The document at /v1/status. It is filtered and cut here, so that a browser never gets a whole catalog."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any, TypeVar

from reconciler import __version__
from reconciler.config.settings import Settings
from reconciler.daemon.status import DaemonStatus
from reconciler.model.entry import DECLARED_PREFIX
from reconciler.model.finding import NOT_AS_DECLARED, STILL_OFFERED, Finding, Kind, Outcome, Reason, Verdict
from reconciler.model.observation import PAUSE_KEY
from reconciler.model.policy import Scope
from reconciler.model.read import Unknown
from reconciler.model.report import JSON_VERSION, Report, TemplateState
from reconciler.state.activity import HOUR, read_activity
from reconciler.state.database import Database

T = TypeVar("T")
Json = dict[str, Any]
_HOURS = 24
_STATE = "state:"  # A word that starts so selects findings by their state alone.


def overview(
    settings: Settings,
    status: DaemonStatus,
    pause: str | None,
    silent: Sequence[Unknown],
    terms: Sequence[str],
    limit: int,
) -> Json:
    """Each list has at most `limit` rows, each of which matches all the terms.

    `pause` is the pause key's text. `silent` has the agents that do not answer now, which a pass may not have noticed.
    """
    now, report = time.time(), status.report or Report(settings.scope)
    observation, terms = report.observation, [term.casefold() for term in terms]
    words = [term for term in terms if not term.startswith(_STATE)]
    states = {term.removeprefix(_STATE) for term in terms if term.startswith(_STATE)}
    nodes = observation.nodes if observation else ()
    read_nodes = {node.name for node in nodes if node.whole and node.failing is not None}

    def finding_row(finding: Finding) -> Json:
        known = {"passing": report.passing(finding), "node_read": finding.node in read_nodes}
        return {**finding.as_json(), "kind": finding.kind, "state": _state(finding), **known}

    def matching_rows(items: Iterable[T], text: Callable[[T], str], row: Callable[[T], Json]) -> Json:
        matching = list(items)
        for word in words:
            matching = [item for item in matching if word in text(item).casefold()]
        return {"total": len(matching), "rows": [row(item) for item in matching[:limit]]}

    def matching_findings(findings: Iterable[Finding]) -> Json:
        wanted = (f for f in findings if not states or _state(f) in states or ("held" in states and f.brake))
        return matching_rows(wanted, _finding_text, finding_row)

    own = report.entries if settings.jobs else ()
    declared = (f for f in own if f.id.startswith(DECLARED_PREFIX) and f.outcome is not Outcome.REMOVED)
    services = (f for f in chain(report.by_urgency, report.kept if terms else ()) if f.kind is Kind.SERVICE)
    leftovers = (f for f in chain(report.by_urgency, report.kept if words else ()) if f.kind is not Kind.SERVICE)
    templates = sorted(status.templates, key=lambda state: (not state.error, state.destination))
    failed = {problem.source for problem in (*report.problems, *silent)}
    consul_read = observation and not settings.no_consul and "consul" not in failed
    return {
        "version": JSON_VERSION,
        "release": __version__,
        "time": now,
        "scope": settings.scope,
        "dry_run": settings.dry_run,
        "no_consul": settings.no_consul,
        "datacenter": (observation and observation.datacenter) or None,
        "node": nodes[0].name if nodes and settings.scope is Scope.NODE else None,
        "health": _health(status, silent),
        "leader": status.leader or None,
        "pause": None if pause is None else {"key": PAUSE_KEY, "note": pause},
        "other_namespaces": bool(report.namespace_limit),
        "counts": _counts(report) if consul_read and not status.standby else None,
        "findings": matching_findings(services),
        "leftovers": matching_findings(leftovers) | _leftover_counts(report),
        "removals": _removals(Database(settings.state_dir), now, words, limit),
        "declared": matching_findings(declared),
        "templates": matching_rows(templates, _template_text, asdict),
    }


def _health(status: DaemonStatus, silent: Sequence[Unknown]) -> Json:
    health, known = status.health(), {problem.source for problem in status.problems}
    news = [str(problem) for problem in silent if problem.source not in known]
    return health | {"status": "failing", "causes": [*news, *health["causes"]]} if news else health


def _state(finding: Finding) -> str:
    if finding.leaked:
        return "stale"
    if finding.outcome is Outcome.REMOVED:
        return "removed"
    if finding.verdict is Verdict.KEEP and finding.reason in NOT_AS_DECLARED:
        return "mismatched"
    if finding.verdict is Verdict.KEEP or finding.outcome is Outcome.REGISTERED:
        return "kept"
    return "held" if finding.verdict is Verdict.HOLD else "missing"


def _counts(report: Report) -> Json:
    by_state = defaultdict[str, list[Finding]](list)
    for finding in (finding for finding in report.notable if finding.kind is Kind.SERVICE):
        by_state[_state(finding)].append(finding)
    counts = {state: len(by_state[state]) for state in ("stale", "missing", "mismatched", "held")}
    return {
        **counts,
        "stale_passing": len(report.stale_and_passing),
        "held_back": sum(bool(f.brake) for f in by_state["stale"]),
        "no_traffic": sum(f.reason not in STILL_OFFERED for f in by_state["mismatched"]),
        "unresolved": sum(f.reason is Reason.DNS_UNRESOLVED for f in by_state["mismatched"]),
        "kept": len(report.entries) - len(by_state["removed"]) - sum(counts.values()),
    }


def _leftover_counts(report: Report) -> Json:
    found = [finding for finding in report.notable if finding.kind is not Kind.SERVICE]
    return {
        "stale": Counter(f.kind for f in found if _state(f) == "stale"),
        "held": sum(_state(f) == "held" for f in found),
        "mismatched": sum(_state(f) == "mismatched" for f in found),
    }


def _finding_text(f: Finding) -> str:
    held = "held" if f.verdict is Verdict.HOLD else ""  # Also what a brake holds, whose state is `stale`.
    kind = "" if f.kind is Kind.SERVICE else f.kind
    return " ".join((_state(f), held, kind, f.node, f.id, f.service, f.reason, f.outcome or "", f.detail))


def _template_text(state: TemplateState) -> str:
    return f"{state.job} {state.task} {state.destination} {state.error}"


def _removals(database: Database, now: float, words: Sequence[str], limit: int) -> Json:
    since = (int(now) // HOUR - _HOURS + 1) * HOUR
    read = read_activity(database, since, words, limit)
    if isinstance(read, Unknown):
        return {"problem": str(read), "hours": [], "rows": []}
    starts = range(since, since + _HOURS * HOUR, HOUR)
    hours = [{"time": start, "removed": read.value.removed_by_hour.get(start, 0)} for start in starts]
    return {"problem": None, "hours": hours, "rows": read.value.latest}
