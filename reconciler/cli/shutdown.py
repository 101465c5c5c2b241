import sys
from typing import Any

import click

from reconciler.cli.options import Duration, options


@click.command()
@click.option("--force", is_flag=True, help="Act as if the host were going down: live services go too.")
@click.option("--delay", type=Duration(), default="0", help="Then wait, so that load balancers notice. [0]")
@click.option("--deadline", type=Duration(), default="20s", help="End by then, delay included, whatever hangs. [20s]")
@options("json", "dry_run", "grace", "state_dir", "no_consul", "no_nomad")
def command(as_json: bool, force: bool, delay: float, deadline: float, **flags: Any) -> None:
    """Stop hook: remove this host's services if it is going down.

    At any other time it is an ordinary pass, which removes nothing live. Nomad being down is no fault.

    \b
    Example:
      consul-reconciler shutdown --force --dry-run
    """
    from reconciler.cli.output import show
    from reconciler.cli.wiring import execute, settings_from
    from reconciler.lifecycle.hooks import shut_down

    report = execute(
        settings_from({**flags, "scope": "node"}),
        lambda wiring: shut_down(wiring.sweep(with_jobs=False), wiring.deadline, force=force, delay=delay),
        deadline,
    )
    show(report, as_json)
    sys.exit(report.exit_code(hook=True))
