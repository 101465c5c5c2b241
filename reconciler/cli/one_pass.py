"""What `plan` and `sync` share: one pass, its report, and a quick end."""

import gc
import os
import sys
from typing import Any, NoReturn


def run_pass(flags: dict[str, Any], deadline: float | None, as_json: bool, **intent: Any) -> NoReturn:
    # A fleet's pass makes a million objects that all live until the end. Searching them for garbage, and then freeing
    # them one by one, would take a fifth of the run.
    gc.disable()
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    from reconciler.cli.output import show
    from reconciler.cli.progress import run_showing_progress
    from reconciler.cli.wiring import execute, settings_from
    from reconciler.sweep.sweep import Intent

    settings = settings_from(flags)
    report = execute(settings, lambda wiring: run_showing_progress(wiring.sweep(), Intent(**intent)), deadline)
    show(report, as_json)
    left_to_the_system: list[object] = [report]
    left_to_the_system.append(left_to_the_system)  # A frozen cycle is never freed.
    gc.freeze()
    sys.exit(report.exit_code())
