from typing import Any

import click

from reconciler.cli.one_pass import run_pass
from reconciler.cli.options import CLUSTER_OPTIONS, PASS_OPTIONS, options


@click.command()
@options("scope", "json", "dry_run", "force", "deadline", *CLUSTER_OPTIONS, *PASS_OPTIONS)
def command(as_json: bool, force: bool, deadline: float | None, **flags: Any) -> None:
    """Exits 0 if nothing stale is left, 1 if it could not see or do everything, and 3 if a brake or --dry-run left
    some.

    \b
    Example:
      consul-reconciler sync --deadline 30s
    """
    run_pass(flags, deadline, as_json, force=force)
