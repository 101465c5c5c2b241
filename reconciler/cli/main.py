"""The entry point. A command's module is imported only when it is used."""

import errno
import importlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping

import click

from reconciler import __version__
from reconciler.config.redaction import redact
from reconciler.model.errors import ReconcilerError

# Each command's help is its line here, followed by its docstring. So listing the commands imports none of them.
_GROUPS = {
    "Find and remove stale entries": {
        "plan": "Show what is stale, held or missing. Changes nothing.",
        "sync": "Remove what is stale, once.",
        "run": "Keep Consul clean until stopped, and serve /health and /metrics.",
    },
    "Investigate and repair": {
        "doctor": "Check connections, tokens and set-up, and name the fix for each fault.",
        "explain": "Show why a service gets no traffic, or the evidence for one entry.",
        "history": "Show what was removed and why, newest first.",
        "remove": "Remove one entry of any owner, with its sidecar, and verify it.",
        "restore": "Put a removed service back from the journal, with its sidecar.",
    },
    "Boot, shut down or drain a host": {
        "startup": "Boot hook: remove what the last boot left, before Nomad starts.",
        "shutdown": "Stop hook: remove this host's services if it is going down.",
        "drain": "Drain this node through Nomad, and end when Consul is clean.",
    },
    "Set up a host": {
        "setup": "Set this host up: policies, tokens, TLS files, configuration and units.",
        "policy": "Print a shipped ACL policy, or with no NAME list them.",
        "copy-credentials": "Bring the units' copies of TLS and token files up to date.",
        "install-units": "Put the systemd units, their user and a configuration file in place.",
    },
    "Work with job files and templates": {
        "apply": "Change a running Nomad job's templates to those in its file.",
        "validate": "Check job files and their templates, and list what they declare.",
        "adopt": "Make a declared job from a Nomad job's templates.",
        "render": "Render the declared jobs' templates once, and signal their tasks.",
        "identities": "Issue and revoke the identity tokens of declared Connect services.",
    },
    "Try it out": {
        "demo": "Start a real Consul and Nomad, cut the power, and clean up.",
    },
}
_SUMMARIES = {name: summary for group in _GROUPS.values() for name, summary in group.items()}


class _Commands(Mapping[str, click.Command]):
    def __iter__(self) -> Iterator[str]:
        return iter(_SUMMARIES)

    def __len__(self) -> int:
        return len(_SUMMARIES)

    def __getitem__(self, name: str) -> click.Command:
        summary, module = _SUMMARIES[name], f"reconciler.cli.commands.{name.replace('-', '_')}"
        command: click.Command = importlib.import_module(module).command
        command.help = f"{summary}\n\n{inspect.getdoc(command.callback)}"
        return command


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _SUMMARIES))
        for title, group in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in group.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["click.shell_completion.CompletionItem"]:
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name, help=text) for name, text in _SUMMARIES.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)  # A group's own would import them.


@click.group(
    cls=_InOrderOfUse,
    commands=_Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """Removes Nomad services from Consul once they are proven gone.

    It reads the CONSUL_* and NOMAD_* variables that the two official CLIs read. Flags follow the command.

    \b
    Example:
      consul-reconciler plan    # See what is stale. Changes nothing.
      consul-reconciler sync    # Remove it.

    \b
    Shell completion (also zsh_source and fish_source):
      eval "$(_CONSUL_RECONCILER_COMPLETE=bash_source consul-reconciler)"
    """


def _say_error(line: str) -> None:
    import logging  # `--help` is quicker without these.

    from reconciler.config.systemd_journal import with_priority

    click.echo(with_priority(f"error: {line}", logging.ERROR, sys.stderr), err=True)


def main() -> None:
    try:
        cli(prog_name="consul-reconciler")
    except ReconcilerError as error:
        for line in redact(str(error)).splitlines():
            _say_error(line)
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno not in {errno.ENOSPC, errno.EDQUOT}:
            raise
        _say_error(f"{error.filename or 'the output'} cannot be written: {error.strerror}")
        os._exit(1)  # An ordinary exit would try to flush it again.
