"""The loop of passes."""

import asyncio
import logging
import math
import time
from contextlib import AsyncExitStack
from dataclasses import asdict, replace

from reconciler.clients.api import Api
from reconciler.clients.leader import follow_leader
from reconciler.daemon.context import DaemonContext
from reconciler.daemon.follow.cluster import ClusterFollower, RegistryFollower
from reconciler.daemon.follow.node import NodeFollower
from reconciler.daemon.lock import Lock
from reconciler.daemon.log_changes import log_changes
from reconciler.daemon.log_problems import ProblemLog
from reconciler.daemon.traffic import TrafficWatch
from reconciler.model.mode import Focus, Mode
from reconciler.model.policy import Scope
from reconciler.model.read import Fault, Unknown
from reconciler.model.report import Report
from reconciler.sweep.progress import Progress
from reconciler.sweep.sweep import Sweep

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL = 10.0  # A pass logs its progress this often.
_OVERDUE_MARGIN = 120.0  # Beyond the interval, and beyond what the last pass took.


async def serve(context: DaemonContext) -> None:
    settings, agents = context.settings, context.agents
    cluster = settings.scope is Scope.CLUSTER
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        lock = None
        # A dry run takes no lock: it would keep a replica that acts from acting.
        if cluster and agents.consul and agents.nomad and not settings.dry_run:
            lock = Lock(context, agents.consul, agents.nomad)
            tasks.create_task(lock.keep(), name="lock")
            await lock.tried.wait()
        passes = _Passes(context, lock)
        stack.callback(passes.sweep.close)
        tasks.create_task(passes.traffic.keep_looking(), name="traffic")
        if cluster and settings.cluster.schedule:
            await passes.on_schedule(settings.cluster.schedule)
        if cluster and not agents.consul:
            await passes.on_changes(RegistryFollower(context))
        follower = (
            ClusterFollower(context, tasks, agents.consul, agents.nomad)
            if cluster and agents.consul and agents.nomad
            else NodeFollower(context, tasks)
        )
        if agents.consul and agents.nomad:
            context.watches.reserve(agents.nomad)
        for api in filter(None, (agents.consul, agents.nomad)):
            tasks.create_task(_restart_watches(context, follower, api), name=f"{api.source} leader")
        tasks.create_task(passes.sweep.follow_deaths(context.wake.set), name="deaths")
        await passes.on_changes(follower)


async def _restart_watches(context: DaemonContext, follower: NodeFollower | ClusterFollower, api: Api) -> None:
    def restart(sound_after: float) -> None:
        context.watches.restart(api)
        if follower.stream and api is context.agents.nomad:
            follower.stream.restart(sound_after)

    # Under a low rate limit, the passes keep nine tenths of it.
    least = 10 / context.settings.rate_limit if context.settings.rate_limit else 0
    await follow_leader(api, lambda: max(follower.probe_period(), least), restart)


class _Passes:
    def __init__(self, context: DaemonContext, lock: Lock | None) -> None:
        self._context, self._lock = context, lock
        self._problems = ProblemLog()
        self.sweep = Sweep(context.settings, context.agents, context.database, context.declared, daemon=True)
        self.traffic = TrafficWatch(context)

    async def on_changes(self, follower: NodeFollower | ClusterFollower | RegistryFollower) -> None:
        """`next_focus` waits until a pass is due. None asks for one that reads everything."""
        settings = self._context.settings
        while True:
            focus = await follower.next_focus()
            report = await self._one_pass(focus)
            follower.note(focus, report)
            longest_pause = max(settings.interval, settings.cluster.min_gap) + 3 * report.duration
            self._context.status.overdue_at = time.monotonic() + longest_pause + _OVERDUE_MARGIN

    async def on_schedule(self, expression: str) -> None:
        """Between the scheduled times it runs only read-only passes, and only while /health lacks a complete one."""
        from reconciler.config.schedule import Schedule

        schedule, settings, status = Schedule(expression), self._context.settings, self._context.status
        due, next_dry_pass = schedule.next_after(time.time()), -math.inf
        while True:
            # The wall clock may step, so it is read every second.
            due = min(due, schedule.next_after(time.time()))
            on_time, unseen = time.time() >= due, status.report is None or not status.report.complete
            if not on_time and not (unseen and time.monotonic() >= next_dry_pass):
                status.overdue_at = max(status.overdue_at, time.monotonic() + _OVERDUE_MARGIN)
                await asyncio.sleep(min(1, due - time.time()))
                continue
            report = await self._one_pass(read_only=not on_time)
            next_dry_pass = time.monotonic() + (0 if report.complete else settings.interval)
            status.overdue_at = time.monotonic() + 3 * report.duration + _OVERDUE_MARGIN
            await asyncio.sleep(max(settings.cluster.min_gap, 1))
            if on_time:
                due = schedule.next_after(time.time())

    async def _one_pass(self, focus: Focus | None = None, *, read_only: bool = False) -> Report:
        context, held_lock = self._context, self._lock.held_lock if self._lock else None
        mode = Mode(read_only=read_only, standby=bool(self._lock and not held_lock), held_lock=held_lock, focus=focus)
        try:
            report = await self._run_logging_progress(mode)
            while report.observation and report.observation.without_nomad:
                context.metrics.count(report)
                report = await self._run_logging_progress(mode)
        except Exception as error:  # A fault in one pass must not end the checks and templates too.
            log.exception("pass crashed")
            cause = f"the pass crashed with {type(error).__name__}"
            problem = Unknown(Fault.LOCAL, cause, "report the log's traceback")
            report = Report(context.settings.scope, problems=(problem,))
        if mode.standby:  # The findings are the leader's to report, or each would count once per replica.
            report = replace(report, findings=(), fleet_breaker="", grace_ends={})
        before, now = context.status.record(report)
        self._problems.note(now)
        log_changes(before, now)
        context.metrics.count(report)
        if not mode.standby:
            self.traffic.note(report)
        return report

    async def _run_logging_progress(self, mode: Mode) -> Report:
        progress, status = Progress(), self._context.status

        async def follow() -> None:
            while True:
                before = replace(progress)
                await asyncio.sleep(_PROGRESS_INTERVAL)
                if progress != before:  # A pass that a rate limit slows down is not overdue.
                    status.overdue_at = max(status.overdue_at, time.monotonic() + _OVERDUE_MARGIN)
                    log.info("pass under way", extra=asdict(progress))

        following = asyncio.create_task(follow(), name="progress")
        try:
            return await self.sweep.run(mode, progress)
        finally:
            following.cancel()
