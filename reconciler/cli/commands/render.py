import sys
from typing import Any

import click

from reconciler.cli.context import CommandContext, execute, settings_from
from reconciler.cli.options import options
from reconciler.cli.output import columns, printable, say, say_difference, say_errors, say_json, say_warnings
from reconciler.jobs.services.declared_jobs import read_jobs
from reconciler.jobs.templates.once import RenderResult, render_once


@click.command()
@options("jobs", "json", "dry_run", "deadline", "state_dir", "no_consul", "no_nomad")
def command(as_json: bool, deadline: float | None, **flags: Any) -> None:
    """With --dry-run it prints the difference instead, which may hold secrets. Exits 0 if every file is right, 1 if a
    template or a signal failed, 2 for a bad job file, and 3 if --dry-run found a difference.

    \b
    Example:
      consul-reconciler render --jobs /etc/consul-reconciler/jobs --dry-run
    """

    async def work(context: CommandContext) -> tuple[tuple[str, ...], list[RenderResult], set[str]]:
        agents, database = context.agents, context.database
        snapshot = await read_jobs(context.settings, agents.consul, database, any_folder=context.settings.dry_run)
        results = await render_once(
            snapshot.tasks, context.settings, agents, database, dry_run=context.settings.dry_run
        )
        return snapshot.errors, results, database.warnings

    errors, results, warnings = execute(settings_from(flags), work, deadline)
    # Only the flag prints text. With `dry_run` in the configuration nobody asked for it, and output may be logged.
    reveals = bool(flags["dry_run"])
    if as_json:
        say_json({"errors": errors, "templates": [_as_json(r, reveals) for r in results]})
    else:
        for result in results if reveals else ():
            say_difference(result.difference())
        rows = [[result.outcome, result.output.task, result.output.template.destination] for result in results]
        say("\n".join(columns([["OUTCOME", "TASK", "DESTINATION"], *rows])) if rows else "No job has a template.")
    say_warnings(sorted(warnings | {result.warning for result in results if result.warning}))
    say_errors(errors)
    for result in (result for result in results if result.problem):
        say_errors([f"{result.output.template.destination}: {_problem(result, reveals)}"])
        for line in result.invalid.printed.splitlines() if reveals and result.invalid else ():
            say(f"  {printable(line)}", err=True)
    failed, differs = any(r.problem for r in results), any(r.outcome == "differs" for r in results)
    sys.exit(2 if errors else 1 if failed else 3 if differs else 0)


def _problem(result: RenderResult, reveals: bool) -> str:
    """Leaves out the advice to run `render --dry-run` when that is the running command."""
    return result.invalid.refusal if reveals and result.invalid else result.problem


def _as_json(result: RenderResult, reveals: bool) -> dict[str, object]:
    return {
        "task": result.output.task,
        "destination": result.output.template.destination,
        "outcome": result.outcome,
        "error": _problem(result, reveals) or None,
        **({"diff": "\n".join(result.difference())} if reveals else {}),
    }
