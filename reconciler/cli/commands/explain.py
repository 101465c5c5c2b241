import sys
from dataclasses import replace
from typing import Any

import click

from reconciler.cli.commands.history import format_time, record_json
from reconciler.cli.context import CommandContext, execute, settings_from
from reconciler.cli.options import CLUSTER_OPTIONS, PASS_OPTIONS, options
from reconciler.cli.output import columns, printable, say, say_errors, say_json, say_warnings
from reconciler.entries.explain import explain, explain_other
from reconciler.entries.explain_service import heading, step_rows, summary, way_json
from reconciler.entries.idle_jobs import why_nothing_runs
from reconciler.entries.lookup import DryPass, ambiguous, own_node, run_dry_pass
from reconciler.model.errors import ReconcilerError
from reconciler.model.finding import Finding, Kind
from reconciler.model.policy import Scope
from reconciler.model.read import Found
from reconciler.model.report import Report
from reconciler.model.traffic import State, key_of, may_be_diagnosed
from reconciler.plan.traffic.way import Way
from reconciler.state.journal import Journal, Record

_LABELS = {
    "kind": "Kind",
    "owner": "Owner",
    "nomad": "Nomad",
    "client": "Nomad client",
    "agent": "Agent",
    "catalog": "Catalog",
    "host": "Host",
}
_COLOURS: dict[str, str] = {State.OK: "green", State.FAILS: "red", State.CHANGING: "yellow"}
_MAX_RECORDS = 5


def not_blank(_: click.Context, __: click.Parameter, text: str) -> str:
    if not text.strip():
        raise click.BadParameter("it is empty; `plan --json` lists the IDs")
    return text


@click.command()
@click.argument("text", metavar="SERVICE|ID", callback=not_blank)
@click.option("--node", metavar="NAME", help="The entry's Consul node. Any other than this host's needs cluster scope.")
@options("scope", "json", "deadline", *CLUSTER_OPTIONS, *PASS_OPTIONS)
def command(text: str, node: str | None, as_json: bool, deadline: float | None, **flags: Any) -> None:
    """For a SERVICE, follows a request's way to each instance. ID is any that `plan` shows, or a unique part of it;
    one that is gone is looked up in the journal. Changes nothing.

    \b
    Examples:
      consul-reconciler explain web
      consul-reconciler explain 5f3c9a1e
    """
    sys.exit(execute(settings_from(flags), lambda context: _explain(context, text, node, as_json), deadline))


async def _explain(context: CommandContext, text: str, node: str | None, as_json: bool) -> int:
    without_consul = context.settings.no_consul and context.settings.scope is Scope.CLUSTER
    here = "" if without_consul else await own_node(context.agents)
    scope = context.settings.scope if node in {None, here} else Scope.CLUSTER
    dry_pass = await run_dry_pass(context.settings, scope, context.sweep)
    diagnoser = context.diagnoser(dry_pass.settings)
    if not any(finding.id == text and node in {None, finding.node} for finding in dry_pass.report.findings):
        report = await diagnoser.diagnose(dry_pass.report, text)
        if ways := [way for way in diagnoser.ways if node in {None, way.instance.finding.node}]:
            return _explain_service(context, replace(dry_pass, report=report), ways, as_json)
        if context.agents.nomad and (causes := await why_nothing_runs(context.agents.nomad, text)):
            raise ReconcilerError("\n".join([f"no instance of {text!r} runs", *causes]))
    report, finding = dry_pass.report, dry_pass.find(text, node, *Kind)
    if finding is None:  # The pass has no finding on what is not registered yet.
        waiting = {
            f.service for f in (await diagnoser.diagnose(report)).notable if text in f.id and node in {None, f.node}
        }
        if len(waiting) == 1:
            report = await diagnoser.diagnose(report, *waiting)
            return _explain_service(context, replace(dry_pass, report=report), diagnoser.ways, as_json)
    if finding and may_be_diagnosed(finding):
        report = await diagnoser.diagnose(report, finding.service)
        finding = next(other for other in report.findings if key_of(other) == key_of(finding))
    records = _records(context, finding.id, finding.node, exact=True) if finding else _records(context, text, node)
    if not finding and (not records or any(problem.source == "consul" for problem in report.problems)):
        hint = f"\ndid you mean the service {similar!r}?" if (similar := dry_pass.service_like(text)) else ""
        raise ReconcilerError(f"{dry_pass.not_found(text, node, 'nomad')}{hint}")

    explanation = _explanation(dry_pass, finding) if finding else {}
    say_errors(report.problems)
    if report.paused:
        say_warnings([report.pause_notice])
    if as_json:
        say_json(_document(report, [finding] if finding else [], explanation, records))
        return int(not report.complete)
    subject = finding or records[0]
    rows = [["Entry", subject.id]]
    if subject.service:
        rows.append(["Service", f"{subject.service}, on node {subject.node or 'unknown'}"])
    if finding:
        rows += [[label, explanation[key]] for key, label in _LABELS.items() if key in explanation]
        rows.append(["Verdict", f"{finding.outcome or finding.verdict} ({finding.reason}): {finding.detail}"])
        rows += [["Check's output", finding.output]] if finding.output else []
        rows += [["Rule", explanation["rule"]], ["What changes it", explanation["would_change"]]]
    else:
        asked = report.scope is Scope.CLUSTER or subject.node == here
        rows.append(["Catalog", "no longer has it" if asked else "was not asked"])
    rows += [["Journal", f"{format_time(r)} {r.outcome or 'interrupted'} ({r.reason}): {r.detail}"] for r in records]
    say("\n".join(columns(rows)))
    return int(not report.complete)


