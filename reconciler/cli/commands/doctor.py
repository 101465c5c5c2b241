import sys
from typing import TYPE_CHECKING, Any

import click

from reconciler.cli.options import CLUSTER_OPTIONS, PASS_OPTIONS, options

if TYPE_CHECKING:
    from reconciler.doctor.check import CheckResult

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command()
@options("scope", "json", "deadline", "dry_run", "restore_eligibility", *CLUSTER_OPTIONS, *PASS_OPTIONS)
def command(as_json: bool, deadline: float | None, **flags: Any) -> None:
    """Check connections, tokens and set-up, and name the fix for each fault.

    Changes nothing. Give it the flags that the daemon has. Exits 1 on a fault, and 0 if there are only warnings.

    \b
    Example:
      consul-reconciler doctor --json | jq '.checks[] | select(.status == "fault")'
    """
    from dataclasses import asdict

    from reconciler.cli.context import execute, settings_from
    from reconciler.cli.output import say_json
    from reconciler.doctor.check import Severity
    from reconciler.doctor.run_checks import run_checks
    from reconciler.model.report import JSON_VERSION

    settings = settings_from(flags)
    checks = execute(settings, lambda w: run_checks(settings, w.agents, w.database, w.sweep()), deadline)
    healthy = all(check.status is not Severity.FAULT for check in checks)
    if as_json:
        listed = [asdict(check) for check in checks]
        say_json({"version": JSON_VERSION, "scope": settings.scope, "healthy": healthy, "checks": listed})
    else:
        show_checks(checks)
    sys.exit(0 if healthy else 1)


def show_checks(checks: list["CheckResult"]) -> None:
    from reconciler.cli.output import columns, say

    rows = [row for c in checks for row in [[c.status, c.name, c.detail], *[["", "", f"fix: {c.fix}"]] * bool(c.fix)]]
    for (status, _, _), line in zip(rows, columns(rows), strict=True):
        say(click.style(status, fg=_COLOURS.get(status), bold=True) + line.removeprefix(status))
    counts = {word: sum(check.status == word for check in checks) for word in ("fault", "warning")}
    say("\n" + ", ".join(f"{n or 'no'} {word}{'s' * (n != 1)}" for word, n in counts.items()).capitalize() + ".")
