"""The document at /v1/status. It is filtered and cut here, so that a browser never gets a whole catalog."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any, TypeVar

from reconciler import __version__
from reconciler.config.settings import Settings
from reconciler.daemon.status import DaemonStatus, TemplateState
from reconciler.model.entry import DECLARED_PREFIX
from reconciler.model.finding import Finding, Outcome, Verdict
from reconciler.model.policy import Scope
from reconciler.model.read import Unknown
from reconciler.model.report import JSON_VERSION, Report
from reconciler.state.activity import HOUR, read_activity
from reconciler.state.database import Database

T = TypeVar("T")
Json = dict[str, Any]
_HOURS = 24


def overview(settings: Settings, status: DaemonStatus, words: Sequence[str], limit: int) -> Json:
    """Each list has at most `limit` rows, each of which contains all the words."""
    now, report = time.time(), status.report or Report(settings.scope)
    observation = report.observation

    def finding_row(finding: Finding) -> Json:
        return {**finding.as_json(), "state": _state(finding), "passing": report.passing(finding)}

    def matching_rows(items: Iterable[T], text: Callable[[T], str], row: Callable[[T], Json]) -> Json:
        matching = list(items)
        for word in map(str.casefold, words):
            matching = [item for item in matching if word in text(item).casefold()]
        return {"total": len(matching), "rows": [row(item) for item in matching[:limit]]}

    own = report.findings if settings.jobs else ()
    declared = (f for f in own if f.id.startswith(DECLARED_PREFIX) and f.outcome is not Outcome.REMOVED)
    templates = sorted(status.templates, key=lambda state: (not state.error, state.destination))
    return {
        "version": JSON_VERSION,
        "release": __version__,
        "time": now,
        "scope": settings.scope,
        "dry_run": settings.dry_run,
        "datacenter": observation.datacenter if observation else None,
        "node": observation.nodes[0].name if observation and settings.scope is Scope.NODE else None,
        "health": status.health(),
        "leader": status.leader or None,
        "other_namespaces": bool(report.namespace_limit),
        "counts": _counts(report) if observation and not status.standby else None,
        "findings": matching_rows(_worst_first(report, include_kept=bool(words)), _finding_text, finding_row),
        "removals": _removals(Database(settings.state_dir), now, words, limit),
        "declared": matching_rows(declared, _finding_text, finding_row),
        "templates": matching_rows(templates, _template_text, asdict),
    }


def _state(finding: Finding) -> str:
    if finding.stale:
        return "stale"
    if finding.outcome is Outcome.REMOVED:
        return "removed"
    if finding.verdict is Verdict.KEEP or finding.outcome is Outcome.REGISTERED:
        return "kept"
    return "held" if finding.verdict is Verdict.HOLD else "missing"


def _counts(report: Report) -> Json:
    states = Counter(map(_state, report.notable))
    counts = {state: states[state] for state in ("stale", "missing", "held")}
    return {
        **counts,
        "stale_passing": sum(finding.stale and report.passing(finding) for finding in report.notable),
        "kept": len(report.findings) - states["removed"] - sum(counts.values()),
    }


def _worst_first(report: Report, *, include_kept: bool) -> Iterable[Finding]:
    # The pause key and the breaker turn `remove` into `hold`, and traffic matters more than which it is.
    notable = sorted(
        (f for f in report.notable if f.outcome not in {Outcome.REMOVED, Outcome.REGISTERED}),
        key=lambda f: not (f.stale and report.passing(f)),
    )
    if not include_kept:
        return notable
    shown = set(map(id, notable))
    return chain(notable, (f for f in report.findings if id(f) not in shown and f.outcome is not Outcome.REMOVED))


def _finding_text(f: Finding) -> str:
    return " ".join((_state(f), f.node, f.id, f.service, f.reason, f.outcome or "", f.detail))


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
