import sys
from typing import Any

import click

from reconciler.cli.commands.remove import describe
from reconciler.cli.context import CommandContext, execute, settings_from
from reconciler.cli.options import options
from reconciler.cli.output import confirm, say_json
from reconciler.entries.restore import find_records, prepare, restore
from reconciler.model.report import Report
from reconciler.state.database import Database
from reconciler.state.journal import Journal, Record


@click.command()
@click.argument("text", metavar="ID")
@click.option("--node", metavar="NAME", help="The entry's Consul node, if several had that ID.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask. Needs the full ID.")
@options("json", "dry_run", "deadline", "state_dir", "no_nomad")
def command(text: str, node: str | None, yes: bool, as_json: bool, deadline: float | None, **flags: Any) -> None:
    """It asks first, and never overwrites a service or creates a node. Checks return critical.

    \b
    Example:
      consul-reconciler restore billing-1
    """
    if not text.strip():
        raise click.BadParameter("it is empty; `history` lists the IDs", param_hint="ID")

    settings = settings_from(flags)
    records = find_records(Journal(Database(settings.state_dir)), text, node, exact=yes)
    if not yes and not settings.dry_run:
        proposed = execute(settings, lambda context: _restore(context, records, acts=False), deadline)
        describe(proposed, "restore", "To", err=True)
        confirm("Restore?", "nothing was restored; answer y, or pass --yes")

    # The answer may have taken minutes, so Consul is read again.
    report = execute(settings, lambda context: _restore(context, records, acts=not settings.dry_run), deadline)
    if as_json:
        say_json(report.as_json())
    else:
        describe(report, "restore", "Would", err=False)
    sys.exit(3 if settings.dry_run else report.exit_code())


async def _restore(context: CommandContext, records: list[Record], *, acts: bool) -> Report:
    restorations = await prepare(context.agents, records, context.settings.policy)
    findings = [restoration.finding for restoration in restorations]
    warnings = [warning for restoration in restorations for warning in restoration.warnings]
    if acts:
        assert context.agents.consul is not None
        findings, warnings = await restore(context.agents.consul, Journal(context.database), restorations)
    return Report(context.settings.scope, tuple(findings), warnings=(*warnings, *sorted(context.database.warnings)))
