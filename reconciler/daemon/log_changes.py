"""Logs what differs from the last pass, so that the log is quiet while nothing changes."""

import logging

from reconciler.model.finding import NOT_AS_DECLARED, Kind, Outcome, Verdict
from reconciler.model.report import Report

log = logging.getLogger(__name__)

_MESSAGES = {
    Verdict.REMOVE: "stale entry stays",
    Verdict.REGISTER: "service not registered",
    Verdict.MISSING: "service missing",
    Verdict.HOLD: "entry held",
    Verdict.KEEP: "entry only in the catalog",
}
_MAX_LOGGED = 100  # An outage holds every entry of a fleet at once.


def log_changes(before: Report | None, report: Report) -> None:
    before = before or Report(report.scope)
    for warning in (*report.warnings, *report.degraded):
        if warning not in (*before.warnings, *before.degraded):
            log.warning("needs attention", extra={"cause": warning})

    logged = {str(problem) for problem in report.problems}
    known = {(f.node, f.id, f.reason, f.outcome) for f in before.notable}
    new = [
        f
        for f in report.notable
        if (f.node, f.id, f.reason, f.outcome) not in known
        and f.outcome not in {Outcome.REMOVED, Outcome.REGISTERED}  # Logged where it is done.
        and f.detail not in logged
    ]
    for finding in new[:_MAX_LOGGED]:
        level = logging.WARNING if finding.stale or finding.outcome else logging.INFO
        fields = {name: value for name, value in finding.as_json().items() if value}
        if finding.kind is not Kind.SERVICE:
            log.log(level, "leftover stays", extra={"kind": finding.kind, **fields})
        elif finding.verdict is Verdict.KEEP and finding.reason in NOT_AS_DECLARED:
            log.log(level, "service not as declared", extra=fields)
        else:
            log.log(level, _MESSAGES[finding.verdict], extra=fields)
    if len(new) > _MAX_LOGGED:
        log.info("more findings changed", extra={"count": len(new) - _MAX_LOGGED})
