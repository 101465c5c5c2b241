import signal
from typing import Any

import click

from reconciler.cli.options import CLUSTER_OPTIONS, PASS_OPTIONS, options

_PARTS = ("restore_eligibility", "readiness_checks", "templates")


@click.command()
@options("scope", "listen", "interval", "dry_run", *_PARTS, *CLUSTER_OPTIONS, *PASS_OPTIONS)
def command(**flags: Any) -> None:
    """A pass follows every change in Nomad or Consul. SIGHUP reloads the configuration.

    \b
    Example:
      consul-reconciler run --dry-run --listen 127.0.0.1:9746
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the daemon handles it. The configuration is not read yet.
    import asyncio
    from functools import partial

    from reconciler.cli.context import open_jobs, read_settings, settings_from
    from reconciler.daemon.daemon import Daemon

    asyncio.run(Daemon(settings_from(flags), lambda: read_settings(flags), partial(open_jobs, daemon=True)).run())
