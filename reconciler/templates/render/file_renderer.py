"""Renders, validates and writes one file. After any error the old file stays, and no signal is sent."""

import asyncio
import errno
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from reconciler.config.files import Stamp
from reconciler.host.child_processes import run
from reconciler.model.read import Unknown
from reconciler.templates.data.cache import QueryCache
from reconciler.templates.language.data_functions import TemplateInputs
from reconciler.templates.language.limits import ROUNDS, VALIDATE_SECONDS
from reconciler.templates.language.query import Query
from reconciler.templates.language.source import TemplateError, TemplateSource
from reconciler.templates.render.destination import Destination
from reconciler.templates.render.outputs import OutputFile
from reconciler.templates.render.overwrites import Overwrites
from reconciler.templates.render.pending_changes import PendingChanges
from reconciler.templates.render.sources import refusal, shared_source, source_from, source_query
from reconciler.templates.render.worker_pool import WorkerPool


class ValidationFailed(TemplateError):
    """`validate` refused the text. Its output may quote that text, so the message leaves the output out."""

    def __init__(self, refusal: str, printed: str) -> None:
        super().__init__(f"{refusal}; `render --dry-run` shows what it printed")
        self.refusal, self.printed = refusal, printed


class NotYet(Exception):
    """There is nothing to write yet, and that is no fault."""


@dataclass(frozen=True)
class RenderContext:
    """What every FileRenderer shares."""

    cache: QueryCache
    workers: WorkerPool
    pending: PendingChanges
    dry_run: bool = False


