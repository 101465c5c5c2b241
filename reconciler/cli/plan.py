import sys
from typing import Any

import click

from reconciler.cli.options import OF_A_PASS, options


@click.command()
@options("scope", "json", "deadline", *OF_A_PASS)
def command(as_json: bool, deadline: float | None, **flags: Any) -> None:
    """Show what is stale, held or missing. Changes nothing.

    Works with read-only tokens. Exits 0 if nothing is stale, 3 if something is, and 1 if it could not see everything.

    \b
    Example:
      consul-reconciler plan --json | jq '.findings[] | select(.verdict == "remove")'
    """
    from reconciler.cli.output import show
    from reconciler.cli.progress import run_showing_progress
    from reconciler.cli.wiring import execute, settings_from
    from reconciler.sweep.sweep import Intent

    intent = Intent(look_only=True)
    report = execute(settings_from(flags), lambda wiring: run_showing_progress(wiring.sweep(), intent), deadline)
    show(report, as_json)
    sys.exit(report.exit_code())