def _explain_service(context: CommandContext, dry_pass: DryPass, ways: list[Way], as_json: bool) -> int:
    report = dry_pass.report
    ways.sort(key=lambda way: (way.takes_traffic is not False, key_of(way.instance.finding)))
    say_errors(report.problems)
    say_warnings([report.pause_notice] if report.paused else [])
    if as_json:
        keys = {key_of(way.instance.finding) for way in ways}
        findings = [finding for finding in report.findings if key_of(finding) in keys]
        # A name that is part of only one ID has always given that entry's evidence.
        only = findings[0] if len(findings) == 1 and ways[0].instance.judged else None
        records = _records(context, only.id, only.node, exact=True) if only else []
        document = _document(report, findings, _explanation(dry_pass, only) if only else {}, records)
        taking = sum(way.takes_traffic is True for way in ways)
        say_json(document | {"instances": list(map(way_json, ways)), "taking_traffic": taking})
        return int(not report.complete)
    for way in ways:
        say(click.style(printable(heading(way)), bold=True))
        rows = list(step_rows(way))
        for (state, _, _), line in zip(rows, columns(rows), strict=True):
            say("  " + click.style(state, fg=_COLOURS.get(state), bold=True) + line.removeprefix(state))
        say()
    if report.scope is Scope.NODE:
        say("These are this host's instances; --scope cluster shows them all.")
    say(summary(ways))
    return int(not report.complete)


def _explanation(dry_pass: DryPass, finding: Finding) -> dict[str, str]:
    return explain(finding, dry_pass.evidence(finding)) if finding.kind is Kind.SERVICE else explain_other(finding)


def _document(
    report: Report, findings: list[Finding], explanation: dict[str, str], records: list[Record]
) -> dict[str, object]:
    keys = set(map(key_of, findings))
    shown = tuple(other for other in report.findings if key_of(other) in keys or other.kind is Kind.TOKEN)
    document = replace(report, findings=shown, fleet_breaker=report.breaker).as_json(with_output=True)
    return document | {"explanation": explanation or None, "history": list(map(record_json, records))}


def _records(context: CommandContext, text: str, node: str | None, *, exact: bool = False) -> list[Record]:
    read = Journal(context.database).records(entry_id=text if exact else None)
    records = [r for r in read.value if text in r.id and node in {None, r.node}] if isinstance(read, Found) else []
    records = [record for record in records if record.id == text] or records
    if len(entries := {(record.id, record.node) for record in records}) > 1:
        if all(record.service == text for record in records):
            raise ReconcilerError(f"no instance of {text!r} was found; `history` shows those that were removed")
        raise ambiguous(text, entries)
    return records[:_MAX_RECORDS]
