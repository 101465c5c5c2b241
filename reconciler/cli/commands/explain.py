import sys
from typing import TYPE_CHECKING, Any

import click

from reconciler.cli.options import OF_A_PASS, options

if TYPE_CHECKING:
    from reconciler.cli.context import CommandContext
    from reconciler.state.journal import Record

_LABELS = {
    "owner": "Owner",
    "nomad": "Nomad",
    "client": "Nomad client",
    "agent": "Agent",
    "catalog": "Catalog",
    "host": "Host",
}
_RECORDS = 5


def not_blank(_: click.Context, __: click.Parameter, text: str) -> str:
    if not text.strip():
        raise click.BadParameter("it is empty; `plan --json` lists the IDs")
    return text


@click.command()
@click.argument("text", metavar="ID", callback=not_blank)
@click.option("--node", metavar="NAME", help="The Consul node that has it. Another than this one takes cluster scope.")
@options("scope", "json", "deadline", *OF_A_PASS)
def command(text: str, node: str | None, as_json: bool, deadline: float | None, **flags: Any) -> None:
    """Show the evidence for one entry, and the rule that decides it.

    ID is an entry's ID or a unique part of it; one that is gone is looked up in the journal. Changes nothing.

    \b
    Example:
      consul-reconciler explain 5f3c9a1e
    """
    from reconciler.cli.context import execute, settings_from

    sys.exit(execute(settings_from(flags), lambda context: _explain(context, text, node, as_json), deadline))


async def _explain(context: "CommandContext", text: str, node: str | None, as_json: bool) -> int:
    from dataclasses import replace

    from reconciler.cli.commands.history import record_json, when
    from reconciler.cli.output import columns, printable, say, say_json
    from reconciler.entries.explain import explain
    from reconciler.entries.lookup import look, own_node
    from reconciler.model.policy import Scope

    here = await own_node(context.agents)
    scope = context.settings.scope if node in {None, here} else Scope.CLUSTER
    dry_pass = await look(context.settings, scope, lambda settings: replace(context, settings=settings).sweep())
    report, finding = dry_pass.report, dry_pass.find(text, node)
    records = _records(context, finding.id, finding.node, whole=True) if finding else _records(context, text, node)
    if not finding and (not records or any(problem.source == "consul" for problem in report.problems)):
        raise dry_pass.not_found(text, node)

    said = explain(finding, dry_pass.evidence(finding)) if finding else {}
    for problem in report.problems:
        say(f"error: {printable(str(problem))}", err=True)
    if as_json:
        document = replace(report, findings=(finding,) if finding else ()).as_json()
        say_json(document | {"explanation": said or None, "history": list(map(record_json, records))})
        return int(not report.complete)
    subject = finding or records[0]
    rows = [["Entry", subject.id], ["Service", f"{subject.service}, on node {subject.node}"]]
    if finding:
        rows += [[label, said[key]] for key, label in _LABELS.items()]
        rows.append(["Verdict", f"{finding.outcome or finding.verdict} ({finding.reason}): {finding.detail}"])
        rows += [["Rule", said["rule"]], ["What changes it", said["would_change"]]]
    else:
        rows.append(
            [
                "Catalog",
                "no longer has it" if report.scope is Scope.CLUSTER or subject.node == here else "was not asked",
            ]
        )
    rows += [["Journal", f"{when(r)} {r.outcome or 'interrupted'} ({r.reason}): {r.detail}"] for r in records]
    say("\n".join(columns(rows)))
    return int(not report.complete)


def _records(context: "CommandContext", text: str, node: str | None, *, whole: bool = False) -> list["Record"]:
    from reconciler.entries.lookup import ambiguous
    from reconciler.model.read import Found
    from reconciler.state.journal import Journal

    read = Journal(context.database).records(entry_id=text if whole else None)
    records = [r for r in read.value if text in r.id and node in {None, r.node}] if isinstance(read, Found) else []
    records = [record for record in records if record.id == text] or records
    if len(entries := {(record.id, record.node) for record in records}) > 1:
        raise ambiguous(text, entries)
    return records[:_RECORDS]
