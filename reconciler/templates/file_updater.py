"""Keeps one file up to date for as long as its template is declared."""

import logging
import math
import time
from collections.abc import Callable

from reconciler.host.waiting import woken
from reconciler.templates.language.source import TemplateError
from reconciler.templates.render.file_renderer import FileRenderer, NotYet
from reconciler.templates.render.outputs import OutputFile
from reconciler.templates.render.worker_pool import LimitExceeded

log = logging.getLogger(__name__)

_FILE_CHECK_INTERVAL = 5.0  # Finds a file that was deleted or edited by hand.
_TASK_FOLDER_CHECK_INTERVAL = 1.0  # Nomad may have written its own version, and signalled the task.
_MAX_RETRY = 15.0
_RETRY_AFTER_LIMIT = 300.0


class FileUpdater:
    def __init__(
        self, output: OutputFile, renderer: FileRenderer, report: Callable[[], None], *, dry_run: bool
    ) -> None:
        self.output = output
        self.problem = ""
        self._waits_for = ""
        self.rendered_at: float | None = None
        self.stopped = False
        self._renderer, self._report, self._dry_run = renderer, report, dry_run
        self._working = True

    @property
    def busy(self) -> bool:
        return self._working or self._renderer.stale.is_set()

    @property
    def conflict(self) -> str:
        return self._renderer.overwrites.problem

    def update(self, output: OutputFile | None) -> None:
        """None stops the updater. It finishes any write that has begun."""
        if output != self.output or self.stopped:
            self._renderer.stale.set()
        self.output, self.stopped = output or self.output, output is None

    async def run(self) -> None:
        pause = 0.0
        while not self.stopped:
            self._renderer.stale.clear()
            error = await self._render()
            self._set_problem(str(error or ""))
            self._working = False
            pause = _RETRY_AFTER_LIMIT if isinstance(error, LimitExceeded) else min(pause * 2 or 1, _MAX_RETRY)
            if not error:
                pause = 0.0
            await self._until_stale(pause or math.inf)
            self._working = True
            await self._wait_until_quiet()
        self._renderer.close()

    async def _render(self) -> TemplateError | None:
        output = self.output
        if not output.targets and not output.problem:
            self._renderer.close()
            return None
        try:
            text = await self._renderer.text(output)
            self._waits_for = ""
            if self._dry_run or self.stopped:
                return None
            if await self._renderer.write(output, text):
                log.info("template rendered", extra=self._fields())
        except NotYet as reason:
            if str(reason) != self._waits_for:
                log.info("template waits", extra={**self._fields(), "cause": str(reason)})
            self._waits_for = str(reason)
            return None
        except TemplateError as error:
            if not self.stopped:
                await self._renderer.put_back(output)
            return error
        except Exception as error:  # A bug here must not end the sweep. The error's text could quote a value.
            return TemplateError(f"rendering failed with {type(error).__name__}; please report this")
        self.rendered_at = time.time()
        return None

    async def _until_stale(self, seconds: float) -> None:
        interval = _TASK_FOLDER_CHECK_INTERVAL if self.output.task_folder else _FILE_CHECK_INTERVAL
        latest = time.monotonic() + seconds
        while (left := latest - time.monotonic()) > 0 and not await woken(self._renderer.stale, min(interval, left)):
            if await self._renderer.disturbed(self.output):
                return

    async def _wait_until_quiet(self) -> None:
        wait = self.output.template.wait
        if wait and wait.min and self.rendered_at:  # The first render never waits.
            latest = time.monotonic() + wait.max
            while not self.stopped and (left := latest - time.monotonic()) > 0:
                if not await woken(self._renderer.stale, min(wait.min, left)):
                    break

    def _fields(self) -> dict[str, str]:
        return {"task": self.output.task, "destination": self.output.template.destination}

    def _set_problem(self, problem: str) -> None:
        fields = self._fields()
        if problem and problem != self.problem:
            log.warning("template failed; its file stays as it is", extra={**fields, "cause": problem})
        elif self.problem and not problem:
            log.info("template recovered", extra=fields)
        self.problem = problem
        self._report()
