"""Chooses the text for one file of a Nomad task: the newest that applies, has not failed, renders and validates."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from reconciler.jobs.templates.file_updater import RETRY_AFTER_LIMIT, FileUpdater
from reconciler.jobs.templates.language.source import TemplateError, TemplateSource
from reconciler.jobs.templates.render.file_renderer import FileRenderer, RenderContext
from reconciler.jobs.templates.render.file_writer import unwritable
from reconciler.jobs.templates.render.outputs import OutputFile
from reconciler.jobs.templates.render.sources import NotYet, SourceReader, Text
from reconciler.jobs.templates.render.validation import validate
from reconciler.jobs.templates.render.worker_pool import LimitExceeded
from reconciler.jobs.templates.rollout.job_records import JobRecords
from reconciler.model.jobs.nomad_blocks import must_be_followed
from reconciler.model.jobs.nomad_job import NomadJob

_RETRY = 5.0
OVERRULED = "Nomad's job has had another text since this one was published, and Nomad's counts"


async def offered_texts(output: OutputFile, source: SourceReader, records: JobRecords) -> list[Text]:
    """What has been published for the file, newest first. Raises TemplateError and NotYet."""
    place, template = output.task_folder, output.template
    block = place and place.block
    if output.applied and not template.source:
        assert place and block
        offers = records.edit.offers(place.name) if records.edit else []
        return [replace(Text.of_block(block, place.name, id_, text), replaces=old) for id_, text, old in offers]
    text = await source.read(template, output.namespace, output.allocations_folder, has_block=bool(block))
    if output.applied:  # The block's own `source`. Each `apply` gives one that has failed another try.
        return [replace(text, revision=f"{text.revision}-{records.edit.id if records.edit else ''}", reads_files=False)]
    return [await records.bind(text, place) if place else text]


def own_text(output: OutputFile, records: JobRecords) -> Text | None:
    """That of Nomad's block. Each `apply` gives it a new revision, and so another try if it has failed."""
    place = output.task_folder
    if place is None or place.block is None or place.block.source_path:
        return None
    return Text.of_block(place.block, place.name, f"job-{place.block.digest}-{records.edit.id if records.edit else ''}")


@dataclass
class Choice:
    text: Text | None  # None leaves the file alone.
    changes_file: bool = False
    newest: str = ""  # The revision that was wanted most.
    problem: str = ""  # Why that one is not chosen.
    refused: bool = False  # The problem is that text's own fault, and has just been found.
    blocked: str = ""  # Why it cannot be told yet whether that text is good.
    note: str = ""


