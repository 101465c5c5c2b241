"""`install-units`: the systemd units, their user and a configuration file."""

import os
import textwrap
from pathlib import Path

import click

from reconciler.install import units
from reconciler.install.steps import InstallStep
from reconciler.model.errors import ConfigError, ReconcilerError

_NEXT = f"""
Next:
  1. {{program}} setup, or name the agents and the token files in {units.CONFIG}
  2. runuser -u {units.USER} -- {{program}} doctor
  3. systemctl restart {units.HOOKS} {units.DAEMON}
To drain this node at every shutdown as well: {{program}} setup --drain"""


@click.command("install-units")
@click.option(
    "--jobs",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Have the daemon follow the declared jobs in DIR. It then runs as root.",
)
@click.option("--dry-run", is_flag=True, help="Show what would be written, and change nothing.")
@click.option("--remove", is_flag=True, help="Stop and remove the units. Your configuration and the journal stay.")
@click.option("--unless-edited", is_flag=True, hidden=True)  # For the packages, which upgrade with nobody watching.
def command(jobs: Path | None, dry_run: bool, remove: bool, unless_edited: bool) -> None:
    """The daemon and the boot and shutdown hooks are enabled, but not started. Run it again after an upgrade.

    \b
    Example:
      consul-reconciler install-units --dry-run
    """
    if remove and jobs:
        raise ConfigError("--remove takes no --jobs: it removes all that install-units wrote")
    if os.geteuid() != 0 and not dry_run:
        raise ReconcilerError("install-units writes to /etc; run it as root, or add --dry-run to see what it would do")
    try:
        if remove:
            _remove(dry_run)
        else:
            _install(jobs and jobs.absolute(), dry_run, unless_edited)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ReconcilerError(f"cannot read {error.filename}: {error.strerror}; run it as root") from error


def _install(jobs: Path | None, dry_run: bool, unless_edited: bool) -> None:
    program = units.own_program()
    steps = units.install_steps(program, jobs)
    if unless_edited and any(step.saves_edit for step in steps):
        # The edit may be what keeps the daemon from removing anything.
        see = "see consul-reconciler install-units --dry-run"
        click.echo(f"warning: the units were edited, so they were not updated; {see}", err=True)
        return
    if cause := units.why_not_runnable(program):
        fault = f"{cause}; install the wheel in /opt/consul-reconciler, on a Python that every user can run"
        if not dry_run:
            raise ReconcilerError(fault)
        click.echo(f"warning: {fault}", err=True)
    _apply(steps, dry_run)
    if steps and not dry_run:
        click.echo(_NEXT.format(program=program))


def _remove(dry_run: bool) -> None:
    steps, kept = units.uninstall_steps()
    _apply(steps, dry_run)
    for folder in kept:
        click.echo(f"keep {folder}/, which holds your files")
    if {units.CONFIG.parent, units.STATE}.intersection(kept):
        click.echo(f"keep the user {units.USER} until those are gone; then run this again, or userdel")


def _apply(steps: list[InstallStep], dry_run: bool) -> None:
    if not steps:
        click.echo("nothing to change")
    for step in steps:
        if not dry_run:
            step.apply()
        click.echo(f"would {step.description}" if dry_run else step.description)
        if dry_run and step.text:
            click.echo(textwrap.indent(step.text, "    "))
