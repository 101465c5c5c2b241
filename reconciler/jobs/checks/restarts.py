"""`check_restart`: restarts the tasks of a check that keeps failing, within the limits of their `restart` block."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from reconciler.clients.consul import Consul
from reconciler.clients.consul_agent import AgentCheck, leader
from reconciler.host.boot import boot_id
from reconciler.jobs.checks.failure_timers import FailureTimers
from reconciler.jobs.checks.scripts import LastState, ScriptResult
from reconciler.jobs.drivers.factory import driver_for
from reconciler.model.duration import NANOSECONDS, format_duration
from reconciler.model.jobs.declared_job import DeclaredCheck
from reconciler.model.jobs.declared_task import DeclaredTask
from reconciler.model.read import Found, FoundOrUnknown, Unknown
from reconciler.state.database import Database
from reconciler.state.documents import Document

log = logging.getLogger(__name__)

_Results = Mapping[str, ScriptResult]


class RestartAttempts:
    """The times of each task's restarts in this boot. They are stored, so restarting the daemon resets no count."""

    def __init__(self, database: Database) -> None:
        self._document = Document(database, "declared/restarts", dict[str, dict[str, list[float]]])
        self._times = (self._document.load() or {}).get(boot_id(), {})

    def _recent(self, task: DeclaredTask, now: float) -> list[float]:
        return [at for at in self._times.get(task.key, ()) if now - at < task.restart.interval / NANOSECONDS]

    def used_up(self, task: DeclaredTask, now: float) -> bool:
        return len(self._recent(task, now)) >= task.restart.attempts

    def too_soon(self, task: DeclaredTask, now: float) -> bool:
        return any(now - at < task.restart.delay / NANOSECONDS for at in self._times.get(task.key, ()))

    def record(self, task: DeclaredTask, now: float) -> None:
        self._times = self._times | {task.key: [*self._recent(task, now), now]}
        self._document.save({boot_id(): self._times})


class CheckRestarts:
    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        consul: Consul,
        attempts: RestartAttempts,
        state: LastState,
        going_down: Callable[[], Awaitable[bool]],
        count: Callable[[str], None],
    ) -> None:
        self._tasks, self._consul, self._attempts, self._state = tasks, consul, attempts, state
        self._going_down, self._count = going_down, count
        self._timers = FailureTimers()
        self._checks: Sequence[DeclaredCheck] = ()
        self._restarting: set[str] = set()
        self._stopped: set[str] = set()
        self.out_of_attempts: dict[str, str] = {}  # By task.

    async def restart_failing(
        self, checks: Sequence[DeclaredCheck], held: FoundOrUnknown[Mapping[str, AgentCheck]], scripts: _Results
    ) -> None:
        self._checks = checks = [check for check in checks if check.check.check_restart]
        on_agent = held.value if isinstance(held, Found) else {}
        statuses = {c.id: _status(c, on_agent[c.id], scripts) for c in checks if c.id in on_agent}
        # A task that needs Consul fails its checks during an outage, and a restart would not help it.
        if {"warning", "critical"} & {*statuses.values()} and isinstance(await leader(self._consul), Unknown):
            statuses = {}
        now = time.monotonic()
        states = {task.key: self._state(task) for check in checks for task in check.restarts}
        self._started({key for key in self._stopped if states.get(key) == Found(True)})
        self._stopped = {key for key, state in states.items() if state == Found(False)}
        out_of_attempts: dict[str, str] = {}
        for check in self._timers.over_limit(checks, statuses, now):
            running = [task for task in check.restarts if self._state(task) == Found(True)]
            allowed = [task for task in running if not self._attempts.used_up(task, now)]
            out_of_attempts |= {task.key: _used_up(task, check) for task in running if task not in allowed}
            busy = any(task.key in self._restarting for task in check.restarts)
            if allowed and not busy and not any(self._attempts.too_soon(task, now) for task in allowed):
                self._restarting.update(task.key for task in allowed)
                self._tasks.create_task(self._restart_all(allowed, check), name=f"restart for {check.id}")
        for key in out_of_attempts.keys() - self.out_of_attempts.keys():
            log.warning("no restart attempts are left", extra={"task": key, "detail": out_of_attempts[key]})
        self.out_of_attempts = out_of_attempts

    async def _restart_all(self, tasks: list[DeclaredTask], cause: DeclaredCheck) -> None:
        keys = {task.key for task in tasks}
        try:
            if not await self._going_down():
                await asyncio.gather(*(self._restart(task, cause) for task in tasks))
        finally:
            self._restarting -= keys
            self._started(keys)

    def _started(self, keys: set[str]) -> None:
        for check in self._checks if keys else ():
            if any(task.key in keys for task in check.restarts):
                self._timers.restarted(check, time.monotonic())

    async def _restart(self, task: DeclaredTask, cause: DeclaredCheck) -> None:
        driver = driver_for(task)
        if await driver.running() != Found(True):  # The command might start what an operator has just stopped.
            return
        fields = {"task": task.key, "service": cause.service, "check": cause.check.name}
        log.warning("restarting a task for its failing check", extra=fields)
        self._attempts.record(task, time.monotonic())
        result = await driver.restart()
        if isinstance(result, Unknown):
            log.error("restart failed", extra={**fields, "cause": str(result)})
        self._count("failed" if isinstance(result, Unknown) else "restarted")


def _status(check: DeclaredCheck, held: AgentCheck, scripts: _Results) -> str:
    if check.runs_in:  # Use the script's own result: Consul's copy also turns critical when only reporting fails.
        return scripts[check.id].status if check.id in scripts else ""
    return held.status if held.output else ""  # A check is critical, and has no output, until it has first run.


def _used_up(task: DeclaredTask, check: DeclaredCheck) -> str:
    within = f"{task.restart.attempts} in {format_duration(task.restart.interval / NANOSECONDS)}"
    return f"{task.key} fails the check {check.check.name!r} and has had its restarts ({within}); fix the task"
