"""The loop of passes."""

import asyncio
import logging
import time
from contextlib import suppress

from reconciler.core.finding import Outcome
from reconciler.core.policy import Scope
from reconciler.core.read import Fault, Unknown
from reconciler.core.report import Report
from reconciler.daemon.changes import log_changes
from reconciler.daemon.context import Context
from reconciler.daemon.topics import topics
from reconciler.sweep.sweep import Intent, Sweep

log = logging.getLogger(__name__)

_NODE_GAP = 0.05  # Changes come in bursts.
_FIRST_RETRY = 0.25
_OVERDUE = 120.0  # Beyond the interval, and beyond what the last pass took.


async def serve(context: Context) -> None:
    settings, status, wake = context.settings, context.status, context.wake
    sweep = Sweep(settings, context.agents, context.database, context.declared)
    gap = settings.cluster.min_gap if settings.scope is Scope.CLUSTER else _NODE_GAP
    retry = _FIRST_RETRY
    while True:
        wake.clear()  # Before the pass, so that a change during it causes one more.
        report = await _one_pass(sweep, context)
        log_changes(status.report, report)
        status.record(report)
        context.metrics.count(report)
        context.watches.follow(wake.set, topics(context.agents, report))

        failed = not report.complete or any(finding.outcome is Outcome.FAILED for finding in report.faults)
        retry = min(retry * 2, settings.interval) if failed else _FIRST_RETRY
        pause = min(retry if failed else settings.interval, report.grace_ends_in or settings.interval)
        status.overdue_at = time.monotonic() + max(pause, gap) + 3 * report.duration + _OVERDUE
        await asyncio.sleep(gap)
        with suppress(TimeoutError):
            async with asyncio.timeout(pause - gap):
                await wake.wait()


async def _one_pass(sweep: Sweep, context: Context) -> Report:
    try:
        return await sweep.run(Intent(continuous=True))
    except Exception as error:  # A fault in one pass must not end the checks and templates too.
        log.exception("pass crashed")
        problem = Unknown(Fault.LOCAL, f"the pass crashed with {type(error).__name__}", "report the log's traceback")
        return Report(context.settings.scope, problems=(problem,))
