"""What `plan`, `sync` and the two hooks share: a quick start, the report, and a quick end."""

import gc
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NoReturn

from reconciler.cli.quick_start import quick_start

if TYPE_CHECKING:
    from reconciler.cli.context import CommandContext
    from reconciler.model.report import Report

Work = Callable[["CommandContext"], Awaitable["Report"]]


def run_pass(flags: dict[str, Any], deadline: float | None, as_json: bool, **mode: Any) -> NoReturn:
    async def work(context: "CommandContext") -> "Report":
        from reconciler.cli.progress import run_showing_progress
        from reconciler.model.mode import Mode

        wanted = Mode(only_pass=True, **mode)
        report = await run_showing_progress(context.sweep(), wanted)
        return await context.diagnoser().diagnose(report) if wanted.read_only else report

    _run(work, flags, deadline, as_json, hook=False)


def run_hook(work: Work, flags: dict[str, Any], deadline: float, as_json: bool) -> NoReturn:
    _run(work, {**flags, "scope": "node"}, deadline, as_json, hook=True)


def _run(work: Work, flags: dict[str, Any], deadline: float | None, as_json: bool, *, hook: bool) -> NoReturn:
    started = time.monotonic()
    quick_start()
    from reconciler.cli.context import execute, settings_from
    from reconciler.cli.output import show

    settings = settings_from(flags)
    if hook:
        gc.freeze()
        gc.enable()  # It may wait for Consul for a long time, and each try leaves garbage.
        # The imports count towards its deadline, but on a machine that crawls they must not use it all up.
        deadline = deadline and max(deadline - (time.monotonic() - started), deadline / 2)
    report = execute(settings, work, deadline)
    show(report, as_json, hook=hook)
    gc.freeze()  # Python would search once more as it exits.
    sys.exit(report.exit_code(hook=hook))
