"""The entry point. A command's module is imported only when it is used."""

import errno
import importlib
import os
import sys
from collections.abc import Iterator, Mapping

import click

from reconciler import __version__
from reconciler.config.redaction import redact
from reconciler.model.errors import ReconcilerError

_COMMANDS = (
    "plan",
    "sync",
    "run",
    "doctor",
    "explain",
    "history",
    "remove",
    "restore",
    "startup",
    "shutdown",
    "drain",
    "setup",
    "policy",
    "copy-credentials",
    "install-units",
    "validate",
    "adopt",
    "render",
    "identities",
    "demo",
)


class _Commands(Mapping[str, click.Command]):
    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)

    def __getitem__(self, name: str) -> click.Command:
        if name not in _COMMANDS:
            raise KeyError(name)
        command: click.Command = importlib.import_module(f"reconciler.cli.commands.{name.replace('-', '_')}").command
        command.short_help = (command.help or "").partition("\n")[0]  # Wrapped, where click would cut it short.
        return command


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrderOfUse,
    commands=_Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """Removes stale Nomad services from Consul, and never a live one.

    It reads the CONSUL_* and NOMAD_* variables that the two official CLIs read. Flags follow the command.

    \b
    Example:
      consul-reconciler plan    # See what is stale. Changes nothing.
      consul-reconciler sync    # Remove it.

    \b
    Shell completion (also zsh_source and fish_source):
      eval "$(_CONSUL_RECONCILER_COMPLETE=bash_source consul-reconciler)"
    """


def main() -> None:
    try:
        cli(prog_name="consul-reconciler")
    except ReconcilerError as error:
        for line in redact(str(error)).splitlines():
            click.echo(f"error: {line}", err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno not in {errno.ENOSPC, errno.EDQUOT}:
            raise
        click.echo(f"error: {error.filename or 'the output'} cannot be written: {error.strerror}", err=True)
        os._exit(1)  # An ordinary exit would try to flush it again.
