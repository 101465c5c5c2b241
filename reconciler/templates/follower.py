"""Keeps one file true to its template, for as long as it is declared."""

import asyncio
import logging
import time
from collections.abc import Callable

from reconciler.config.files import Stamp, stamp
from reconciler.host.events import woken
from reconciler.templates.outputs import Output
from reconciler.templates.renderer import Runaway
from reconciler.templates.rendering import Rendering
from reconciler.templates.source import TemplateFault

log = logging.getLogger(__name__)

_LOOK_AT_THE_FILE = 5.0  # For one that was deleted or edited by hand.
_LONGEST_RETRY = 15.0
_RETRY_A_RUNAWAY = 300.0


class Follower:
    def __init__(self, output: Output, rendering: Rendering, report: Callable[[], None], *, dry_run: bool) -> None:
        self.output = output
        self.problem = ""
        self.rendered_at: float | None = None
        self.retired = False
        self._rendering, self._report, self._dry_run = rendering, report, dry_run
        self._working = True
        self._written: Stamp | None = None

    @property
    def busy(self) -> bool:
        return self._working or self._rendering.stale.is_set()

    def update(self, output: Output | None) -> None:
        """None ends it, though never in the middle of a write."""
        if output != self.output or self.retired:
            self._rendering.stale.set()
        self.output, self.retired = output or self.output, output is None

    async def run(self) -> None:
        pause = 0.0
        while not self.retired:
            self._rendering.stale.clear()
            fault = await self._render()
            self._note(str(fault or ""))
            self._working = False
            pause = _RETRY_A_RUNAWAY if isinstance(fault, Runaway) else min(pause * 2 or 1, _LONGEST_RETRY)
            if fault:
                await woken(self._rendering.stale, pause)
            else:
                pause = 0.0
                await self._until_stale()
            self._working = True
            await self._wait_for_stillness()
        self._rendering.close()

    async def _render(self) -> TemplateFault | None:
        output = self.output
        if not output.targets and not output.problem:
            self._rendering.close()
            return None
        try:
            text = await self._rendering.text(output)
            if self._dry_run or self.retired:
                return None
            if await self._rendering.write(output, text):
                log.info("template rendered", extra={"task": output.task, "destination": output.template.destination})
        except TemplateFault as fault:
            return fault
        except Exception as error:  # A bug here must not end the sweep. The error's text could quote a value.
            return TemplateFault(f"rendering failed with {type(error).__name__}; please report this")
        self.rendered_at = time.time()
        self._written = await asyncio.to_thread(stamp, output.template.destination)
        return None

    async def _until_stale(self) -> None:
        while not await woken(self._rendering.stale, _LOOK_AT_THE_FILE):
            if self._written and self._written != await asyncio.to_thread(stamp, self.output.template.destination):
                return

    async def _wait_for_stillness(self) -> None:
        wait = self.output.template.wait
        if wait and wait.min and self.rendered_at:  # Nothing waits for its first file.
            latest = time.monotonic() + wait.max
            while not self.retired and (left := latest - time.monotonic()) > 0:
                if not await woken(self._rendering.stale, min(wait.min, left)):
                    break

    def _note(self, problem: str) -> None:
        fields = {"task": self.output.task, "destination": self.output.template.destination}
        if problem and problem != self.problem:
            log.warning("template failed; its file stays as it is", extra={**fields, "cause": problem})
        elif self.problem and not problem:
            log.info("template recovered", extra=fields)
        self.problem = problem
        self._report()
