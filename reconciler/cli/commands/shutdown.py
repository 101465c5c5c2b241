from typing import TYPE_CHECKING, Any

import click

from reconciler.cli.one_pass import run_hook
from reconciler.cli.options import Duration, options

if TYPE_CHECKING:
    from reconciler.cli.context import CommandContext
    from reconciler.model.report import Report


@click.command()
@click.option("--force", is_flag=True, help="Act as if the host were going down: live services go too.")
@click.option("--delay", type=Duration(), default="0", help="Then wait, so that load balancers notice. [0]")
@click.option("--deadline", type=Duration(), default="20s", help="End by then, delay included, whatever hangs. [20s]")
@options("json", "dry_run", "grace", "state_dir", "no_consul", "no_nomad")
def command(as_json: bool, force: bool, delay: float, deadline: float, **flags: Any) -> None:
    """At any other time it is an ordinary pass, which removes nothing live. It does not fail if Nomad is down.

    \b
    Example:
      consul-reconciler shutdown --force --dry-run
    """

    async def work(context: "CommandContext") -> "Report":
        from reconciler.lifecycle.hooks import shut_down

        sweep = context.sweep(with_jobs=False)
        return await shut_down(sweep, context.agents.consul, context.deadline, force=force, delay=delay)

    run_hook(work, flags, deadline, as_json)
