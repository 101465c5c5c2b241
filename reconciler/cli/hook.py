"""What `startup` and `shutdown` share. A boot or a power-off waits for them, so they start and end quickly."""

import gc
import os
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from reconciler.cli.wiring import Wiring
    from reconciler.core.report import Report


def run_hook(
    work: Callable[["Wiring"], Awaitable["Report"]], flags: dict[str, Any], deadline: float, as_json: bool
) -> NoReturn:
    started = time.monotonic()
    # Searching modules for garbage, and every installed package for plugins, would take a quarter of the run.
    gc.disable()
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    from reconciler.cli.output import show
    from reconciler.cli.wiring import execute, settings_from

    settings = settings_from({**flags, "scope": "node"})
    gc.freeze()
    gc.enable()
    # The imports count towards the deadline, but on a machine that crawls they must not use it all up.
    report = execute(settings, work, max(deadline - (time.monotonic() - started), deadline / 2))
    show(report, as_json)
    gc.freeze()
    sys.exit(report.exit_code(hook=True))
