import sys
from typing import TYPE_CHECKING, Any

import click

from reconciler.cli.commands.explain import not_blank
from reconciler.cli.options import PASS_OPTIONS, options

if TYPE_CHECKING:
    from reconciler.cli.context import CommandContext
    from reconciler.model.report import Report
    from reconciler.plan.result import Removal
    from reconciler.state.journal import Checks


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
    ID may also name a check of this node that only the catalog still has.

    \b
    Example:
      consul-reconciler remove billing-1 --node host7
    """
    from reconciler.cli.context import execute, settings_from

    settings, kind = settings_from(flags), None
    if not yes and not settings.dry_run:
        proposed, chosen, _ = execute(
            settings, lambda context: _propose(context, text, node, force, exact=False), deadline
        )
        describe(proposed, "remove", "To", err=True)
        confirm("Remove?", "nothing was removed")
        # The answer may have taken minutes, so the evidence is gathered again.
        named = min((removal.finding for removal in chosen), key=lambda finding: len(finding.id))
        text, node, kind = named.id, named.node, named.kind

    exact = yes or not settings.dry_run
    report = execute(settings, lambda context: _remove(context, text, node, force, kind, exact=exact), deadline)
    if as_json:
        from reconciler.cli.output import say_json

        say_json(report.as_json())
    else:
        describe(report, "remove", "Would", err=False)
    sys.exit(report.exit_code())


async def _propose(
    context: "CommandContext", text: str, node: str | None, force: bool, *, exact: bool
) -> tuple["Report", list["Removal"], "Checks"]:
    from dataclasses import replace

    from reconciler.entries.lookup import DryPass, own_node, run_dry_pass
    from reconciler.entries.remove import removals, what_restore_would_lack
    from reconciler.model.errors import ConfigError
    from reconciler.model.policy import Scope
    from reconciler.model.report import Report
    from reconciler.sweep.apply.read_checks import read_checks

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
    report = Report(dry_pass.policy.scope, warnings=tuple(warnings), observation=dry_pass.observation)
    if finding.entry is None:
        return replace(report, leftovers=findings), chosen, {}
    assert context.agents.consul is not None
    checks = await read_checks(context.agents.consul, [removal.entry for removal in chosen])
    warnings += [warning for removal in chosen for warning in what_restore_would_lack(removal.entry, checks)]
    return replace(report, findings=findings, warnings=tuple(warnings)), chosen, checks


async def _remove(
    context: "CommandContext", text: str, node: str | None, force: bool, kind: str | None, *, exact: bool
) -> "Report":
    """`kind` is what the operator agreed to remove: a service and a check can have one ID."""
    from dataclasses import replace

    from reconciler.model.errors import ReconcilerError
    from reconciler.state.journal import Journal
    from reconciler.sweep.apply.remove_checks import remove_checks
    from reconciler.sweep.apply.remove_entries import remove

    report, chosen, checks = await _propose(context, text, node, force, exact=exact)
    if kind not in {None, now := chosen[0].finding.kind}:
        raise ReconcilerError(f"{text!r} now names a {now}, not a {kind}; nothing was removed")
    if context.settings.dry_run:
        return report
    consul, journal = context.agents.consul, Journal(context.database)
    assert consul is not None
    if report.leftovers:
        report = replace(report, leftovers=tuple(await remove_checks(consul, journal, chosen, None)))
    else:
        report = replace(report, findings=tuple(await remove(consul, journal, chosen, checks=checks)))
    return replace(report, warnings=(*report.warnings, *sorted(context.database.warnings)))


def confirm(question: str, otherwise: str) -> None:
    from reconciler.model.errors import ReconcilerError

    try:
        agreed = click.confirm(question, err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise ReconcilerError(f"{otherwise}; answer y, or pass --yes")


def describe(report: "Report", verb: str, untried: str, *, err: bool) -> None:
    """`verb` is "remove" or "restore"; `untried` comes before it where nothing has been tried."""
    from reconciler.cli.output import printable, say
    from reconciler.model.finding import Outcome

    for finding in (*report.findings, *report.leftovers):
        words = {None: f"{untried} {verb}", Outcome.FAILED: f"Could not {verb}"}
        word, entry = words.get(finding.outcome, f"{verb.capitalize()}d"), finding.entry
        what = finding.id if entry else f"the check {finding.id}"
        layers = " and the ".join(entry.layers) if entry else "catalog"
        say(printable(f"{word} {what} {'from' if verb == 'remove' else 'to'} the {layers} on {finding.node}"), err=err)
        routed = f"; {report.traffic_note(finding)}" if not finding.outcome and report.passing(finding) else ""
        subject = f"{finding.service} at {entry.address}" if entry else f"of {finding.service or 'the node'}"
        say(printable(f"  {subject}{routed}; {finding.detail}"), err=err)
    for warning in report.warnings:
        say(f"warning: {printable(warning)}", err=True)
