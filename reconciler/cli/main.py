"""The entry point. A command's module is imported only when it is used."""

import importlib
import sys

import click

from reconciler import __version__
from reconciler.config.secrets import redact
from reconciler.core.errors import ReconcilerError

_COMMANDS = (
    "plan",
    "sync",
    "run",
    "doctor",
    "explain",
    "history",
    "remove",
    "startup",
    "shutdown",
    "drain",
    "install-units",
    "validate",
    "render",
    "identities",
    "demo",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"reconciler.cli.{cmd_name.replace('-', '_')}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="consul-reconciler")
def cli() -> None:
    """Removes stale Nomad services from Consul, and never a live one.

    It reads the CONSUL_* and NOMAD_* variables that the two official CLIs read. Flags follow the command.

    \b
    Example:
      consul-reconciler plan    # See what is stale. Changes nothing.
      consul-reconciler sync    # Remove it.
    """


def main() -> None:
    try:
        cli(prog_name="consul-reconciler")
    except ReconcilerError as error:
        for line in redact(str(error)).splitlines():
            click.echo(f"error: {line}", err=True)
        sys.exit(error.exit_code)
