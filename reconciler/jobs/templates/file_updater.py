"""Keeps one file up to date for as long as its template is declared."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

from reconciler.host.waiting import woken
from reconciler.jobs.templates.language.source import TemplateError
from reconciler.jobs.templates.render.file_renderer import FileRenderer, RenderContext
from reconciler.jobs.templates.render.file_writer import FileWriter
from reconciler.jobs.templates.render.outputs import OutputFile
from reconciler.jobs.templates.render.sources import NotYet, Text
from reconciler.jobs.templates.render.worker_pool import LimitExceeded
from reconciler.model.back_off import BackOff

log = logging.getLogger(__name__)

_FILE_CHECK_INTERVAL = 5.0  # Finds a file that was deleted or edited by hand.
_TASK_FOLDER_CHECK_INTERVAL = 1.0  # Nomad may have written its own version, and signalled the task.
RETRY_AFTER_LIMIT = 300.0


class FileUpdater:
    """A file of a host's task has the text of its source. That of a Nomad task has the one given to `use`."""

    def __init__(
        self, output: OutputFile, context: RenderContext, writer: FileWriter, report: Callable[[], None]
    ) -> None:
        self.output, self.writer = output, writer
        self.text: Text | None = None
        self.written: Text | None = None  # The one that is in the file.
        self.error: TemplateError | None = None
        self.rendered_at: float | None = None
        self.stopped = False
        self._report, self._dry_run = report, context.dry_run
        self._stale = asyncio.Event()
        self._source = context.source_reader(self._stale.set)
        # The second follows the last good text, so that its data and its leases outlast a bad edit.
        self._renderer, self._last_good = FileRenderer(context, self._stale.set), FileRenderer(context, self._stale.set)
        self._working = True
        self._has_new_text = False
        self._waits_for = ""

    @property
    def busy(self) -> bool:
        return self._working or self._stale.is_set()

    @property
    def problem(self) -> str:
        return str(self.error or "")

    def update(self, output: OutputFile | None) -> None:
        """None stops the updater. It finishes any write that has begun."""
        if output != self.output or self.stopped:
            self._stale.set()
        self.output, self.stopped = output or self.output, output is None

    def use(self, text: Text | None) -> None:
        """None leaves the file alone."""
        if text != self.text:
            self.text, self._has_new_text = text, True
            self._stale.set()

    async def run(self) -> None:
        retry = BackOff(1.0, 15.0)
        while not self.stopped:
            self._stale.clear()
            self._has_new_text = False
            try:
                error = await self._update()
            except Exception as bug:  # It must not end the sweep. Its text could quote a value.
                error = TemplateError(f"rendering failed with {type(bug).__name__}; please report this")
            self._working = False
            self._set_error(error)
            if error:
                await self._until_stale(RETRY_AFTER_LIMIT if isinstance(error, LimitExceeded) else retry.next())
            else:
                retry.reset()
                await self._until_stale(math.inf)
            self._working = True
            await self._wait_until_quiet()
        self._close()

    def _close(self) -> None:
        for reader in (self._source, self._renderer, self._last_good):
            reader.close()

    async def _update(self) -> TemplateError | None:
        output, text = self.output, self.text
        if output.problem:
            return TemplateError(output.problem)
        if not output.targets or (output.allocation and text is None):
            self.written = self.writer.last = None
            self._close()
            return None
        try:
            if not output.allocation:
                text = await self._source.read(output.template, output.namespace, "", has_block=False)
            assert text
            await self._write(output, text)
        except NotYet as reason:
            if str(reason) != self._waits_for:
                log.info("template waits", extra={**self._fields(), "cause": str(reason)})
            self._waits_for = str(reason)
        except TemplateError as error:
            await self._go_on_without(output, text)
            return error
        return None

    async def _write(self, output: OutputFile, text: Text) -> None:
        renderer = self._last_good if text.reads_like(self.written) else self._renderer
        rendered = await renderer.render(output, text)
        self._waits_for = ""
        if self.stopped:
            return
        if not self._dry_run:
            if await self.writer.write(output, rendered):
                log.info("template rendered", extra=self._fields())
            self.rendered_at = time.time()
        if renderer is self._renderer:
            self._renderer, self._last_good = self._last_good, self._renderer
        self._renderer.close()
        self.written = text

    async def _go_on_without(self, output: OutputFile, failed: Text | None) -> None:
        if self.stopped or self._dry_run:
            return
        if self.written and not self.written.reads_like(failed):
            with suppress(TemplateError, NotYet):
                await self.writer.write(output, await self._last_good.render(output, self.written))
        await self.writer.put_back(output)

    async def _until_stale(self, seconds: float) -> None:
        interval = _TASK_FOLDER_CHECK_INTERVAL if self.output.task_folder else _FILE_CHECK_INTERVAL
        latest = time.monotonic() + seconds
        while (left := latest - time.monotonic()) > 0 and not await woken(self._stale, min(interval, left)):
            if await self.writer.disturbed(self.output):
                return

    async def _wait_until_quiet(self) -> None:
        wait = self.output.template.wait
        if wait and wait.min and self.rendered_at:  # The first render never waits.
            latest = time.monotonic() + wait.max
            while not (self.stopped or self._has_new_text) and (left := latest - time.monotonic()) > 0:
                if not await woken(self._stale, min(wait.min, left)):
                    break

    def _fields(self) -> dict[str, str]:
        return {"task": self.output.task, "destination": self.output.template.destination}

    def _set_error(self, error: TemplateError | None) -> None:
        fields = self._fields()
        if error and str(error) != self.problem:
            log.warning("template failed; its file keeps the last good text", extra={**fields, "cause": str(error)})
        elif self.error and not error:
            log.info("template recovered", extra=fields)
        self.error = error
        self._report()
