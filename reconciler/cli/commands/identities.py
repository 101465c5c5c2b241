import sys
from typing import Any

import click

from reconciler.cli.context import CommandContext, execute, settings_from
from reconciler.cli.options import options
from reconciler.cli.output import columns, say, say_errors, say_json
from reconciler.jobs.services.declared_jobs import read_host_node, read_jobs
from reconciler.jobs.services.identities import Identities, TokenAction, TokenStep
from reconciler.model.errors import ConfigError


@click.command()
@options("json", "dry_run", "deadline", "state_dir", "jobs", "no_nomad")
def command(as_json: bool, deadline: float | None, **flags: Any) -> None:
    """Run it when job files are deployed, with a token that has acl = "write". The daemon needs no such token.

    \b
    Example:
      CONSUL_HTTP_TOKEN_FILE=operator.token consul-reconciler identities --jobs /etc/consul-reconciler/jobs
    """

    async def reconcile(context: CommandContext) -> tuple[list[str], list[TokenStep] | None]:
        consul = context.agents.consul
        if consul is None:
            raise ConfigError("identities needs Consul; unset no_consul")
        snapshot = await read_jobs(settings, consul, context.database, wait=True)
        assert settings.jobs is not None
        node = await read_host_node(consul)
        identities = Identities(consul, node, context.database, settings.jobs, acts=not settings.dry_run)
        steps = await identities.reconcile(snapshot)
        return [*snapshot.errors, *identities.errors], steps

    settings = settings_from(flags)
    errors, found = execute(settings, reconcile, deadline)
    steps = found or []
    failures = [f"{step.identity}: {step.error}" for step in steps if step.error]
    say_errors([*errors, *failures])
    changes = sum(step.action not in {TokenAction.KEEP, TokenAction.HOLD} and not step.error for step in steps)
    if as_json:
        rows = [step._asdict() | {"file": step.file and str(step.file)} for step in steps]
        say_json({"problems": [*errors, *failures], "identities": rows})
    elif found is None:
        say("Consul's ACLs are off, so services need no tokens.")
    else:
        table = [["failed" if s.error else s.action, s.service, str(s.file or s.identity)] for s in steps]
        for line in columns([["ACTION", "SERVICE", "TOKEN"], *table]) if steps else ():
            say(line)
        say(f"{changes} {'to change' if settings.dry_run else 'changed'}." if changes else "Nothing was changed.")
    sys.exit(2 if errors else 1 if failures else 3 if changes and settings.dry_run else 0)
