from typing import TYPE_CHECKING, Any

import click

from reconciler.cli.one_pass import run_hook
from reconciler.cli.options import Duration, options

if TYPE_CHECKING:
    from reconciler.cli.context import CommandContext
    from reconciler.model.report import Report

_DEADLINE = 15.0


@click.command()
@click.option("--deadline", type=Duration(), default=f"{_DEADLINE:g}s", help="End by then, whatever hangs. [15s]")
# The unit gives both hooks the same arguments.
@click.option("--delay", type=Duration(), default="0", hidden=True)
@click.option("--force", is_flag=True, hidden=True, expose_value=False)
@options("json", "dry_run", "grace", "state_dir", "no_consul", "no_nomad")
def command(as_json: bool, deadline: float, delay: float, **flags: Any) -> None:
    """Waits until Consul's catalog has this node, then runs one pass. It does not fail if Nomad is down.

    \b
    Example:
      consul-reconciler startup --deadline 30s
    """

    async def work(context: "CommandContext") -> "Report":
        from reconciler.lifecycle.hooks import start_up

        return await start_up(context.sweep(with_jobs=False), context.agents.consul, context.deadline)

    # Nomad should not wait longer because a deadline was raised to fit the shutdown's delay.
    run_hook(work, flags, max(deadline - delay, min(deadline, _DEADLINE)), as_json)
