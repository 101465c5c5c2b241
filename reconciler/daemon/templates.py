"""Runs the template engine for the daemon: gives it the declared tasks, and puts its results in the status."""

import asyncio

from reconciler.daemon.context import DaemonContext
from reconciler.daemon.status import TemplateState
from reconciler.declared.jobs import Jobs
from reconciler.templates.engine import FileStatus, TemplateEngine


async def serve(context: DaemonContext) -> None:
    jobs, status = context.declared, context.status
    assert isinstance(jobs, Jobs)

    def publish(states: list[FileStatus]) -> None:
        status.templates = tuple(
            TemplateState(s.task.job, s.task.name, s.destination, s.problem, s.rendered_at) for s in states
        )

    engine = TemplateEngine(context.agents, context.database, context.watches, publish, context.settings.dry_run)
    changed = asyncio.Event()
    jobs.subscribe(changed)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(engine.run(), name="templates")
            while True:
                changed.clear()
                if jobs.snapshot:
                    engine.update(jobs.snapshot)
                await changed.wait()
    finally:
        status.templates = ()
