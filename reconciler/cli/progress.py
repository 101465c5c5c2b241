"""Runs a pass, and shows a progress bar on a terminal if it takes long."""

import asyncio
import logging
import sys

from reconciler.model.mode import Mode
from reconciler.model.report import Report
from reconciler.sweep.progress import Progress
from reconciler.sweep.sweep import Sweep

_SHOW_AFTER = 1.0


async def run_showing_progress(sweep: Sweep, mode: Mode) -> Report:
    if not sys.stderr.isatty():
        return await sweep.run(mode)
    progress = Progress()
    async with asyncio.TaskGroup() as tasks:
        drawing = tasks.create_task(_draw(progress), name="progress")
        report = await sweep.run(mode, progress)
        drawing.cancel()
    return report


async def _draw(progress: Progress) -> None:
    await asyncio.sleep(_SHOW_AFTER)
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.TextColumn("{task.description}"), bars.BarColumn(), bars.MofNCompleteColumn())
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:

        def make_room(_: logging.LogRecord) -> bool:
            bar.stop()  # The next turn draws it again, below the log's line.
            return True

        handlers = logging.getLogger().handlers
        for handler in handlers:
            handler.addFilter(make_room)
        try:
            while True:
                task = bar.add_task(progress.step, total=progress.total, completed=progress.done)
                bar.start()
                await asyncio.sleep(0.1)
                bar.remove_task(task)
        finally:
            for handler in handlers:
                handler.removeFilter(make_room)
