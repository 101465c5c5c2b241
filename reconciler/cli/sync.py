import sys
from typing import Any

import click

from reconciler.cli.options import OF_A_PASS, options


@click.command()
@options("scope", "json", "dry_run", "force", "deadline", "revoke_tokens", *OF_A_PASS)
def command(as_json: bool, force: bool, deadline: float | None, **flags: Any) -> None:
    """Remove what is stale, once.

    Exits 0 if nothing stale is left, 1 if it could not see or do everything, and 3 if a brake or --dry-run left some.

    \b
    Example:
      consul-reconciler sync --deadline 30s
    """
    from reconciler.cli.output import show
    from reconciler.cli.progress import run_showing_progress
    from reconciler.cli.wiring import execute, settings_from
    from reconciler.sweep.sweep import Intent

    intent = Intent(force=force)
    report = execute(settings_from(flags), lambda wiring: run_showing_progress(wiring.sweep(), intent), deadline)
    show(report, as_json)
    sys.exit(report.exit_code())
