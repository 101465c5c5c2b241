from typing import Any

import click

from reconciler.cli.one_pass import run_pass
from reconciler.cli.options import CLUSTER_OPTIONS, PASS_OPTIONS, options


@click.command()
@options("scope", "json", "deadline", *CLUSTER_OPTIONS, *PASS_OPTIONS)
def command(as_json: bool, deadline: float | None, **flags: Any) -> None:
    """Works with read-only tokens. With a flag that would remove more, it only shows that too.
    Exits 0 if nothing is stale, 3 if something is, and 1 if it could not see everything.

    \b
    Example:
      consul-reconciler plan --json | jq '.findings[] | select(.verdict == "remove")'
    """
    run_pass(flags, deadline, as_json, read_only=True)
