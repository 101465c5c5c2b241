"""Prints a report as JSON, or as a table with the problems first. The hooks use it, so it does not import rich."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import click
import msgspec

from reconciler.config.redaction import redact
from reconciler.model.finding import NOT_AS_DECLARED, Finding, Kind, Outcome, Reason, Verdict
from reconciler.model.policy import Scope
from reconciler.model.report import Report

_MAX_ROWS = 200  # Rows; `--json` has them all.
_FINDINGS_PER_WRITE = 1000
_LEFTOVERS = {
    Kind.CHECK: ("Checks that only the catalog has", "CHECK ID"),
    Kind.NOMAD_SERVICE: ("Nomad's registry", "ID IN NOMAD'S REGISTRY"),
    Kind.NODE: ("Dead nodes", "DEAD NODE"),
}
_COLOURS = {"remove": "red", "failed": "red", "returned": "red", "removed": "green", "registered": "green"}


def say(text: str = "", *, err: bool = False) -> None:
    """Styles are dropped in a pipe, and with NO_COLOR."""
    click.echo(redact(text), err=err, color=False if os.environ.get("NO_COLOR") else None)


def printable(text: str) -> str:
    """A service's name must not be able to move the cursor or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say_json(document: object) -> None:
    click.echo(redact(json.dumps(document)))


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def show(report: Report, as_json: bool) -> None:
    for warning in report.warnings:
        say(f"warning: {printable(warning)}", err=True)
    for problem in (*report.problems, *report.job_errors):
        say(f"error: {printable(str(problem))}", err=True)
    if report.paused:
        say(f"warning: {printable(report.pause_notice)}", err=True)
    if report.breaker:
        say(f"warning: the breaker is open: {printable(report.breaker)}", err=True)
    if as_json:
        _say_report(report)
    elif report.findings or report.leftovers or report.complete:
        tokens = sorted((t for t in report.tokens or () if t.verdict is not Verdict.KEEP), key=lambda t: not t.stale)
        _table(report, report.notable, nodes=report.scope is Scope.CLUSTER)
        _table(report, tokens, nodes=False, id_header="TOKEN ACCESSOR")
        leftovers = {kind: [f for f in report.notable_leftovers if f.kind is kind] for kind in _LEFTOVERS}
        for kind, (_, id_header) in _LEFTOVERS.items():
            _table(report, leftovers[kind], nodes=report.scope is Scope.CLUSTER, id_header=id_header)
        say(_summary(report))
        if tokens:
            say(f"Identity tokens: {_counts(report.tokens or ())}.")
        for kind, (title, _) in _LEFTOVERS.items():
            if counts := _counts(f for f in report.leftovers if f.kind is kind):
                say(f"{title}: {counts}.")


def _say_report(report: Report) -> None:
    """Writes the findings in batches: a fleet's text in one piece would take more memory than the pass."""
    head = json.dumps(replace(report, findings=()).as_json())
    click.echo(redact(head.removesuffix("]}")), nl=False)
    for at in range(0, len(report.findings), _FINDINGS_PER_WRITE):
        part = _dumps([finding.as_json() for finding in report.findings[at : at + _FINDINGS_PER_WRITE]])
        click.echo((", " * bool(at) + redact(part[1:-1])).encode(), nl=False)  # Text would be searched for styles.
    click.echo("]}")


def _dumps(document: object) -> str:
    """As `json.dumps`, in a fifth of the time where there is nothing but ASCII to write."""
    try:
        return msgspec.json.format(msgspec.json.encode(document), indent=0).decode("ascii")
    except UnicodeError:
        return json.dumps(document)


def _table(report: Report, notable: Sequence[Finding], *, nodes: bool, id_header: str = "ID") -> None:
    findings = notable[:_MAX_ROWS]
    if not findings:
        return
    rows = [[_word(f), f.service, *[f.node] * nodes, f.reason, f.id] for f in findings]
    header, *lines = columns([["VERDICT", "SERVICE", *["NODE"] * nodes, "REASON", id_header], *rows])
    say(click.style(header, bold=True))
    indent = " " * header.index("SERVICE")
    for finding, line in zip(findings, lines, strict=True):
        word = _word(finding)
        say(click.style(word, fg=_COLOURS.get(word, "yellow"), bold=True) + line.removeprefix(word))
        routed = f"; {report.traffic_note(finding)}" if finding.stale and report.passing(finding) else ""
        say(indent + click.style(printable(finding.detail) + routed, dim=True))
    if len(notable) > _MAX_ROWS:
        say(f"... and {len(notable) - _MAX_ROWS} more; --json lists them all")
    say()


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
    summary, words = _counts(report.findings) or "No entries", set(map(_word, report.findings))
    if not report.complete:
        return f"{summary}. Incomplete: not everything could be seen."
    if Verdict.REMOVE in words.union(map(_word, report.leftovers)):
        stopping = any(finding.reason is Reason.HOST_STOPPING for finding in report.findings)
        ending = "." if stopping else "; `sync` removes them, unless dry_run is set."
        return f"{summary}. Nothing was changed{ending}"
    leaked = any(token.stale or token.reason is Reason.NOT_ENABLED for token in report.tokens or ())
    clean = words.union(map(_word, report.leftovers)) <= {Verdict.KEEP} and not leaked
    if differing := sum(f.verdict is Verdict.KEEP and f.reason in NOT_AS_DECLARED for f in report.notable):
        return f"{summary}, {differing} of them unreachable or not as declared."
    where = " in the default namespace; others were not checked" if report.namespace_limit else ""
    return f"{summary}." + f" Nothing is stale{where}." * clean
