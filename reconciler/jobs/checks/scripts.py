"""Runs each script check inside its task, on its own schedule, and reports the result to a TTL check."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from reconciler.clients.consul import Consul
from reconciler.clients.consul_agent import AgentCheck, update_check
from reconciler.config.redaction import redact
from reconciler.host.child_processes import OUTPUT_LIMIT, Exit
from reconciler.jobs.checks.asyncio_tasks import TaskSet
from reconciler.jobs.drivers.factory import driver_for
from reconciler.model.duration import NANOSECONDS
from reconciler.model.jobs.declared_job import DeclaredCheck
from reconciler.model.jobs.declared_task import DeclaredTask
from reconciler.model.read import Found, FoundOrUnknown, Unknown

log = logging.getLogger(__name__)

_STAGGER = 0.02  # Between first runs, so that checks with the same interval do not always start together.
_SHUTDOWN_WAIT = 1.0  # Stopping the daemon may kill its scripts too, which must not count as a result.

LastState = Callable[[DeclaredTask], FoundOrUnknown[bool] | None]


class ScriptResult(NamedTuple):
    status: str
    output: str


def result_of(ran: FoundOrUnknown[Exit]) -> ScriptResult:
    if isinstance(ran, Unknown):
        return ScriptResult("critical", str(ran))
    done, status = ran.value, {0: "passing", 1: "warning"}.get(ran.value.code, "critical")
    output = done.output
    if done.timed_out_after is not None:
        status, output = "critical", f"{output}\nthe script {done.ending}".lstrip()
    elif not output and not done.ok:
        output = f"the script {done.ending}"
    return ScriptResult(status, redact(output).encode()[-OUTPUT_LIMIT:].decode(errors="ignore"))


class ScriptChecks:
    def __init__(
        self, tasks: asyncio.TaskGroup, consul: Consul, state: LastState, count: Callable[[str], None]
    ) -> None:
        self._consul, self._state, self._count = consul, state, count
        self._runners = TaskSet(tasks, self._follow)
        self._resend: dict[str, asyncio.Event] = {}
        self._next_start = 0.0
        self.results: dict[str, ScriptResult] = {}
        self.unreported: dict[str, Unknown] = {}

    def sync(self, checks: Iterable[DeclaredCheck], held: Mapping[str, AgentCheck]) -> None:
        """Runs the checks that the agent has. Resends a result that the agent has lost, as after its restart."""
        scripts = {check.id: check for check in checks if check.runs_in and check.id in held}
        self._runners.sync(scripts)
        self.results = {key: result for key, result in self.results.items() if key in scripts}
        self.unreported = {key: why for key, why in self.unreported.items() if key in scripts}
        self._resend = {key: self._resend.get(key) or asyncio.Event() for key in scripts}
        for key, result in self.results.items():
            if key in self.unreported or held[key].status != result.status:
                self._resend[key].set()

    async def _follow(self, check: DeclaredCheck) -> None:
        due = self._next_start = max(time.monotonic(), self._next_start + _STAGGER)
        await asyncio.sleep(due - time.monotonic())
        interval, resend = check.check.interval / NANOSECONDS, self._resend[check.id]
        # Reports have a task of their own, so that a slow Consul makes no script late.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._report(check, resend), name=f"report {check.id}")
            while True:
                result, before = await self._run(check), self.results.get(check.id)
                if result.status != (before.status if before else "passing"):
                    fields = {"service": check.service, "check": check.check.name, "status": result.status}
                    log.info("script check changed", extra=fields)
                self.results[check.id] = result
                self._count(result.status)
                resend.set()
                # A run that outlasts the interval skips the runs that it missed, and keeps the schedule.
                due += interval * max(1, math.ceil((time.monotonic() - due) / interval))
                await asyncio.sleep(due - time.monotonic())

    async def _run(self, check: DeclaredCheck) -> ScriptResult:
        assert check.runs_in is not None
        driver = driver_for(check.runs_in)
        if self._state(check.runs_in) == Found(False) and await driver.running() == Found(False):
            return ScriptResult("critical", f"the task {check.runs_in.name} is stopped")
        ran = await driver.exec([check.check.command, *check.check.args], check.check.timeout / NANOSECONDS)
        if isinstance(ran, Found) and ran.value.code in {-signal.SIGTERM, 128 + signal.SIGTERM}:
            await asyncio.sleep(_SHUTDOWN_WAIT)
        return result_of(ran)

    async def _report(self, check: DeclaredCheck, resend: asyncio.Event) -> None:
        while await resend.wait() and check.id in self.results:  # `sync` drops a result before this task ends.
            resend.clear()
            answer = await update_check(self._consul, check.id, check.service, *self.results[check.id])
            if isinstance(answer, Unknown):
                self.unreported[check.id] = answer
            else:
                self.unreported.pop(check.id, None)