class FileRenderer:
    def __init__(self, context: RenderContext, replaced: Callable[[OutputFile], None] = lambda _: None) -> None:
        """`replaced` is called when the file gets new content."""
        self.stale = asyncio.Event()  # Set when data that the template read has changed.
        self._context, self._wake, self._replaced = context, self.stale.set, replaced
        self._used: Collection[Query] = ()
        self._secrets_in_file: list[Query] = []  # Their leases must last while a bad edit keeps the old file.
        self._has_existed = False
        self._last: bytes | None = None  # What this process last left in the file.
        self._checked: Stamp | None = None
        self.overwrites = Overwrites()

    @property
    def read_secret(self) -> bool:
        return any(query.kind.is_secret for query in self._used)

    async def text(self, output: OutputFile) -> bytes:
        """Raises TemplateError and NotYet."""
        if output.problem:
            raise TemplateError(output.problem)
        template, used = output.template, dict[Query, None]()
        try:
            if output.task_folder and not output.task_folder.ready:
                raise NotYet("the task is not running")
            source = await self._source(output, used)
            texts = {await self._run(source, env, output, used) for env in output.environments}
        finally:
            self._used = used
            self._context.cache.keep_only(self._wake, [*used, *self._secrets_in_file])
        if len(texts) > 1:
            fix = "put ${NOMAD_ALLOC_ID} in destination"
            raise TemplateError(f"{template.origin}: allocations that need different text share one file; {fix}")
        return texts.pop()

    async def write(self, output: OutputFile, text: bytes) -> bool:
        """Writes what `text` has just returned. Returns whether the content changed. Raises TemplateError."""
        changed = await self._write(output, text)
        self._secrets_in_file = [query for query in self._used if query.kind.is_secret]
        self._context.cache.keep_only(self._wake, self._used)
        return changed

    async def _write(self, output: OutputFile, text: bytes) -> bool:
        template, file = output.template, output.destination
        try:
            old = await asyncio.to_thread(file.read)
            if output.owner:
                self._context.pending.remove_with_allocation(template.destination, output.owner)
            self._has_existed |= old is not None
            changes = old is None or old.content != text
            if output.task_folder and old and changes and self._last is not None and old.content != self._last:
                self.overwrites.note(output, old.status)
            if not (old and old.matches(text, template)):
                if changes and output.task_folder:  # The task could swap a copy in its folder for any file.
                    await self.validate_copy(output, text)
                staged = await asyncio.to_thread(file.stage, text, template, old)
                try:
                    if changes and not output.task_folder:
                        await _validate(output, staged)
                    self._replace(output, staged, changes=changes)
                finally:
                    file.discard(staged)
                await asyncio.to_thread(file.sync_folder)
        except OSError as error:
            raise unwritable(output, error) from None
        self._last, self._checked = text, None
        return changes

    async def disturbed(self, output: OutputFile) -> bool:
        """Whether the file has changed since the last look, and is no longer as it was written."""
        if self._last is None or not output.targets:
            return False
        before, self._checked = self._checked, await asyncio.to_thread(output.destination.stamp)
        if before == self._checked:
            return False
        with suppress(OSError):
            found = await asyncio.to_thread(output.destination.read)
            return not (found and found.matches(self._last, output.template))
        return True

    async def put_back(self, output: OutputFile) -> None:
        """While a template fails, Nomad may write its first version over the last good file."""
        if output.task_folder and self._last is not None and not output.problem:
            with suppress(TemplateError):
                await self._write(output, self._last)

    async def validate_copy(self, output: OutputFile, text: bytes) -> None:
        """Runs `validate` on a private copy, away from the destination. Raises TemplateError and OSError."""
        if output.template.validate:
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # A secret must stay off the disk.
                copy = Destination(Path(folder, Path(output.template.destination).name))
                private = replace(output.template, uid=None, gid=None)
                await _validate(output, await asyncio.to_thread(copy.stage, text, private))

    def close(self) -> None:
        self._secrets_in_file = []
        self._context.cache.keep_only(self._wake, ())

    def _replace(self, output: OutputFile, staged: Path, *, changes: bool) -> None:
        """Never awaits, so no signal is sent between recording and renaming. A crash there causes one extra signal."""
        pending, path = self._context.pending, output.template.destination
        # As in Nomad, an allocation's first file causes no signal: the task waits for it, and a signal would kill it.
        notified = [target.key for target in output.targets if self._has_existed or not target.allocation]
        added = pending.add(path, notified) if changes and output.template.change_mode != "noop" else []
        try:
            output.destination.replace_with(staged)
        except OSError:
            for target in added:
                pending.mark_delivered(target, [path])
            raise
        self._has_existed = True
        if changes:
            self._replaced(output)

    async def _source(self, output: OutputFile, used: dict[Query, None]) -> TemplateSource:
        template, pending, answer = output.template, self._context.pending, output.template.data
        if query := source_query(template, output.namespace):
            if why := refusal(query, template, output.allocations_folder):
                raise TemplateError(f"{template.origin}: {template.source}: {why}")
            used[query] = None
            answer = (await self._context.cache.get(self._wake, [query]))[query]
        name = shared_source(template, output.namespace)
        if isinstance(answer, Unknown):
            raise TemplateError(f"{name}: {answer}" if name else str(answer))
        if source := source_from(template, answer):
            if name and not self._context.dry_run:
                pending.mark_existing(name)
            return source
        if pending.has_existed(name):
            raise TemplateError(f"{name} has been deleted; write it again, or remove the template")
        if output.task_folder and output.task_folder.has_nomad_block:
            raise NotYet(f"{name} does not exist yet, so Nomad's own file stays")
        raise TemplateError(f"{name} does not exist; create it")

    async def _run(
        self, source: TemplateSource, env: Mapping[str, str], output: OutputFile, used: dict[Query, None]
    ) -> bytes:
        """Runs the template until it makes no new query. Starts with the queries of the last run."""
        asked, refused = {*self._used}, dict[Query, Unknown]()
        try:
            for _ in range(ROUNDS):
                refused = {q: why for q in asked if (why := refusal(q, output.template, output.allocations_folder))}
                answers = await self._context.cache.get(self._wake, asked - refused.keys()) | refused
                failures = {query: answer for query, answer in answers.items() if isinstance(answer, Unknown)}
                known = {query: answer for query, answer in answers.items() if query not in failures}
                result = await self._context.workers.run(source, TemplateInputs(known, env, output.namespace))
                if asked.issuperset(result.used):
                    asked = {*result.used}
                    if failed := next((query for query in result.used if query in failures), None):
                        raise source.error(f"{failed}: {failures[failed]}")
                    if result.problem:
                        raise TemplateError(result.problem)
                    return result.output
                asked.update(result.used)
            raise source.error(f"after {ROUNDS} rounds of reading, the template still makes new queries")
        finally:
            used.update(dict.fromkeys(asked - refused.keys()))


def unwritable(output: OutputFile, error: OSError) -> TemplateError:
    fix = ""
    if isinstance(error, PermissionError):
        fix = "; the daemon's user needs the folder, and root is needed for uid and gid"
    if output.task_folder and error.errno in {errno.EACCES, errno.EPERM, errno.EROFS}:
        fix = "; Nomad's folder is root's, so run as root, as `install-units --jobs` sets up"
    elif output.task_folder and isinstance(error, FileNotFoundError):
        fix = "; run on the client's host, and in a container mount Nomad's folder at the same path"
    return TemplateError(f"{output.template.destination} cannot be written: {error.strerror}{fix}")


async def _validate(output: OutputFile, staged: Path) -> None:
    if command := output.template.validate:
        # An allocation's environment is chosen by whoever submits the job, and could hold PATH or LD_PRELOAD.
        target = output.targets[-1]
        env = {n: v for n, v in target.variables.values.items() if not target.allocation or n.startswith("NOMAD_")}
        result = await run([*command, str(staged)], VALIDATE_SECONDS, env)
        if isinstance(result, Unknown):
            raise TemplateError(f"{output.template.origin}: validate: {result}")
        if not result.value.ok:
            cause = f"{output.template.origin}: validate refused the new text: {command[0]} {result.value.ending}"
            raise ValidationFailed(cause, result.value.output)
