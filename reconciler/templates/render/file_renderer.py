"""Renders, validates and writes one file. After any error the old file stays, and no signal is sent."""

import asyncio
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from reconciler.host.child_processes import run
from reconciler.model.read import Unknown
from reconciler.templates.data.cache import QueryCache
from reconciler.templates.language.data_functions import TemplateInputs
from reconciler.templates.language.limits import ROUNDS, VALIDATE_SECONDS
from reconciler.templates.language.query import Kind, Query
from reconciler.templates.language.source import TemplateError, TemplateSource
from reconciler.templates.render import destination
from reconciler.templates.render.outputs import OutputFile
from reconciler.templates.render.pending_changes import PendingChanges
from reconciler.templates.render.worker_pool import WorkerPool


class ValidationFailed(TemplateError):
    """`validate` refused the text. Its output may quote that text, so the message leaves the output out."""

    def __init__(self, refusal: str, printed: str) -> None:
        super().__init__(f"{refusal}; `render --dry-run` shows what it printed")
        self.refusal, self.printed = refusal, printed


@dataclass(frozen=True)
class RenderContext:
    """What every FileRenderer shares."""

    cache: QueryCache
    workers: WorkerPool
    pending: PendingChanges


class FileRenderer:
    def __init__(self, context: RenderContext, replaced: Callable[[OutputFile], None] = lambda _: None) -> None:
        """`replaced` is called when the file gets new content."""
        self.stale = asyncio.Event()  # Set when data that the template read has changed.
        self._context, self._wake, self._replaced = context, self.stale.set, replaced
        self._used: Collection[Query] = ()
        self._has_existed = False

    async def text(self, output: OutputFile) -> bytes:
        """Raises TemplateError."""
        if output.problem:
            raise TemplateError(output.problem)
        template, used = output.template, dict[Query, None]()
        try:
            text = template.data
            if template.source:
                query = Query(Kind.FILE, template.source)
                used[query] = None
                text = (await self._context.cache.get(self._wake, [query]))[query]
                if isinstance(text, Unknown):
                    raise TemplateError(str(text))
            source = TemplateSource.of(template, text or "")
            texts = {await self._run(source, env, output.namespace, used) for env in output.environments}
        finally:
            self._used = used
            self._context.cache.keep_only(self._wake, used)
        if len(texts) > 1:
            fix = "put ${NOMAD_ALLOC_ID} in destination"
            raise TemplateError(f"{template.origin}: allocations that need different text share one file; {fix}")
        return texts.pop()

    async def write(self, output: OutputFile, text: bytes) -> bool:
        """Returns whether the content changed. Raises TemplateError."""
        template, path = output.template, Path(output.template.destination)
        try:
            old = await asyncio.to_thread(destination.current, path)
            if output.owner:
                self._context.pending.remove_with_allocation(str(path), output.owner)
            self._has_existed |= old is not None
            if old == text and destination.has_owner_and_mode(path, template):
                return False
            staged = await asyncio.to_thread(destination.stage, path, text, template)
            try:
                if old != text:
                    await _validate(output, staged)
                self._replace(output, staged, changes=old != text)
            finally:
                staged.unlink(missing_ok=True)
            await asyncio.to_thread(destination.sync_folder, path.parent)
        except OSError as error:
            raise unwritable(path, error) from None
        return old != text

    async def validate_copy(self, output: OutputFile, text: bytes) -> None:
        """Runs `validate` on a private copy, away from the destination. Raises TemplateError and OSError."""
        if output.template.validate:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, Path(output.template.destination).name)
                private = replace(output.template, uid=None, gid=None)
                await _validate(output, destination.stage(path, text, private))

    def close(self) -> None:
        self._context.cache.keep_only(self._wake, ())

    def _replace(self, output: OutputFile, staged: Path, *, changes: bool) -> None:
        """Never awaits, so no signal is sent between recording and renaming. A crash there causes one extra signal."""
        pending, path = self._context.pending, output.template.destination
        # As in Nomad, an allocation's first file causes no signal: the task waits for it, and a signal would kill it.
        notified = [target.key for target in output.targets if self._has_existed or not target.allocation]
        added = pending.add(path, notified) if changes and output.template.change_mode != "noop" else []
        try:
            staged.replace(path)
        except OSError:
            for target in added:
                pending.mark_delivered(target, [path])
            raise
        self._has_existed = True
        if changes:
            self._replaced(output)

    async def _run(
        self, source: TemplateSource, env: Mapping[str, str], namespace: str, used: dict[Query, None]
    ) -> bytes:
        """Runs the template until it makes no new query. Starts with the queries of the last run."""
        asked = {*self._used}
        try:
            for _ in range(ROUNDS):
                answers = await self._context.cache.get(self._wake, asked)
                failures = {query: answer for query, answer in answers.items() if isinstance(answer, Unknown)}
                known = {query: answer for query, answer in answers.items() if query not in failures}
                result = await self._context.workers.run(source, TemplateInputs(known, env, namespace))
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
            used.update(dict.fromkeys(asked))


def unwritable(path: Path, error: OSError) -> TemplateError:
    fix = "; the daemon's user needs the folder, and root is needed for uid and gid"
    return TemplateError(f"{path} cannot be written: {error.strerror}{fix * isinstance(error, PermissionError)}")


async def _validate(output: OutputFile, staged: Path) -> None:
    if command := output.template.validate:
        # An allocation's environment is chosen by whoever submits the job, and could hold PATH or LD_PRELOAD.
        target = output.targets[-1]
        env = {n: v for n, v in target.environment.items() if not target.allocation or n.startswith("NOMAD_")}
        result = await run([*command, str(staged)], VALIDATE_SECONDS, env)
        if isinstance(result, Unknown):
            raise TemplateError(f"{output.template.origin}: validate: {result}")
        if not result.value.ok:
            refusal = f"{output.template.origin}: validate refused the new text: {command[0]} {result.value.ending}"
            raise ValidationFailed(refusal, result.value.output)
