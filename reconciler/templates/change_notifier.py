"""Decides when to signal one running copy of a task, and retries until its pending changes are delivered."""

import asyncio
import logging
import random
import time
from collections.abc import Callable

from reconciler.drivers.nomad import STARTING
from reconciler.templates.file_updater import FileUpdater
from reconciler.templates.render.pending_changes import PendingChanges
from reconciler.templates.signal_task import signal_or_restart

log = logging.getLogger(__name__)

_QUIET_PERIOD = 0.5  # Changes this close together cause one signal.
_MAX_DELAY = 5.0  # Files that keep changing must not delay the signal for ever.
_MAX_RETRY = 30.0


class ChangeNotifier:
    def __init__(
        self, key: str, updaters: Callable[[], list[FileUpdater]], pending: PendingChanges, report: Callable[[], None]
    ) -> None:
        """`updaters` returns the updaters of the files that this target reads."""
        self._key, self._updaters, self._pending, self._report = key, updaters, pending, report
        self._changed_at = time.monotonic()
        self._changed_since: set[str] = set()
        self.problem = ""
        self.undelivered: set[str] = set()

    def file_changed(self, destination: str) -> None:
        self._changed_at = time.monotonic()
        self._changed_since.add(destination)

    async def run(self) -> None:
        pause = 0.0
        while self._due() and self._updaters():
            splay = max((updater.output.template.splay for updater in self._changed(self._due())), default=0)
            await asyncio.sleep(pause or random.uniform(0, splay))
            await self._wait_until_quiet()
            pause = await self._deliver(pause)

    async def _wait_until_quiet(self) -> None:
        latest = time.monotonic() + _MAX_DELAY
        while (now := time.monotonic()) < latest:
            if now - self._changed_at >= _QUIET_PERIOD and not any(updater.busy for updater in self._updaters()):
                return
            await asyncio.sleep(0.05)

    async def _deliver(self, pause: float) -> float:
        """Returns the seconds until the next try, or zero if none is needed."""
        due = self._due()
        target = next((updater.output.target(self._key) for updater in self._updaters()), None)
        if target is None:
            return 0.0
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
        return min(pause * 2 or 1, _MAX_RETRY) if problem else 1.0 if failure else 0.0

    def _due(self) -> list[str]:
        due, outputs = self._pending.by_target().get(self._key, []), [updater.output for updater in self._updaters()]
        if any(output.problem for output in outputs):  # Its path may be unknown, so keep every unmatched change.
            return [output.template.destination for output in outputs if output.template.destination in due]
        return due

    def _changed(self, due: list[str]) -> list[FileUpdater]:
        return [updater for updater in self._updaters() if updater.output.template.destination in due]
