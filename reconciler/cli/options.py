"""The flags that commands share. One that is named as a setting overrides that setting."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from reconciler.model.duration import parse_duration
from reconciler.model.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])


class Duration(click.ParamType[float]):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return value if isinstance(value, float) else parse_duration(value)
        except ValueError as error:
            raise ConfigError(f"{param.opts[0] if param else 'duration'}: {error}") from None


def _switch(name: str, meaning: str) -> Callable[[F], F]:
    # None when absent, so that it does not override `true` in the file.
    return click.option(name, is_flag=True, default=None, help=meaning)


_PATH = click.Path(path_type=Path, readable=False)
_OPTIONS = {
    "config": click.option(
        "--config", type=_PATH, metavar="FILE", help="Configuration file. [/etc/consul-reconciler/config.toml]"
    ),
    "scope": click.option(
        "--scope", type=click.Choice(["node", "cluster"]), help="This Consul node, or the whole catalog. [node]"
    ),
    "json": click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
    "dry_run": _switch("--dry-run", "Report, and change nothing."),
    "force": click.option("--force", is_flag=True, help="Override the breaker, and reset it."),
    "grace": click.option("--grace", metavar="DURATION", help="How long indirect evidence must hold. [2m]"),
    "deadline": click.option("--deadline", type=Duration(), help="End by then, whatever hangs."),
    "state_dir": click.option(
        "--state-dir", type=_PATH, metavar="DIR", help="Folder of the state file. [/var/lib/consul-reconciler]"
    ),
    "jobs": click.option("--jobs", type=_PATH, metavar="DIR", help="Folder of declared jobs."),
    "templates": _switch("--templates", "Follow the templates of jobs that were given to `apply`."),
    "no_consul": _switch("--no-consul", "This host has no Consul."),
    "no_nomad": _switch("--no-nomad", "This host has no Nomad."),
    "revoke_tokens": _switch("--revoke-tokens", "In cluster scope, revoke the tokens that ended allocations left."),
    "sweep_nomad_registry": _switch(
        "--sweep-nomad-registry", "In cluster scope, remove stale records from Nomad's own registry."
    ),
    "prune_nodes": click.option(
        "--prune-nodes", metavar="DURATION", help="In cluster scope, remove nodes that have been dead this long."
    ),
    "listen": click.option("--listen", metavar="HOST:PORT", help="Where to serve HTTP. [127.0.0.1:9746]"),
    "interval": click.option("--interval", metavar="DURATION", help="The longest time between passes. [30s]"),
    "restore_eligibility": _switch("--restore-eligibility", "Undo Nomad's own drain_on_shutdown too."),
    "readiness_checks": _switch("--readiness-checks", "Keep traffic off a service whose task is not running."),
    "log_level": click.option(
        "--log-level", type=click.Choice(["debug", "info", "warning", "error"]), help="What to log. [info]"
    ),
    "log_format": click.option("--log-format", type=click.Choice(["text", "json"]), help="How to log. [text]"),
}
CLUSTER_OPTIONS = ("revoke_tokens", "sweep_nomad_registry", "prune_nodes")
PASS_OPTIONS = ("grace", "state_dir", "jobs", "no_consul", "no_nomad")


def options(*names: str) -> Callable[[F], F]:
    """Adds these flags, and those that every command has. Those that the command does not name go to `**flags`."""

    def decorate(command: F) -> F:
        for name in reversed(["config", *names, "log_level", "log_format"]):
            command = _OPTIONS[name](command)
        return command

    return decorate
