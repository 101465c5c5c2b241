import sys
from typing import TYPE_CHECKING, Any

import click

from reconciler.cli.options import CLUSTER_OPTIONS, PASS_OPTIONS, options

if TYPE_CHECKING:
    from reconciler.cli.context import CommandContext
    from reconciler.state.journal import Record

_LABELS = {
    "kind": "Kind",
    "owner": "Owner",
    "nomad": "Nomad",
    "client": "Nomad client",
    "agent": "Agent",
    "catalog": "Catalog",
    "host": "Host",
}
_MAX_RECORDS = 5


def not_blank(_: click.Context, __: click.Parameter, text: str) -> str:
    if not text.strip():
        raise click.BadParameter("it is empty; `plan --json` lists the IDs")
    return text


@click.command()
@click.argument("text", metavar="ID", callback=not_blank)
@click.option("--node", metavar="NAME", help="The entry's Consul node. Any other than this host's needs cluster scope.")
@options("scope", "json", "deadline", *CLUSTER_OPTIONS, *PASS_OPTIONS)
def command(text: str, node: str | None, as_json: bool, deadline: float | None, **flags: Any) -> None:
    """Show the evidence for one entry, and the rule that decides it.

    ID is any that `plan` shows, or a unique part of it; one that is gone is looked up in the journal. Changes nothing.

    \b
    Example:
      consul-reconciler explain 5f3c9a1e
    """
    from reconciler.cli.context import execute, settings_from

    sys.exit(execute(settings_from(flags), lambda context: _explain(context, text, node, as_json), deadline))


async def _explain(context: "CommandContext", text: str, node: str | None, as_json: bool) -> int:
    from dataclasses import replace

    from reconciler.cli.commands.history import format_time, record_json
    from reconciler.cli.output import columns, printable, say, say_json
    from reconciler.entries.explain import explain, explain_other
    from reconciler.entries.lookup import own_node, run_dry_pass
    from reconciler.model.finding import Kind
    from reconciler.model.policy import Scope

    without_consul = context.settings.no_consul and context.settings.scope is Scope.CLUSTER
    here = "" if without_consul else await own_node(context.agents)
    scope = context.settings.scope if node in {None, here} else Scope.CLUSTER
    dry_pass = await run_dry_pass(context.settings, scope, lambda settings: replace(context, settings=settings).sweep())
    report, finding = dry_pass.report, dry_pass.find_any_kind(text, node)
    records = _records(context, finding.id, finding.node, exact=True) if finding else _records(context, text, node)
    if not finding and (not records or any(problem.source == "consul" for problem in report.problems)):
        raise dry_pass.not_found(text, node)

    service = finding if finding and finding.kind is Kind.SERVICE else None
    explanation = explain(service, dry_pass.evidence(service)) if service else explain_other(finding) if finding else {}
    for problem in report.problems:
        say(f"error: {printable(str(problem))}", err=True)
    if report.paused:
        say(f"warning: {printable(report.pause_notice)}", err=True)
    if as_json:
        leftovers = tuple(other for other in report.leftovers if other is finding)
        document = replace(report, findings=(service,) if service else (), leftovers=leftovers).as_json()
        say_json(document | {"explanation": explanation or None, "history": list(map(record_json, records))})
        return int(not report.complete)
    subject = finding or records[0]
    rows = [["Entry", subject.id]]
    rows += [["Service", f"{subject.service}, on node {subject.node or 'unknown'}"]] * bool(subject.service)
    if finding:
        rows += [[label, explanation[key]] for key, label in _LABELS.items() if key in explanation]
        rows.append(["Verdict", f"{finding.outcome or finding.verdict} ({finding.reason}): {finding.detail}"])
        rows += [["Rule", explanation["rule"]], ["What changes it", explanation["would_change"]]]
    else:
        asked = report.scope is Scope.CLUSTER or subject.node == here
        rows.append(["Catalog", "no longer has it" if asked else "was not asked"])
    rows += [["Journal", f"{format_time(r)} {r.outcome or 'interrupted'} ({r.reason}): {r.detail}"] for r in records]
    say("\n".join(columns(rows)))
    return int(not report.complete)


def _records(context: "CommandContext", text: str, node: str | None, *, exact: bool = False) -> list["Record"]:
    from reconciler.entries.lookup import ambiguous
    from reconciler.model.read import Found
    from reconciler.state.journal import Journal

    read = Journal(context.database).records(entry_id=text if exact else None)
    records = [r for r in read.value if text in r.id and node in {None, r.node}] if isinstance(read, Found) else []
    records = [record for record in records if record.id == text] or records
    if len(entries := {(record.id, record.node) for record in records}) > 1:
        raise ambiguous(text, entries)
    return records[:_MAX_RECORDS]
