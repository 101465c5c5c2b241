"""`setup`: shows its plan, asks, applies it, and runs `doctor` as the units' user."""

import asyncio
import fcntl
import os
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click

from reconciler.cli.output import confirm
from reconciler.clients.host_acls import OperatorTokenError
from reconciler.config.settings import AgentSettings
from reconciler.install import units
from reconciler.install.setup import drain_unit
from reconciler.install.setup.plan import Request, SetupPlan, plan_setup
from reconciler.install.setup.removal import plan_removal
from reconciler.model.errors import ConfigError, ReconcilerError

_LOCK = Path("/run/consul-reconciler-setup.lock")
_UNFINISHED = Path("/run/consul-reconciler-setup.unfinished")  # systemd may still run on the old files.
_DOCTOR_ENVIRONMENT = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
_SUDO = "sudo seems to have dropped the CONSUL_* and NOMAD_* variables; use `sudo -E`, or set them in a root shell"
_FILE = click.Path(path_type=Path, readable=False)


@click.command()
@click.option("--scope", type=click.Choice(["node", "cluster"]), help="This Consul node, or the whole catalog. [node]")
@click.option("--consul-token-file", type=_FILE, metavar="FILE", help="Use this token, and create none in Consul.")
@click.option("--nomad-token-file", type=_FILE, metavar="FILE", help="Use this token, and create none in Nomad.")
@click.option("--drain", is_flag=True, help="Drain this node at every shutdown, and make it eligible after the boot.")
@click.option(
    "--templates", is_flag=True, help="Follow the jobs that are given to `apply`. The daemon then runs as root."
)
@click.option("--readiness-checks", is_flag=True, help="Keep traffic off a service whose task is not running.")
@click.option("--no-units", is_flag=True, help="Install no systemd units.")
@click.option("--remove", is_flag=True, help="Undo setup: the units, this host's tokens and the configuration.")
@click.option("--dry-run", is_flag=True, help="Show what it would do, and change nothing.")
@click.option("--yes", is_flag=True, help="Do not ask.")
def command(
    scope: str | None,
    drain: bool,
    templates: bool,
    readiness_checks: bool,
    no_units: bool,
    remove: bool,
    dry_run: bool,
    yes: bool,
    **files: Path | None,
) -> None:
    """Run it as root, in a shell where the consul and nomad CLIs work. It never stores that shell's tokens, starts
    no removals, ends with doctor, and is safe to run again.

    \b
    Example:
      sudo -E consul-reconciler setup
    """
    token_files = {name.partition("_")[0]: _token_file(name, path) for name, path in files.items() if path}
    if remove and (scope or drain or templates or readiness_checks or no_units or token_files):
        raise ConfigError("--remove undoes all of setup; give it only --yes or --dry-run")
    if os.geteuid() != 0:
        raise ReconcilerError("setup needs root; `sudo -E` keeps this shell's CONSUL_* and NOMAD_* variables")
    if remove:
        sys.exit(_remove(dry_run, yes))
    request = Request(scope, token_files, not no_units, drain, templates, readiness_checks)
    if dry_run:
        _show(_plan(request))
        return
    with _locked():
        plan = _plan(request)
        _show(plan)
        if plan.steps:
            _apply(plan, yes)
            click.echo("Done.")
    sys.exit(_doctor())


def _remove(dry_run: bool, yes: bool) -> int:
    """Returns the exit code."""
    with nullcontext() if dry_run else _locked():
        try:
            plan = asyncio.run(plan_removal())
        except OSError as error:
            raise ReconcilerError(f"cannot read {error.filename}: {error.strerror}") from None
        _show(plan)
        for cause in plan.left:
            click.echo(f"error: {cause}", err=True)
        if plan.steps and not dry_run:
            _apply(plan, yes)
    if plan.left:
        fix = "mend that or revoke the token yourself, and run this again; if the cluster is gone, delete that folder"
        click.echo(f"error: {units.CONFIG.parent}/ stays while a token is left; {fix}", err=True)
    elif not dry_run:
        for folder in units.uninstall_steps()[1]:
            click.echo(f"{folder}/ stays, with {'the journal' if folder == units.STATE else 'your own files'}.")
        click.echo("Done. The policies stay, since hosts share them.")
    return 1 if plan.left else 0


@contextmanager
def _locked() -> Iterator[None]:
    with os.fdopen(os.open(_LOCK, os.O_CREAT | os.O_RDONLY, 0o600)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ReconcilerError("another setup is running on this host; wait for it to end") from None
        yield


def _apply(plan: SetupPlan, yes: bool) -> None:
    if not yes:
        confirm("Go ahead?", "nothing was changed; to go ahead, answer y or pass --yes")
    _UNFINISHED.touch()
    for step in plan.steps:
        step.apply()
    _UNFINISHED.unlink()


def _token_file(name: str, path: Path) -> Path:
    try:
        AgentSettings(token_file=path)
    except ValueError:  # The value is not echoed: it may be the token.
        raise ConfigError(f"--{name.replace('_', '-')} takes the path of a file that holds the token") from None
    return path


def _plan(request: Request) -> SetupPlan:
    try:
        plan = asyncio.run(plan_setup(request))
    except OSError as error:
        raise ReconcilerError(f"cannot read {error.filename}: {error.strerror}") from None
    except ReconcilerError as error:
        # The addresses may come from /etc/environment, which sudo reads, and only the tokens be lost.
        names = [name for name in os.environ if name.startswith(("CONSUL_", "NOMAD_"))]
        if isinstance(error, OperatorTokenError):
            names = [name for name in names if "_TOKEN" in name]
        if names or "SUDO_USER" not in os.environ or isinstance(error, ConfigError):
            raise
        raise ReconcilerError(f"{error}\n{_SUDO}") from None
    if request.with_units and (plan.steps or _UNFINISHED.exists()):
        # That also starts the unit that follows the originals. The hooks read their files when they run.
        restart = units.systemctl("restart", units.DAEMON) if units.is_active(units.DAEMON) else []
        plan.steps = list(dict.fromkeys([*plan.steps, *units.systemctl("daemon-reload"), *restart]))
    if request.drain:
        plan.steps += drain_unit.start_steps()
    return plan


def _show(plan: SetupPlan) -> None:
    click.echo("Setup will:" if plan.steps else "Nothing to change.")
    for step in plan.steps:
        click.echo(f"  {step.description}")
        if step.text and not step.writes_unit:  # `install-units --dry-run` shows the units.
            click.echo(textwrap.indent(step.text.strip(), "      "))
    for note in plan.notes:
        click.echo(f"warning: {note}", err=True)


def _doctor() -> int:
    """Runs it as the units' user, with none of this shell's settings. Returns the exit code."""
    click.echo(f"\ndoctor, as the user {units.USER}:")
    argv = [str(units.own_program()), "doctor", "--before-start", "--deadline=2m"]
    environment = _DOCTOR_ENVIRONMENT | {"NO_COLOR": os.environ.get("NO_COLOR", "")}
    if subprocess.run(argv, **units.as_user(), env=environment, cwd="/", check=False).returncode:
        click.echo("Mend the faults, and run setup again.")
        return 1
    if idle := units.not_started():
        click.echo(f"Next: systemctl start {' '.join(name.removesuffix('.service') for name in idle)}")
    return 0
