import sys
from pathlib import Path
from typing import Any

import click

from reconciler.cli.context import settings_from
from reconciler.cli.options import options
from reconciler.cli.output import printable, say, say_errors, say_json, say_warnings
from reconciler.jobs.files.folder import errors_since_last_good, read_paths
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.templates.syntax_check import syntax_errors
from reconciler.model.errors import ConfigError
from reconciler.model.jobs.declared_job import DeclaredJob
from reconciler.state.database import Database


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False), metavar="[FILE|DIR]...")
@options("json", "state_dir", "jobs")
def command(paths: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """It asks no agent and runs no command. With no argument it checks the jobs folder. Exits 2 on any error.

    \b
    Example:
      consul-reconciler validate edge.hcl
      consul-reconciler validate --jobs /etc/consul-reconciler/jobs
    """
    settings, node = settings_from(flags), host_node()
    paths = paths or ((settings.jobs,) if settings.jobs else ())
    if not paths:
        raise ConfigError("there is nothing to check; name job files, or add --jobs DIR")
    snapshot = read_paths(paths, node)
    errors = [*snapshot.errors, *syntax_errors(snapshot.tasks)]
    if not snapshot.errors:
        state = Database(settings.state_dir).path.parent
        errors += [error for path in paths for error in errors_since_last_good(path, state, node)]
    if as_json:
        say_json({"problems": errors, "jobs": [_described(job) for job in snapshot.jobs]})
    else:
        for line in (line for job in snapshot.jobs for line in _lines(job)):
            say(printable(line))
        if not errors:
            say("The job files are valid." if snapshot.jobs else "There are no job files, as `no-jobs` says.")
    say_warnings(snapshot.warnings)
    say_errors(errors)
    sys.exit(2 if errors else 0)


def _described(job: DeclaredJob) -> dict[str, Any]:
    services = [
        {"id": e.id, "service": e.service.name, "port": e.request["Port"], "tags": e.service.tags}
        | {"meta": e.service.meta, "checks": [check.check.name for check in e.checks]}
        for e in job.entries
    ]
    return {
        "job": job.name,
        "file": job.origin.file,
        "services": services,
        "templates": [template.destination for task in job.tasks for template in task.templates],
        "warnings": job.warnings,
        "no_effect": [{"line": origin.line, "name": name} for origin, name in job.no_effect],
    }


def _lines(job: DeclaredJob) -> list[str]:
    return [
        f"{job.origin.file}: job {job.name}",
        *(f"  service {entry.service.name}, as {entry.id}" for entry in job.entries),
        *(f"  template {template.destination}" for task in job.tasks for template in task.templates),
        *(f"  {name} on line {origin.line} has no effect" for origin, name in job.no_effect),
    ]
