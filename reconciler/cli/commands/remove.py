import sys
from typing import TYPE_CHECKING, Any

import click

from reconciler.cli.commands.explain import not_blank
from reconciler.cli.options import PASS_OPTIONS, options

if TYPE_CHECKING:
    from reconciler.cli.context import CommandContext
    from reconciler.model.report import Report
    from reconciler.plan.result import Removal


@click.command()
@click.argument("text", metavar="ID", callback=not_blank)
@click.option("--node", metavar="NAME", help="The entry's Consul node. Any other than this host's needs cluster scope.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask. Needs the full ID.")
@click.option("--force", is_flag=True, help="Remove it even if it may be live, or removals are paused.")
@options("scope", "json", "dry_run", "deadline", *PASS_OPTIONS)
def command(
    text: str, node: str | None, yes: bool, force: bool, as_json: bool, deadline: float | None, **flags: Any
) -> None:
    """Remove one entry of any owner, with its sidecar, and verify it.

    It asks first. It refuses an allocation's or a declared job's entry that is not proven stale, unless forced.

    \b
    Example:
      consul-reconciler remove billing-1 --node host7
    """
    from reconciler.cli.context import execute, settings_from
    from reconciler.model.errors import ReconcilerError

    settings = settings_from(flags)
    if not yes and not settings.dry_run:
        proposed, _ = execute(settings, lambda context: _propose(context, text, node, force, exact=False), deadline)
        _describe(proposed, "To remove", err=True)
        try:
            agreed = click.confirm("Remove?", err=True)
        except click.Abort:
            agreed = False
        if not agreed:
            raise ReconcilerError("nothing was removed; answer y, or pass --yes")
        # The answer may have taken minutes, so the evidence is gathered again.
        chosen = min(proposed.findings, key=lambda finding: len(finding.id))
        text, node = chosen.id, chosen.node

    report = execute(
        settings, lambda context: _remove(context, text, node, force, exact=yes or not settings.dry_run), deadline
    )
    if as_json:
        from reconciler.cli.output import say_json

        say_json(report.as_json())
    else:
        _describe(report, "Would remove", err=False)
    sys.exit(report.exit_code())


async def _propose(
    context: "CommandContext", text: str, node: str | None, force: bool, *, exact: bool
) -> tuple["Report", list["Removal"]]:
    from dataclasses import replace

    from reconciler.entries.lookup import DryPass, own_node, run_dry_pass
    from reconciler.entries.remove import removals
    from reconciler.model.errors import ConfigError
    from reconciler.model.policy import Scope
    from reconciler.model.report import Report

    async def dry_pass_in(scope: Scope) -> DryPass:
        return await run_dry_pass(context.settings, scope, lambda settings: replace(context, settings=settings).sweep())

    here = await own_node(context.agents)
    dry_pass = await dry_pass_in(Scope.NODE if node == here else Scope.CLUSTER if node else context.settings.scope)
    finding = dry_pass.find(text, node)
    if finding and finding.node == here and dry_pass.policy.scope is Scope.CLUSTER:
        # The agent would undo a delete from the catalog alone.
        dry_pass = await dry_pass_in(Scope.NODE)
        finding = dry_pass.find(text, here)
    if finding is None:
        raise dry_pass.not_found(text, node)
    if exact and finding.id != text:  # Once an entry is gone, its ID may be a unique part of another's.
        raise ConfigError(f"no entry has the ID {text!r}, and a part of one is not enough here; is it {finding.id!r}?")
    evidence, warnings = dry_pass.evidence(finding), []
    if not evidence.local and evidence.node.dead_since is None:
        warnings.append(f"if a Consul agent on {finding.node} holds it, it will come back: run `remove` there")
    chosen = removals(dry_pass, finding, force=force)
    findings = tuple(removal.finding for removal in chosen)
    return Report(dry_pass.policy.scope, findings, warnings=tuple(warnings), observation=dry_pass.observation), chosen


async def _remove(context: "CommandContext", text: str, node: str | None, force: bool, *, exact: bool) -> "Report":
    from dataclasses import replace

    from reconciler.state.journal import Journal
    from reconciler.sweep.apply.remove_entries import remove

    report, chosen = await _propose(context, text, node, force, exact=exact)
    if context.settings.dry_run:
        return report
    assert context.agents.consul is not None
    findings = await remove(context.agents.consul, Journal(context.database), chosen)
    return replace(report, findings=tuple(findings), warnings=(*report.warnings, *sorted(context.database.warnings)))


def _describe(report: "Report", untried: str, *, err: bool) -> None:
    from reconciler.cli.output import printable, say
    from reconciler.model.finding import Outcome

    words = {Outcome.REMOVED: "Removed", Outcome.FAILED: "Could not remove"}
    for finding in report.findings:
        assert finding.entry is not None
        layers = " and the ".join(finding.entry.layers)
        word = words[finding.outcome] if finding.outcome else untried
        say(printable(f"{word} {finding.id} from the {layers} on {finding.node}"), err=err)
        routed = f"; {report.traffic_note(finding)}" if not finding.outcome and report.passing(finding) else ""
        say(printable(f"  {finding.service} at {finding.entry.address}{routed}; {finding.detail}"), err=err)
    for warning in report.warnings:
        say(f"warning: {printable(warning)}", err=True)
