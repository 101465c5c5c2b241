from typing import TYPE_CHECKING, Any

import click

from reconciler.cli.one_pass import run_hook
from reconciler.cli.options import Duration, options

if TYPE_CHECKING:
    from reconciler.cli.context import CommandContext
    from reconciler.model.report import Report


@click.command()
@click.option("--deadline", type=Duration(), default="15s", help="End by then, whatever hangs. [15s]")
@options("json", "dry_run", "grace", "state_dir", "no_consul", "no_nomad")
def command(as_json: bool, deadline: float, **flags: Any) -> None:
    """Boot hook: remove what the last boot left, before Nomad starts.

    Waits until Consul's catalog has this node, then runs one pass. It does not fail if Nomad is down.

    \b
    Example:
      consul-reconciler startup --deadline 30s
    """

    async def work(context: "CommandContext") -> "Report":
        from reconciler.lifecycle.hooks import start_up

        return await start_up(context.sweep(with_jobs=False), context.agents.consul, context.deadline)

    run_hook(work, flags, deadline, as_json)
