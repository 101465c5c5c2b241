"""Delivers what is due to one running copy of a task, until it has arrived."""

import asyncio
import logging
import random
import time
from collections.abc import Callable

from reconciler.drivers.nomad import STARTING
from reconciler.templates.changes import announce
from reconciler.templates.follower import Follower
from reconciler.templates.ledger import Ledger

log = logging.getLogger(__name__)

_TOGETHER = 0.5  # Changes this close to each other are told once.
_LONGEST_HOLD = 5.0  # Files that never rest must not put the signal off for ever.
_LONGEST_RETRY = 30.0


class Messenger:
    def __init__(
        self, key: str, followers: Callable[[], list[Follower]], ledger: Ledger, report: Callable[[], None]
    ) -> None:
        """`followers` gives those whose files this target reads."""
        self._key, self._followers, self._ledger, self._report = key, followers, ledger, report
        self._changed_at = time.monotonic()
        self._changed_since: set[str] = set()
        self.problem = ""
        self.undelivered: set[str] = set()

    def note(self, destination: str) -> None:
        self._changed_at = time.monotonic()
        self._changed_since.add(destination)

    async def run(self) -> None:
        pause = 0.0
        while self._due() and self._followers():
            splay = max((f.output.template.splay for f in self._changed(self._due())), default=0)
            await asyncio.sleep(pause or random.uniform(0, splay))
            await self._until_still()
            pause = await self._deliver(pause)

    async def _until_still(self) -> None:
        latest = time.monotonic() + _LONGEST_HOLD
        while (now := time.monotonic()) < latest:
            if now - self._changed_at >= _TOGETHER and not any(follower.busy for follower in self._followers()):
                return
            await asyncio.sleep(0.05)

    async def _deliver(self, pause: float) -> float:
        """Gives the time until the next try, or zero."""
        due = self._due()
        target = next((t for f in self._followers() for t in f.output.targets if t.key == self._key), None)
        if target is None:
            return 0.0
        templates = [follower.output.template for follower in self._changed(due)]
        self._changed_since.clear()
        told, failure = await announce(target.driver, templates) if templates else ([], None)
        self.undelivered = {template.destination for template in templates}.difference(told)
        # A file that changed again meanwhile may have been read too early.
        self._ledger.settle(self._key, set(due) - self.undelivered - self._changed_since)

        fields = {"task": target.task, **({"allocation": target.allocation} if target.allocation else {})}
        problem = f"its task was not told of the change: {failure}" if failure and failure is not STARTING else ""
        if problem and problem != self.problem:
            log.warning("cannot tell the task; trying again", extra={**fields, "cause": str(failure)})
        elif told and not failure:
            log.info("template change delivered", extra={**fields, "files": len(told)})
        self.problem = problem
        self._report()
        return min(pause * 2 or 1, _LONGEST_RETRY) if problem else 1.0 if failure else 0.0

    def _due(self) -> list[str]:
        return self._ledger.due().get(self._key, [])

    def _changed(self, due: list[str]) -> list[Follower]:
        return [follower for follower in self._followers() if follower.output.template.destination in due]
