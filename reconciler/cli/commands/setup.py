"""`setup`: shows its plan, asks, applies it, and runs `doctor` as the units' user."""

import fcntl
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from reconciler.lifecycle import units
from reconciler.model.errors import ConfigError, ReconcilerError

if TYPE_CHECKING:
    from reconciler.doctor.check import CheckResult
    from reconciler.setup.plan import Request, SetupPlan

_LOCK = Path("/run/consul-reconciler-setup.lock")
_UNFINISHED = Path("/run/consul-reconciler-setup.unfinished")  # systemd may still run on the old files.
_DOCTOR_ENVIRONMENT = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
_SUDO = "sudo seems to have dropped the CONSUL_* and NOMAD_* variables; use `sudo -E`, or set them in a root shell"
_TOKENS = 'to create tokens, setup needs a Consul token with acl = "write" and a Nomad management token'
_FILE = click.Path(path_type=Path, readable=False)


@click.command()
@click.option("--scope", type=click.Choice(["node", "cluster"]), help="This Consul node, or the whole catalog. [node]")
@click.option("--consul-token-file", type=_FILE, metavar="FILE", help="Use this token, and create none in Consul.")
@click.option("--nomad-token-file", type=_FILE, metavar="FILE", help="Use this token, and create none in Nomad.")
@click.option("--no-units", is_flag=True, help="Install no systemd units.")
@click.option("--dry-run", is_flag=True, help="Show what it would do, and change nothing.")
@click.option("--yes", is_flag=True, help="Do not ask.")
def command(scope: str | None, no_units: bool, dry_run: bool, yes: bool, **files: Path | None) -> None:
    """Set this host up: policies, tokens, TLS files, configuration and units.

    Run it as root, in a shell where the consul and nomad CLIs work. It never stores that shell's tokens, starts
    nothing, ends with doctor, and is safe to run again.

    \b
    Example:
      sudo -E consul-reconciler setup
    """
    from reconciler.setup.plan import Request

    token_files = {name.partition("_")[0]: _token_file(name, path) for name, path in files.items() if path}
    if os.geteuid() != 0:
        raise ReconcilerError("setup needs root; `sudo -E` keeps this shell's CONSUL_* and NOMAD_* variables")
    request = Request(scope, token_files, with_units=not no_units)
    if dry_run:
        _show(_plan(request))
        return
    with os.fdopen(os.open(_LOCK, os.O_CREAT | os.O_RDONLY, 0o600)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ReconcilerError("another setup is running on this host; wait for it to end") from None
        _show(plan := _plan(request))
        if plan.steps:
            _confirm(yes)
            _UNFINISHED.touch()
            for step in plan.steps:
                step.apply()
            _UNFINISHED.unlink()
            click.echo("Done.")
    sys.exit(_doctor())


def _token_file(name: str, path: Path) -> Path:
    from reconciler.config.settings import AgentSettings

    try:
        AgentSettings(token_file=path)
    except ValueError:  # The value is not echoed: it may be the token.
        raise ConfigError(f"--{name.replace('_', '-')} takes the path of a file that holds the token") from None
    return path


def _plan(request: "Request") -> "SetupPlan":
    import asyncio

    from reconciler.setup.plan import plan_setup

    try:
        plan = asyncio.run(plan_setup(request))
    except OSError as error:
        raise ReconcilerError(f"cannot read {error.filename}: {error.strerror}") from None
    except ReconcilerError as error:
        # A read that fails names only the rule that it needs.
        lines = [str(error), *[_TOKENS] * ("needs a token" in str(error)), *[_SUDO] * _sudo_explains(error)]
        raise type(error)("\n".join(lines)) from None
    if request.with_units and (plan.steps or _UNFINISHED.exists()):
        # That also starts the unit that follows the originals. The hooks read their files when they run.
        restart = units.systemctl("restart", units.DAEMON) if units.is_active(units.DAEMON) else []
        plan.steps = list(dict.fromkeys([*plan.steps, *units.systemctl("daemon-reload"), *restart]))
    return plan


def _sudo_explains(error: ReconcilerError) -> bool:
    """The addresses may come from /etc/environment, which sudo reads, and only the tokens be lost."""
    names = " ".join(name for name in os.environ if name.startswith(("CONSUL_", "NOMAD_")))
    dropped = not names or ("_TOKEN" in str(error) and "_TOKEN" not in names)
    return dropped and "SUDO_USER" in os.environ and not isinstance(error, ConfigError)


def _show(plan: "SetupPlan") -> None:
    click.echo("Setup will:" if plan.steps else "Nothing to change.")
    for step in plan.steps:
        click.echo(f"  {step.description}")
        if step.text and not step.text.startswith(units.WRITTEN_BY):  # `install-units --dry-run` shows the units.
            click.echo(textwrap.indent(step.text.strip(), "      "))
    for note in plan.notes:
        click.echo(f"warning: {note}", err=True)


def _confirm(yes: bool) -> None:
    try:
        agreed = yes or click.confirm("Go ahead?", err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise ReconcilerError("nothing was changed; to go ahead, answer y or pass --yes")


def _doctor() -> int:
    """Runs it as the units' user, with none of this shell's variables. Returns the exit code."""
    from reconciler.cli.commands.doctor import show_checks
    from reconciler.doctor.check import CheckResult, Severity

    click.echo(f"\ndoctor, as the user {units.USER}:")
    argv = [str(units.own_program()), "doctor", "--json", "--deadline=2m"]
    done = subprocess.run(
        argv, **units.as_user(), env=_DOCTOR_ENVIRONMENT, cwd="/", stdout=subprocess.PIPE, check=False
    )
    if not done.stdout:  # It has said why.
        return 1
    listed = json.loads(done.stdout)["checks"]
    checks = [CheckResult(c["name"], Severity(c["status"]), c["detail"], c["fix"]) for c in listed]
    checks = [check for check in checks if not only_needs_starting(check)]
    show_checks(checks)
    if any(check.status is Severity.FAULT for check in checks):
        click.echo("Mend the faults, and run setup again.")
        return 1
    if idle := units.not_started():
        click.echo(f"Next: systemctl start {' '.join(name.removesuffix('.service') for name in idle)}")
    return 0


def only_needs_starting(check: "CheckResult") -> bool:
    return check.fix in {
        f"systemctl enable --now {name}" for name in (units.HOOKS, units.DAEMON) if units.is_enabled(name)
    }
