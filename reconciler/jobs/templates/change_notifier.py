"""Decides when to signal one running copy of a task, and retries until its pending changes are delivered."""

import asyncio
import logging
import random
import time
from collections.abc import Callable

from reconciler.jobs.drivers.nomad import STARTING
from reconciler.jobs.templates.file_updater import FileUpdater
from reconciler.jobs.templates.render.outputs import task_and_allocation
from reconciler.jobs.templates.render.pending_changes import PendingChanges
from reconciler.jobs.templates.rollout.allocation_rollout import AllocationRollout
from reconciler.jobs.templates.signal_task import signal_or_restart
from reconciler.model.back_off import BackOff
from reconciler.model.read import Unknown

log = logging.getLogger(__name__)

_QUIET_PERIOD = 0.5  # Changes this close together cause one signal.
_TURN_POLL = 0.2
_MAX_DELAY = 5.0  # Files that keep changing must not delay the signal for ever.


class ChangeNotifier:
    def __init__(
        self,
        key: str,
        updaters: Callable[[], list[FileUpdater]],
        rollout: Callable[[], AllocationRollout | None],
        pending: PendingChanges,
        report: Callable[[], None],
    ) -> None:
        """`updaters` returns the updaters of the files that this target reads. A Nomad task has a `rollout`."""
        self._rollout = rollout
        self._key, self._updaters, self._pending, self._report = key, updaters, pending, report
        self._changed_at = time.monotonic()
        self._changed_since: set[str] = set()
        self.problem = ""
        self.undelivered: set[str] = set()

    def file_changed(self, destination: str) -> None:
        self._changed_at = time.monotonic()
        self._changed_since.add(destination)

    async def run(self) -> None:
        pause, retry = 0.0, BackOff(1.0, 30.0)
        while self._due() and self._updaters():
            if not self._allowed():
                await asyncio.sleep(_TURN_POLL)
                continue
            splay = max((updater.output.template.splay for updater in self._changed(self._allowed())), default=0)
            takes_turns = (rollout := self._rollout()) and rollout.is_delivering
            await asyncio.sleep(pause or (0 if takes_turns else random.uniform(0, splay)))
            await self._wait_until_quiet()
            failure = await self._deliver()
            if failure is None or failure is STARTING:
                retry.reset()
            pause = retry.next() if failure else 0.0

    async def _wait_until_quiet(self) -> None:
        latest = time.monotonic() + _MAX_DELAY
        while (now := time.monotonic()) < latest:
            is_whole = now - self._changed_at >= _QUIET_PERIOD or (
                (rollout := self._rollout()) and rollout.awaits_signal
            )
            if is_whole and not any(updater.busy for updater in self._updaters()):
                return
            await asyncio.sleep(0.02)

    async def _deliver(self) -> Unknown | None:
        due = self._allowed()
        target = next((updater.output.target(self._key) for updater in self._updaters()), None)
        if target is None:
            return None
        templates = [updater.output.template for updater in self._changed(due)]
        self._changed_since.clear()
        notified, failure = await signal_or_restart(target.driver, templates) if templates else ([], None)
        self.undelivered = {template.destination for template in templates}.difference(notified)
        # A file that changed again meanwhile may have been read too early.
        self._pending.mark_delivered(self._key, set(due) - self.undelivered - self._changed_since)

        fields = {"task": target.task, **({"allocation": target.allocation} if target.allocation else {})}
        problem = f"its task was not told of the change: {failure}" if failure and failure is not STARTING else ""
        if problem and problem != self.problem:
            log.warning("cannot notify the task; trying again", extra={**fields, "cause": str(failure)})
        elif notified and not failure:
            log.info("template change delivered", extra={**fields, "files": len(notified)})
        self.problem = problem
        self._report()
        return failure

    def _due(self) -> list[str]:
        due, outputs = self._pending.by_target().get(self._key, []), [updater.output for updater in self._updaters()]
        if any(output.problem for output in outputs):  # Its path may be unknown, so keep every unmatched change.
            return [output.template.destination for output in outputs if output.template.destination in due]
        return due

    def _allowed(self) -> list[str]:
        """A Nomad task restarts only in its turn. A signal for another file does not wait for that."""
        due, rollout = self._due(), self._rollout()
        if not task_and_allocation(self._key)[1] or (rollout and rollout.awaits_signal):
            return due
        templates = (updater.output.template for updater in self._changed(due))
        restarting = {template.destination for template in templates if template.change_mode == "restart"}
        return [path for path in due if path not in restarting]

    def _changed(self, due: list[str]) -> list[FileUpdater]:
        return [updater for updater in self._updaters() if updater.output.template.destination in due]
