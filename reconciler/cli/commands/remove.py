import sys
from dataclasses import replace
from functools import partial
from typing import Any

import click

from reconciler.cli.commands.explain import not_blank
from reconciler.cli.context import CommandContext, execute, settings_from
from reconciler.cli.options import PASS_OPTIONS, options
from reconciler.cli.output import confirm, printable, say, say_json, say_warnings
from reconciler.clients.consul_checks import read_checks
from reconciler.entries.lookup import own_node, run_dry_pass
from reconciler.entries.remove import removals, what_restore_would_lack
from reconciler.model.entry import Checks
from reconciler.model.errors import ConfigError, ReconcilerError
from reconciler.model.finding import Kind, Outcome
from reconciler.model.policy import Scope
from reconciler.model.report import Report
from reconciler.plan.result import Removal
from reconciler.state.journal import Journal
from reconciler.sweep.apply.applier import apply
from reconciler.sweep.apply.checks import CheckRemover
from reconciler.sweep.apply.entries import EntryRemover


@click.command()
@click.argument("text", metavar="ID", callback=not_blank)
@click.option("--node", metavar="NAME", help="The entry's Consul node. Any other than this host's needs cluster scope.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask. Needs the full ID.")
@click.option("--force", is_flag=True, help="Remove it even if it may be live, or removals are paused.")
@options("scope", "json", "dry_run", "deadline", *PASS_OPTIONS)
def command(
    text: str, node: str | None, yes: bool, force: bool, as_json: bool, deadline: float | None, **flags: Any
) -> None:
    """It asks first. It refuses an allocation's or a declared job's entry that is not proven stale, unless forced.
    ID may also name a check of this node that only the catalog still has.

    \b
    Example:
      consul-reconciler remove billing-1 --node host7
    """
    settings, kind = settings_from(flags), None
    if not yes and not settings.dry_run:
        proposed, chosen, _ = execute(settings, partial(_propose, text, node, force, exact=False), deadline)
        describe(proposed, "remove", "To", err=True)
        confirm("Remove?", "nothing was removed; answer y, or pass --yes")
        # The answer may have taken minutes, so the evidence is gathered again.
        named = min((removal.finding for removal in chosen), key=lambda finding: len(finding.id))
        text, node, kind = named.id, named.node, named.kind

    exact = yes or not settings.dry_run
    report = execute(settings, partial(_remove, text, node, force, kind, exact=exact), deadline)
    if as_json:
        say_json(report.as_json())
    else:
        describe(report, "remove", "Would", err=False)
    sys.exit(report.exit_code())


async def _propose(
    text: str, node: str | None, force: bool, context: CommandContext, *, exact: bool
) -> tuple[Report, list[Removal], Checks]:
    here = await own_node(context.agents)
    scope = Scope.NODE if node == here else Scope.CLUSTER if node else context.settings.scope
    dry_pass = await run_dry_pass(context.settings, scope, context.sweep)
    finding = dry_pass.find(text, node, Kind.SERVICE, Kind.CHECK)
    if finding and finding.node == here and dry_pass.policy.scope is Scope.CLUSTER:
        # The agent would undo a delete from the catalog alone.
        dry_pass = await run_dry_pass(context.settings, Scope.NODE, context.sweep)
        finding = dry_pass.find(text, here, Kind.SERVICE, Kind.CHECK)
    if finding is None:
        raise dry_pass.not_found(text, node)
    if exact and finding.id != text:  # Once an entry is gone, its ID may be a unique part of another's.
        raise ConfigError(f"no entry has the ID {text!r}, and a part of one is not enough here; is it {finding.id!r}?")
    evidence, warnings = dry_pass.evidence(finding), []
    if not evidence.local and evidence.node.dead_since is None:
        warnings.append(f"if a Consul agent on {finding.node} holds it, it will come back: run `remove` there")
    chosen = removals(dry_pass, finding, force=force)
    observation = replace(dry_pass.observation, tokens=None)  # This report is not about them.
    findings = tuple(removal.finding for removal in chosen)
    entries = [finding.entry for finding in findings if finding.entry]
    assert context.agents.consul is not None
    checks = await read_checks(context.agents.consul, entries)
    warnings += [warning for entry in entries for warning in what_restore_would_lack(entry, checks)]
    return Report(dry_pass.policy.scope, findings, warnings=tuple(warnings), observation=observation), chosen, checks


async def _remove(
    text: str, node: str | None, force: bool, kind: str | None, context: CommandContext, *, exact: bool
) -> Report:
    """`kind` is what the operator agreed to remove: a service and a check can have one ID."""
    report, chosen, checks = await _propose(text, node, force, context, exact=exact)
    if kind not in {None, now := chosen[0].finding.kind}:
        raise ReconcilerError(f"{text!r} now names a {now}, not a {kind}; nothing was removed")
    if context.settings.dry_run:
        return report
    agents, seen = context.agents, report.observation
    assert seen is not None
    remover = EntryRemover(agents, seen, known_checks=checks) if report.entries else CheckRemover(agents, seen)
    done = tuple(await apply(remover, Journal(context.database), chosen))
    return replace(report, findings=done, warnings=(*report.warnings, *sorted(context.database.warnings)))


def describe(report: Report, verb: str, untried: str, *, err: bool) -> None:
    """`verb` is "remove" or "restore"; `untried` comes before it where nothing has been tried."""
    for finding in report.findings:
        words = {None: f"{untried} {verb}", Outcome.FAILED: f"Could not {verb}"}
        word, entry = words.get(finding.outcome, f"{verb.capitalize()}d"), finding.entry
        what = finding.id if entry else f"the check {finding.id}"
        layers = " and the ".join(entry.layers) if entry else "catalog"
        say(printable(f"{word} {what} {'from' if verb == 'remove' else 'to'} the {layers} on {finding.node}"), err=err)
        routed = f"; {report.traffic_note(finding)}" if not finding.outcome and report.passing(finding) else ""
        subject = f"{finding.service} at {entry.address}" if entry else f"of {finding.service or 'the node'}"
        say(printable(f"  {subject}{routed}; {finding.detail}"), err=err)
    say_warnings(report.warnings)
