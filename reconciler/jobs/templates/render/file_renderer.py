"""Renders one file's text in memory."""

import asyncio
import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from reconciler.clients.templates.query import Kind, Query
from reconciler.clients.vault import NOT_READ
from reconciler.jobs.templates.data.cache import QueryCache
from reconciler.jobs.templates.data.rights import TaskRights
from reconciler.jobs.templates.language.data_functions import TemplateInputs
from reconciler.jobs.templates.language.limits import ROUNDS
from reconciler.jobs.templates.language.source import TemplateError
from reconciler.jobs.templates.render.outputs import OutputFile
from reconciler.jobs.templates.render.pending_changes import PendingChanges
from reconciler.jobs.templates.render.sources import NotYet, SourceReader, Text, refusal
from reconciler.jobs.templates.render.worker_pool import WorkerPool
from reconciler.model.read import Unknown

_NO_VALUE = re.compile(r"<no value>|%!\w\(<nil>\)")


@dataclass(frozen=True)
class RenderContext:
    """What every file shares."""

    cache: QueryCache
    workers: WorkerPool
    pending: PendingChanges
    dry_run: bool = False

    def source_reader(self, changed: Callable[[], None] = lambda: None) -> SourceReader:
        return SourceReader(self.cache, self.pending, changed, dry_run=self.dry_run)


@dataclass(frozen=True)
class Rendered:
    content: bytes = field(repr=False)
    has_secrets: bool
    shows_time: int | None = None  # In nanoseconds. It becomes the file's time, so that it can be rendered again.


class FileRenderer:
    def __init__(self, context: RenderContext, changed: Callable[[], None] = lambda: None) -> None:
        """`changed` is called when data that the last text read has changed."""
        self._context = context
        self._wake = lambda: changed()  # noqa: PLW0108  # The cache tells its readers apart by this.
        self._used: Collection[Query] = ()
        self._rights: TaskRights | None = None

    async def render(self, output: OutputFile, text: Text) -> Rendered:
        """Raises TemplateError and NotYet."""
        if output.task_folder and not output.task_folder.ready:
            raise NotYet("the task is not running")
        if text.verbatim is not None:
            self.close()
            return Rendered(text.verbatim, has_secrets=True)
        self._rights = await asyncio.to_thread(output.tokens.read) if output.tokens else None
        now, used = time.time_ns(), dict[Query, None]()
        shows_time = "timestamp" in text.source.text
        try:
            if shows_time:  # The time alone is no change, or each start of the daemon would signal the task.
                with suppress(OSError):
                    old = await asyncio.to_thread(output.destination.read)
                    if old and await self._content(output, text, old.status.st_mtime_ns, used) == old.content:
                        now = old.status.st_mtime_ns
            content = await self._content(output, text, now, used)
        finally:
            self._used = used
            self._context.cache.keep_only(self._wake, used, self._rights)
        misspelt = _NO_VALUE.search(content.decode(errors="replace")) and not _NO_VALUE.search(text.source.text)
        if misspelt and any(query.kind is Kind.SECRET for query in used):
            raise text.source.error("it prints a field that its secret lacks; check the field's spelling")
        return Rendered(content, any(query.kind.is_secret for query in used), now if shows_time else None)

    def close(self) -> None:
        self._used = ()
        self._context.cache.keep_only(self._wake, ())

    async def _content(self, output: OutputFile, text: Text, now: int, used: dict[Query, None]) -> bytes:
        contents = {await self._run(output, text, env, now, used) for env in output.environments}
        if len(contents) > 1:
            what, fix = "allocations that need different text share one file", "put ${NOMAD_ALLOC_ID} in destination"
            raise TemplateError(f"{output.template.origin}: {what}; {fix}")
        return contents.pop()

    async def _run(
        self, output: OutputFile, text: Text, env: Mapping[str, str], now: int, used: dict[Query, None]
    ) -> bytes:
        """Runs the template until it makes no new query. Starts with the queries of the last run."""
        source, folder = text.source, output.allocations_folder
        asked, refused = {*self._used}, dict[Query, Unknown]()
        try:
            for _ in range(ROUNDS):
                refused = {q: why for q in asked if (why := refusal(q, folder, reads_files=text.reads_files))}
                answers = await self._context.cache.get(self._wake, asked - refused.keys(), self._rights) | refused
                failures = {query: answer for query, answer in answers.items() if isinstance(answer, Unknown)}
                known = {query: answer for query, answer in answers.items() if query not in failures}
                result = await self._context.workers.run(source, TemplateInputs(known, env, output.namespace, now))
                if asked.issuperset(result.used):
                    asked = {*result.used}
                    failed = [query for query in result.used if query in failures]
                    for query in sorted(failed, key=lambda query: failures[query] is NOT_READ):
                        cause = f"{source.file}: {query}: {failures[query]}"
                        raise NotYet(cause) if failures[query] is NOT_READ else TemplateError(cause, failures[query])
                    if result.problem:
                        raise TemplateError(result.problem)
                    return result.output
                asked.update(result.used)
            raise source.error(f"after {ROUNDS} rounds of reading, the template still makes new queries")
        finally:
            used.update(dict.fromkeys(asked - refused.keys()))
