"""Prints a report as JSON, or as a table with the problems first. The hooks use it, so it does not import rich."""

import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import click
import msgspec

from reconciler.config.redaction import redact
from reconciler.config.systemd_journal import goes_to_journal, with_priority
from reconciler.model.errors import ReconcilerError
from reconciler.model.finding import NO_TRAFFIC, NOT_AS_DECLARED, WORDS, Finding, Kind, Outcome, Reason, Verdict
from reconciler.model.policy import Scope
from reconciler.model.report import JSON_VERSION, Report

_MAX_ROWS = 200  # Rows; `--json` has them all.
_FINDINGS_PER_WRITE = 1000
_COLOURS = {"remove": "red", "failed": "red", "returned": "red", "removed": "green", "registered": "green"}


def say(text: str = "", *, err: bool = False) -> None:
    """Styles are dropped in a pipe, and with NO_COLOR."""
    click.echo(redact(text), err=err, color=False if os.environ.get("NO_COLOR") else None)


def printable(text: str) -> str:
    """A service's name must not be able to move the cursor or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(with_priority(f"warning: {printable(warning)}", logging.WARNING, sys.stderr), err=True)


def say_errors(errors: Iterable[object]) -> None:
    for error in errors:
        say(with_priority(f"error: {printable(str(error))}", logging.ERROR, sys.stderr), err=True)


def say_difference(lines: Iterable[str]) -> None:
    colours = {"+": "green", "-": "red", "@": "cyan"}
    for line in lines:
        say(click.style("\t".join(map(printable, line.split("\t"))), fg=colours.get(line[:1])))


def say_json(document: dict[str, object]) -> None:
    click.echo(redact(json.dumps({"version": JSON_VERSION, **document})))


def confirm(question: str, refusal: str) -> None:
    with suppress(click.Abort):
        if click.confirm(question, err=True):
            return
    raise ReconcilerError(refusal)


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def show(report: Report, as_json: bool, *, hook: bool = False) -> None:
    say_warnings(report.warnings)
    faults = report.faults(hook=hook)
    for problem in report.problems:
        if problem not in faults:
            say(f"going on without Nomad: {printable(problem.cause)}", err=True)
    say_errors((*faults, *report.job_errors))
    if report.paused:
        say_warnings([report.pause_notice])
    if report.breaker:
        say_warnings([f"the breaker is open: {report.breaker}"])
    if as_json:
        _say_report(report)
    elif report.findings or report.complete:
        for kind in Kind:
            _table(report, kind)
        say(_summary(report))
        for kind, words in WORDS.items():
            if kind is not Kind.SERVICE and (counts := _counts(found := report.of_kind(kind))):
                unreachable = sum(finding.reason in NO_TRAFFIC for finding in found)
                say(f"{words.title}: {counts}" + (f", {unreachable} of them unreachable." if unreachable else "."))


def _say_report(report: Report) -> None:
    """Writes the findings in batches: a fleet's text in one piece would take more memory than the pass."""
    others = tuple(finding for finding in report.findings if finding.kind is not Kind.SERVICE)
    head = json.dumps(replace(report, findings=others, fleet_breaker=report.breaker).as_json(with_output=True))
    click.echo(redact(head.removesuffix("]}")), nl=False)
    for at in range(0, len(report.entries), _FINDINGS_PER_WRITE):
        part = _dumps([finding.as_json(with_output=True) for finding in report.entries[at : at + _FINDINGS_PER_WRITE]])
        separator = ", " if at else ""
        click.echo((separator + redact(part[1:-1])).encode(), nl=False)  # Text would be searched for styles.
    click.echo("]}")


def _dumps(document: object) -> str:
    """As `json.dumps`, in a fifth of the time where there is nothing but ASCII to write."""
    try:
        return msgspec.json.format(msgspec.json.encode(document), indent=0).decode("ascii")
    except UnicodeError:
        return json.dumps(document)


def _table(report: Report, kind: Kind) -> None:
    notable = [finding for finding in report.notable if finding.kind is kind]
    if _log_is_beside_the_output():
        notable = [finding for finding in notable if finding.outcome is not Outcome.REMOVED]
    findings = notable[:_MAX_ROWS]
    if not findings:
        return
    rows = [["VERDICT", "SERVICE", "NODE", "REASON", WORDS[kind].id_header]]
    rows += [[_word(f), f.service, f.node, f.reason, f.id] for f in findings]
    if report.scope is Scope.NODE or not any(finding.node for finding in findings):
        rows = [[*row[:2], *row[3:]] for row in rows]
    header, *lines = columns(rows)
    say(click.style(header, bold=True))
    indent = " " * header.index("SERVICE")
    for finding, line in zip(findings, lines, strict=True):
        word = _word(finding)
        say(click.style(word, fg=_COLOURS.get(word, "yellow"), bold=True) + line.removeprefix(word))
        routed = f"; {report.traffic_note(finding)}" if finding.stale and report.passing(finding) else ""
        say(indent + click.style(printable(finding.detail) + routed, dim=True))
        if finding.output:
            say(indent + click.style(f"output: {printable(finding.output)}", dim=True))
    if len(notable) > _MAX_ROWS:
        say(f"... and {len(notable) - _MAX_ROWS} more; --json lists them all")
    say()


def _log_is_beside_the_output() -> bool:
    """Whether the journal gets both, and so has each removal from the log already."""
    logs_removals = logging.getLogger("reconciler").isEnabledFor(logging.INFO)
    return logs_removals and goes_to_journal(sys.stdout) and goes_to_journal(sys.stderr)


def _word(finding: Finding) -> str:
    return finding.outcome or finding.verdict


def _counts(findings: Iterable[Finding]) -> str:
    words: dict[str, str] = {
        Outcome.REMOVED: "removed",
        Outcome.REGISTERED: "registered",
        Outcome.FAILED: "failed",
        Outcome.RETURNED: "returned",
        Verdict.REMOVE: "to remove",
        Verdict.REGISTER: "to register",
        Verdict.MISSING: "missing",
        Verdict.HOLD: "held",
        Verdict.KEEP: "kept",
    }
    counts = Counter(map(_word, findings))
    return ", ".join(f"{counts[key]} {word}" for key, word in words.items() if counts[key])


def _summary(report: Report) -> str:
    summary, words = _counts(report.entries) or "No entries", set(map(_word, report.findings))
    if not report.complete:
        return f"{summary}. Incomplete: not everything could be seen."
    if Verdict.REMOVE in words:
        stopping = any(finding.reason is Reason.HOST_STOPPING for finding in report.findings)
        ending = "." if stopping else "; `sync` removes them, unless dry_run is set."
        return f"{summary}. Nothing was changed{ending}"
    unreachable = [f for f in report.notable if f.verdict is Verdict.KEEP and f.reason in NOT_AS_DECLARED]
    if differing := sum(finding.kind is Kind.SERVICE for finding in unreachable):
        return f"{summary}, {differing} of them unreachable or not as declared."
    if unreachable or not words <= {Verdict.KEEP}:
        return f"{summary}."
    where = " in the default namespace; others were not checked" if report.namespace_limit else ""
    return f"{summary}. Nothing is stale{where}."
