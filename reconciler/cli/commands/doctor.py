import sys
from dataclasses import asdict
from typing import Any

import click

from reconciler.cli.context import execute, settings_from
from reconciler.cli.options import CLUSTER_OPTIONS, PASS_OPTIONS, options
from reconciler.cli.output import columns, say, say_json
from reconciler.doctor.check import CheckResult, Severity
from reconciler.doctor.run_checks import run_checks
from reconciler.model.plural import plural

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command()
@options("scope", "json", "deadline", "dry_run", "restore_eligibility", *CLUSTER_OPTIONS, *PASS_OPTIONS)
@click.option("--before-start", is_flag=True, hidden=True)  # For `setup`, which starts no unit.
def command(as_json: bool, deadline: float | None, before_start: bool, **flags: Any) -> None:
    """Changes nothing. Give it the flags that the daemon has. Exits 1 on a fault, and 0 if there are only warnings.

    \b
    Example:
      consul-reconciler doctor --json | jq '.checks[] | select(.status == "fault")'
    """
    settings = settings_from(flags)
    checks = execute(
        settings, lambda w: run_checks(settings, w.agents, w.database, w.sweep(), before_start=before_start), deadline
    )
    healthy = all(check.status is not Severity.FAULT for check in checks)
    if as_json:
        listed = [asdict(check) for check in checks]
        say_json({"scope": settings.scope, "healthy": healthy, "checks": listed})
    else:
        _show(checks)
    sys.exit(0 if healthy else 1)


def _show(checks: list[CheckResult]) -> None:
    rows = []
    for check in checks:
        rows.append([check.status, check.name, check.detail])
        if check.fix:
            rows.append(["", "", f"fix: {check.fix}"])
    for (status, _, _), line in zip(rows, columns(rows), strict=True):
        say(click.style(status, fg=_COLOURS.get(status), bold=True) + line.removeprefix(status))
    counts = {word: sum(check.status == word for check in checks) for word in ("fault", "warning")}
    say("\n" + ", ".join(plural(n, word) if n else f"no {word}s" for word, n in counts.items()).capitalize() + ".")
