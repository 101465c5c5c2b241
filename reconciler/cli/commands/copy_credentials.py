import time

import click

from reconciler.install.credentials import refresh_copies
from reconciler.model.errors import ReconcilerError

_INTERVAL = 1.0


@click.command("copy-credentials")
@click.option("--follow", is_flag=True, help="Keep running, and look every second.")
def command(follow: bool) -> None:
    """Its own unit runs it. On a host that was set up with --no-units, run it as root after each rotation.

    \b
    Example:
      consul-reconciler copy-credentials --follow
    """
    known: list[str] = []
    while True:
        copied, problems = refresh_copies()
        for line in copied:
            click.echo(line)
        if not follow:
            break
        for problem in problems:
            if problem not in known:
                click.echo(f"warning: {problem}", err=True)
        known = problems
        time.sleep(_INTERVAL)
    if problems:
        raise ReconcilerError("\n".join(problems))
