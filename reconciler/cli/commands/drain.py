import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import click

from reconciler.cli.context import CommandContext, execute, settings_from
from reconciler.cli.options import Duration, options
from reconciler.cli.output import say, show
from reconciler.host.boot import host_stopping
from reconciler.lifecycle.drain import Drain, DrainRequest
from reconciler.lifecycle.eligibility import Eligibility
from reconciler.model.errors import ConfigError, ReconcilerError
from reconciler.model.read import require
from reconciler.model.report import Report
from reconciler.sweep.observe.own_client import OwnClient

log = logging.getLogger(__name__)


@click.command()
@click.option("--ignore-system", is_flag=True, help="Leave system jobs running.")
@click.option(
    "--drain-deadline", type=Duration(), default="1h", help="When Nomad stops what has not moved; 0 for never. [1h]"
)
@click.option("--if-host-stopping", is_flag=True, help="Do nothing unless the host is going down. For a unit.")
@options("json", "dry_run", "deadline", "grace", "state_dir", "no_consul")
def command(
    ignore_system: bool,
    drain_deadline: float,
    if_host_stopping: bool,
    as_json: bool,
    deadline: float | None,
    **flags: Any,
) -> None:
    """A drain that is already running is followed, not replaced. The node stays ineligible afterwards.

    \b
    Example:
      consul-reconciler drain --ignore-system --drain-deadline 5m
    """

    async def drain(context: CommandContext) -> Report | None:
        if if_host_stopping and not require(await host_stopping()):
            return None
        if (nomad := context.agents.nomad) is None:
            raise ConfigError("drain needs Nomad; unset no_nomad")
        node, sweep = require(await OwnClient(context.agents.consul, nomad).running()), context.sweep(with_jobs=False)
        eligibility = Eligibility(context.database) if if_host_stopping else None
        request = DrainRequest(drain_deadline, ignore_system, eligibility)
        running = Drain(nomad, node.id, sweep, context.deadline)
        if not await running.begin(request, dry_run=context.settings.dry_run):
            return await sweep.run()
        with _bar() if sys.stderr.isatty() else _lines() as progress:
            return await running.follow(progress)

    settings = settings_from({**flags, "scope": "node"})
    try:
        report = execute(settings, drain, deadline)
    except KeyboardInterrupt:
        raise ReconcilerError("interrupted; a drain goes on in Nomad until `nomad node drain -self -disable`") from None
    if report is None:
        say("The host is not going down; nothing was drained.", err=as_json)
    if report or as_json:
        show(report or Report(settings.scope), as_json)
    sys.exit(report.exit_code() if report else 0)


@contextmanager
def _bar() -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console  # Slow to import, and a shutdown has no terminal.
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("Draining", BarColumn(), MofNCompleteColumn(), "allocations", TimeElapsedColumn())
    handlers = [handler for handler in logging.getLogger().handlers if isinstance(handler, logging.StreamHandler)]
    with Progress(*columns, console=Console(file=sys.stderr)) as bar:
        task, terminal = bar.add_task("", total=None), bar.console.file
        for handler in handlers:
            handler.setStream(sys.stderr)  # Now rich's, which prints above the bar.
        try:
            yield lambda ended, total: bar.update(task, completed=ended, total=total)
        finally:
            for handler in handlers:
                handler.setStream(terminal)


@contextmanager
def _lines() -> Iterator[Callable[[int, int], None]]:
    """Logs one line whenever the progress changes."""
    yield lru_cache(1)(lambda ended, total: log.info("draining", extra={"ended": ended, "allocations": total}))
