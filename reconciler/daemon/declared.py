"""Follows the jobs folder, its tasks and its checks for the daemon, and wakes the pass when they change."""

import asyncio
import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client import Counter, Gauge

from reconciler.clients.consul import Consul
from reconciler.clients.consul_agent import declared_checks
from reconciler.daemon.context import DaemonContext
from reconciler.host.waiting import happens
from reconciler.jobs.checks.asyncio_tasks import TaskSet
from reconciler.jobs.checks.restarts import CheckRestarts, RestartAttempts
from reconciler.jobs.checks.scripts import ScriptChecks
from reconciler.jobs.services.declared_jobs import Jobs
from reconciler.model.finding import Reason
from reconciler.model.jobs.declared_job import DeclaredCheck, DeclaredJob, Snapshot
from reconciler.model.jobs.declared_task import DeclaredTask
from reconciler.model.read import Found

log = logging.getLogger(__name__)

_FOLDER_POLL = 0.25
_CHECKS_POLL = 0.5  # The agent's own list of checks does not block, and the catalog's lags behind it.


class _JobMetrics(NamedTuple):
    errors: Gauge
    scripts: Counter
    restarts: Counter


async def serve(context: DaemonContext) -> None:
    jobs, consul, registry = context.declared, context.agents.consul, context.metrics.registry
    assert isinstance(jobs, Jobs)
    metrics = _JobMetrics(
        Gauge("consul_reconciler_job_file_errors", "Job files that cannot be used.", registry=registry),
        Counter("consul_reconciler_script_checks", "Runs of script checks.", ["status"], registry=registry),
        Counter("consul_reconciler_check_restarts", "Restarts by check_restart.", ["outcome"], registry=registry),
    )
    try:
        async with asyncio.TaskGroup() as tasks:
            if consul and not context.settings.dry_run:
                tasks.create_task(_follow_checks(context, jobs, consul, tasks, metrics), name="checks")
            tasks.create_task(_follow_ports(context), name="ports")
            await _follow_folder(context, jobs, tasks, metrics)
    finally:  # The registry outlives a reload.
        for metric in metrics:
            registry.unregister(metric)


async def _follow_folder(context: DaemonContext, jobs: Jobs, tasks: asyncio.TaskGroup, metrics: _JobMetrics) -> None:
    followed: TaskSet[DeclaredTask] = TaskSet(tasks, lambda task: jobs.states.follow(task, context.wake.set))
    seen, token = Snapshot(), ""
    while True:
        # The first pass learns the node's name and address from Consul.
        snapshot = await jobs.refresh(jobs.node, remember=not context.settings.dry_run) if jobs.node else seen
        if snapshot is not seen:
            for error in (error for error in snapshot.errors if error not in seen.errors):
                log.error("a job file cannot be used", extra={"cause": error})
            if (snapshot.jobs, snapshot.errors) != (seen.jobs, seen.errors):
                log.info("job files read", extra={"jobs": len(snapshot.jobs), "errors": len(snapshot.errors)})
            metrics.errors.set(len(snapshot.errors))
            if jobs.registrar:
                followed.sync({task.key: task for entry in snapshot.entries for task in entry.tasks})
            else:  # With Consul, the pass reports them.
                context.status.part_problems["jobs"] = snapshot.errors
            seen = snapshot
            context.wake.set()
        if jobs.registrar and jobs.registrar.token_digest != token:
            token = jobs.registrar.token_digest
            context.wake.set()
        await asyncio.sleep(_FOLDER_POLL)


async def _follow_ports(context: DaemonContext) -> None:
    """Repeats the pass, less and less often, while a stopped task's port serves: no event says when it closes."""
    held: set[str] = set()
    since = asked = 0.0
    while True:
        await asyncio.sleep(_FOLDER_POLL)
        findings, now = context.status.report.entries if context.status.report else (), time.monotonic()
        before, held = held, {f.id for f in findings if f.reason is Reason.STILL_SERVING and not f.allocation}
        since = now if held - before else since
        if held and now - asked >= (now - since) / 10:
            asked = now
            context.wake.set()


async def _follow_checks(
    context: DaemonContext, jobs: Jobs, consul: Consul, tasks: asyncio.TaskGroup, metrics: _JobMetrics
) -> None:
    last = jobs.states.last
    scripts = ScriptChecks(tasks, consul, last, lambda status: metrics.scripts.labels(status).inc())
    attempts = RestartAttempts(context.database)
    restarts = CheckRestarts(tasks, consul, attempts, last, jobs.going_down, lambda o: metrics.restarts.labels(o).inc())
    known_checks: set[tuple[str, str, str]] = set()
    running: dict[str, DeclaredCheck] = {}
    while True:
        jobs.registered.clear()
        snapshot = jobs.snapshot or Snapshot()
        held = await declared_checks(consul) if running or snapshot.entries or snapshot.foreign_jobs else Found({})
        snapshot = jobs.snapshot or snapshot  # It may have changed during the read.
        checks, foreign = (_covered_checks(context, jobs, each) for each in (snapshot.jobs, snapshot.foreign_jobs))
        if isinstance(held, Found):
            # Scripts run for as long as their entries stay, even if their job is deleted or another folder's mark is
            # on them, or their checks would lapse.
            running = {check.id: check for check in (*running.values(), *foreign, *checks) if check.id in held.value}
            scripts.sync(running.values(), held.value)
            # Deleting a check does not move the index that the pass watches.
            held_checks = {(c.check_id, c.name, c.type) for c in held.value.values()}
            if held_checks != known_checks:
                known_checks = held_checks
                context.wake.set()
        await restarts.restart_failing(checks, held, scripts.results)
        unreported = {f"a script check's result cannot be reported: {why}" for why in scripts.unreported.values()}
        context.status.part_problems["checks"] = (*restarts.out_of_attempts.values(), *sorted(unreported)[:3])
        await happens(jobs.registered, _CHECKS_POLL)


def _covered_checks(context: DaemonContext, jobs: Jobs, of: Iterable[DeclaredJob]) -> list[DeclaredCheck]:
    if jobs.node is None:
        return []
    covers, node = context.settings.policy.covers, jobs.node.name
    entries = (entry for job in of for entry in job.entries)
    return [check for entry in entries if covers(node, entry.service.name) for check in entry.checks]
