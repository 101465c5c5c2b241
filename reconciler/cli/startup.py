import sys
from typing import Any

import click

from reconciler.cli.options import Duration, options


@click.command()
@click.option("--deadline", type=Duration(), default="15s", help="End by then, whatever hangs. [15s]")
@options("json", "dry_run", "grace", "state_dir", "no_consul", "no_nomad")
def command(as_json: bool, deadline: float, **flags: Any) -> None:
    """Boot hook: remove what the last boot left, before Nomad starts.

    Waits until Consul's catalog has this node, then runs one pass. Nomad being down is no fault.

    \b
    Example:
      consul-reconciler startup --deadline 30s
    """
    from reconciler.cli.output import show
    from reconciler.cli.wiring import execute, settings_from
    from reconciler.lifecycle.hooks import start_up

    report = execute(
        settings_from({**flags, "scope": "node"}),
        lambda wiring: start_up(wiring.sweep(with_jobs=False), wiring.agents.consul, wiring.deadline),
        deadline,
    )
    show(report, as_json)
    sys.exit(report.exit_code(hook=True))
