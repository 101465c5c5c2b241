import gc
import os
import sys
from pathlib import Path
from typing import Any

import click

from reconciler.cli.options import options
from reconciler.cli.quick_start import quick_start
from reconciler.model.errors import ConfigError, ReconcilerError


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("-var", "--var", "variables", multiple=True, metavar="NAME=VALUE", help="As for `nomad job run`.")
@click.option("-var-file", "--var-file", "var_files", multiple=True, type=Path, metavar="FILE", help="Likewise.")
@click.option("-preserve-counts", "--preserve-counts", is_flag=True, help="Take each group's count from Nomad.")
@click.option("--namespace", metavar="NAME", help="The job's, unless its file names one. [default]")
@click.option("--remove", is_flag=True, help="Go back to the texts of Nomad's job, and hand the job back to Nomad.")
@click.option("-yes", "--yes", is_flag=True, help="Do not ask.")
@options("json", "dry_run", "deadline")
def command(file: Path, variables: tuple[str, ...], var_files: tuple[Path, ...], **flags: Any) -> None:
    """It shows the difference and asks. The clients' daemons then change one allocation after another, as the group's
    `update` block says, and replace none. To roll back, apply the earlier file.

    Exits 0 if every allocation has the file's texts, 1 if not, 2 for a bad file, and 3 if --dry-run found a difference.

    \b
    Example:
      consul-reconciler apply -var-file=prod.vars haproxy.nomad.hcl
    """
    quick_start()
    from reconciler.cli.applying import Applying
    from reconciler.cli.context import execute, settings_from
    from reconciler.cli.output import say_json
    from reconciler.jobs.apply.job_file import read_job_file

    gc.freeze()
    gc.enable()
    own = {name: flags.pop(name) for name in ("preserve_counts", "remove", "yes", "as_json")}
    namespace, deadline = flags.pop("namespace"), flags.pop("deadline")
    settings = settings_from(flags)
    if own["as_json"] and not (own["yes"] or settings.dry_run):
        raise ConfigError("--json cannot ask; add --yes or --dry-run")
    job = read_job_file(file, variables, var_files)
    job["Namespace"] = job.get("Namespace") or namespace or os.environ.get("NOMAD_NAMESPACE") or "default"
    applying = Applying(job, **own, dry_run=settings.dry_run)
    try:
        code = execute(settings, applying.run, deadline)
    except KeyboardInterrupt:
        what = (
            "the daemons go on with the edit; --dry-run shows how far" if applying.published else "nothing was changed"
        )
        raise ReconcilerError(f"interrupted; {what}") from None
    finally:
        if applying.as_json and applying.document:
            say_json(applying.document)
    sys.exit(code)