class TextChoice:
    def __init__(
        self,
        updater: FileUpdater,
        good: list[Text],
        records: JobRecords,
        context: RenderContext,
        wake: Callable[[], None],
    ) -> None:
        """`good` are the last texts with which the allocation was healthy, oldest first."""
        self.updater, self.good = updater, good
        self.choice = Choice(None)
        self._records, self._context, self._wake = records, context, wake
        self._source, self._renderer = context.source_reader(wake), FileRenderer(context, self._data_changed)
        self._tried: dict[Text, tuple[bool | TemplateError, float]] = {}  # With the time to try again.
        self._tried_for: object = None
        self._new: Text | None = None  # The last text that was chosen for itself, and not as a way back.
        self._before: Text | None = None  # The file as it was, if no text is known to be good.

    @property
    def on_trial(self) -> bool:
        """Whether the file's text has yet to prove itself."""
        text = self.updater.text
        return bool(text and text.verbatim is None and text not in self.good[-1:])

    @property
    def to_blame(self) -> str:
        """The revision that has failed if the allocation does. Never a way back: one outage would undo every edit."""
        return self._new.revision if self._new and self.on_trial and self.updater.text == self._new else ""

    @property
    def has_new_text(self) -> bool:
        """Whether the file is written from another text than before, and not just from another revision."""
        text = self.updater.text
        before = self.good[-1] if self.good else own_text(self.updater.output, self._records)
        return bool(text and self.on_trial and self.updater.written == text and not text.reads_like(before))

    def accept(self) -> None:
        if (text := self.updater.text) and self.on_trial:
            self.good, self._before = [*[other for other in self.good if not text.reads_like(other)][-1:], text], None

    def current(self) -> Text | None:
        return self.updater.text or next(reversed(self.good), None)

    def close(self) -> None:
        self._source.close()
        self._renderer.close()

    async def choose(self, job: NomadJob, failed: Mapping[str, str]) -> None:
        output, choice = self.updater.output, Choice(self.current())
        if self._tried_for != (output, self.updater.text):
            self._tried, self._tried_for = {}, (output, self.updater.text)
        if not output.problem:
            try:
                await self._choose(choice, output, job, failed)
            except NotYet as reason:
                choice.blocked = str(reason)
            except TemplateError as error:
                choice.blocked = choice.problem = str(error)
        if not self._tried and self.updater.written == self.updater.text:
            self._renderer.close()  # Not sooner: the updater takes over its leases.
        self.choice = choice
        if choice.text and choice.text.revision == choice.newest:
            self._new = choice.text

    async def _choose(self, choice: Choice, output: OutputFile, job: NomadJob, failed: Mapping[str, str]) -> None:
        place, own, offered = output.task_folder, own_text(output, self._records), []
        try:
            offered = await offered_texts(output, self._source, self._records)
        except NotYet as reason:
            choice.note = str(reason)
        except TemplateError as error:
            if error.read:  # A text that cannot be read may be the one in the file.
                raise
            choice.problem = str(error)
        known = dict.fromkeys(filter(None, (choice.text, *reversed(self.good))))
        # An edit brings its own last good text.
        earlier = [] if output.applied and own else [t for t in known if t.verbatim is None and not t.reads_like(own)]
        texts = [text for text in (*offered, *earlier) if await self._records.applies(text, place, job)]
        if offered and offered[0] not in texts:
            choice.note = OVERRULED
        if output.conflict:
            refused = any(text in texts and not (own and own.source.text == text.source.text) for text in offered)
            choice.text, choice.problem = None, f"the edit is refused: {output.conflict}" if refused else ""
            return
        if own and place and place.block and (must_be_followed(place.block) or choice.text or self._before):
            texts.append(own)
        choice.newest = texts[0].revision if texts else ""
        for text in texts:
            if cause := failed.get(text.revision):
                choice.problem = choice.problem or f"a new text was taken back: {cause}"
                continue
            result = not text.reads_like(choice.text) and await self._try(output, text)
            if isinstance(result, bool):
                choice.text, choice.changes_file = text, result
                return
            if result.is_transient:
                raise result
            choice.refused |= text.revision == choice.newest and not choice.problem
            choice.problem = choice.problem or str(result)
        last = next((text for text in reversed(self.good) if text in texts or text.reads_like(own)), None)
        choice.text = last or (self._before if self.updater.text else None)
        choice.changes_file = bool(choice.text and self.updater.text and not choice.text.reads_like(self.updater.text))

    def _data_changed(self) -> None:
        self._tried = {text: tried for text, tried in self._tried.items() if tried[0] is True}
        self._wake()

    async def _try(self, output: OutputFile, text: Text) -> bool | TemplateError:
        """Whether the text would change a file that the task has read. Raises NotYet."""
        if text not in self._tried or self._tried[text][1] < time.monotonic():
            result: bool | TemplateError
            try:
                result = await self._would_change(output, text)
            except OSError as error:
                result = unwritable(output, error)
            except TemplateError as error:
                result = error
            lasts = RETRY_AFTER_LIMIT if result is True or isinstance(result, LimitExceeded) else _RETRY
            self._tried[text] = result, time.monotonic() + lasts
        return self._tried[text][0]

    async def _would_change(self, output: OutputFile, text: Text) -> bool:
        rendered, writer = await self._renderer.render(output, text), self.updater.writer
        async with writer.lock:
            old = await asyncio.to_thread(output.destination.read)
        if self._context.dry_run or (old and old.content == rendered.content):
            return False
        await validate(output, writer.with_mode(output, rendered, old), rendered.content, dry_run=False)
        if old and old.content is not None and not self.good and not self.updater.text:
            self._before = Text(TemplateSource("", ""), "", verbatim=old.content)
        return old is not None
