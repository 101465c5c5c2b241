"""Keeps a restart of Nomad's client from restarting the tasks whose files have an edit.

A client that starts renders every block again, `once` or not, and signals or restarts the task if the file differs.
So while the client is down, the file has what Nomad would render. Once Nomad has read it, the edit returns, and the
task is told of neither.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

from reconciler.host.file_reads import watching_reads
from reconciler.host.nomad_lock import client_is_down
from reconciler.host.waiting import woken
from reconciler.jobs.templates.file_updater import FileUpdater
from reconciler.jobs.templates.render.destination import Existing
from reconciler.jobs.templates.render.file_renderer import FileRenderer, RenderContext, Rendered
from reconciler.jobs.templates.render.sources import NotYet, Text
from reconciler.jobs.templates.rollout.health import has_read_files
from reconciler.model.jobs.declared_task import Template
from reconciler.model.jobs.placed_allocation import PlacedAllocation

log = logging.getLogger(__name__)

_POLL, _BACK_POLL = 0.1, 0.5
_TIME_TO_RENDER = 5.0
_TIME_TO_COMPARE = 1.0
_LONGEST_START = 120.0
_RETRY = 15.0


def needs_stand_in(updater: FileUpdater) -> bool:
    place, text = updater.output.task_folder, updater.written
    if place is None or place.block is None or text is None or updater.stopped:
        return False
    is_told = {place.block.change_mode, updater.output.template.change_mode} != {"noop"}
    return is_told and (updater.output.applied or not place.block.source_path) and text.source.text != place.block.text


class StandIn:
    def __init__(
        self, updater: FileUpdater, context: RenderContext, client_is_back: Callable[[], Awaitable[bool]]
    ) -> None:
        self._client_is_back = client_is_back
        self._updater, self._stale = updater, asyncio.Event()
        self._source, self._renderer = context.source_reader(self._stale.set), FileRenderer(context, self._stale.set)
        self._nomads: Rendered | None = None
        self._covered = (math.inf, math.inf)  # From when to when, as Unix times.
        self._allocation: PlacedAllocation | None = None
        self.covers = False
        self.is_in_place = asyncio.Event()

    async def follow(self) -> None:
        """Keeps Nomad's version at hand, since its data may be out of reach once the client is down."""
        try:
            while True:
                try:
                    self._nomads = await self._renderer.render(self._updater.output, await self._nomads_text())
                except Exception:  # Without a stand-in, only Nomad's own restart of the task remains.
                    await woken(self._stale, _RETRY)
                else:
                    await woken(self._stale, None)
        finally:
            self._source.close()
            self._renderer.close()

    async def _nomads_text(self) -> Text:
        output = self._updater.output
        if output.task_folder is None or (block := output.task_folder.block) is None:
            raise NotYet
        if not block.source_path:
            return Text.of_block(block, output.task_folder.name, "")
        source = await self._source.read(output.template, output.namespace, output.allocations_folder, has_block=True)
        return Text(source.source, "")

    def note(self, allocation: PlacedAllocation | None) -> None:
        """A task that started, or was signalled, while the file had Nomad's version must be told after all."""
        self._allocation, output = allocation, self._updater.output
        if allocation and has_read_files(allocation, output.nomad_task, *self._covered):
            self._covered = (math.inf, math.inf)
            self._updater.writer.tell_again(output)

    @property
    def can_cover(self) -> bool:
        last = self._updater.writer.last
        return bool(not self.covers and last and self._nomads and self._nomads.content != last.content)

    async def cover(self, state_file: str) -> None:
        """Set `covers` first."""
        output, writer, began = self._updater.output, self._updater.writer, time.time()
        fields = {"task": output.task, "destination": output.template.destination}
        try:
            async with writer.lock:
                old, last = await asyncio.to_thread(output.destination.read), writer.last
                if not (old and last and old.content == last.content):
                    await asyncio.sleep(_TIME_TO_COMPARE)
                    return
                template = writer.with_mode(output, last, old)
                log.info("Nomad's client is down; its own version stands in until it is back", extra=fields)
                shown = await self._show_until_read(state_file, template, old)
                found = await asyncio.to_thread(output.destination.read)
                if found and found.content == shown.content:  # Otherwise Nomad has written, and told the task.
                    await asyncio.to_thread(self._put, last, template, old)
                    self._covered = began, time.time()
                    self.note(self._allocation)
        except OSError as error:
            log.warning("Nomad's version cannot stand in", extra={**fields, "cause": error.strerror})
            await asyncio.sleep(_RETRY)
        finally:
            self.covers = False
            self.is_in_place.clear()

    async def _show_until_read(self, state_file: str, template: Template, old: Existing) -> Rendered:
        while True:
            shown = self._nomads
            assert shown
            put = partial(asyncio.to_thread, self._put, shown, template, old)
            async with watching_reads(self._updater.output.destination.path, put) as was_read:
                self.is_in_place.set()
                while True:
                    read = was_read()  # First, because only a read while the client runs counts.
                    if await self._client_renders(state_file, was_read, read=read):
                        return shown
                    if self._nomads != shown:
                        break
                    await asyncio.sleep(_POLL)

    async def _client_renders(self, state_file: str, was_read: Callable[[], bool], *, read: bool) -> bool:
        """Waits until a client that is starting has compared the file. False if it is down.

        The reader may be the task, so the client must also have been at work for a while.
        """
        started, back_at = time.monotonic(), math.inf
        while not client_is_down(state_file):
            now, read = time.monotonic(), read or was_read()
            if (read and now - back_at > _TIME_TO_RENDER) or now - started > _LONGEST_START:
                await asyncio.sleep(_TIME_TO_COMPARE)
                return True
            if back_at == math.inf and await self._client_is_back():
                back_at = time.monotonic()
            await asyncio.sleep(_BACK_POLL)
        return False

    def _put(self, rendered: Rendered, template: Template, old: Existing) -> None:
        file = self._updater.output.destination
        staged = file.stage(rendered.content, template, old, rendered.shows_time)
        try:
            file.replace_with(staged)
        finally:
            file.discard(staged)
