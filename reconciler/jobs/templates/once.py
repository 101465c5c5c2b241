"""Renders every template once, for the `render` command. It waits neither for `wait` and `splay` nor for a turn."""

import asyncio
import difflib
import stat
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from reconciler.clients.agents import Agents
from reconciler.config.settings import Settings
from reconciler.jobs.drivers.nomad import STARTING
from reconciler.jobs.templates.data.cache import QueryCache
from reconciler.jobs.templates.language.source import TemplateError
from reconciler.jobs.templates.local_allocations import LocalAllocations
from reconciler.jobs.templates.render.destination import Existing
from reconciler.jobs.templates.render.file_renderer import FileRenderer, RenderContext
from reconciler.jobs.templates.render.file_writer import FileWriter, unwritable
from reconciler.jobs.templates.render.outputs import OutputFile
from reconciler.jobs.templates.render.pending_changes import PendingChanges
from reconciler.jobs.templates.render.sources import NotYet, Text
from reconciler.jobs.templates.render.validation import ValidationFailed, validate
from reconciler.jobs.templates.render.worker_pool import WorkerPool
from reconciler.jobs.templates.rollout.job_records import JobRecords
from reconciler.jobs.templates.rollout.text_choice import OVERRULED, offered_texts, own_text
from reconciler.jobs.templates.signal_task import signal_or_restart
from reconciler.model.jobs.declared_task import DeclaredTask
from reconciler.model.jobs.nomad_blocks import must_be_followed, reads_secrets
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.read import Unknown
from reconciler.state.database import Database


@dataclass
class RenderResult:
    output: OutputFile
    outcome: Literal["unchanged", "written", "differs", "unplaced", "waiting", "failed"] = "unchanged"
    problem: str = ""
    warning: str = ""
    failed_read: Unknown | None = None  # If that is the problem.
    # These are set only in a dry run, because they may hold secrets.
    old: bytes | None = None
    new: bytes | None = None
    invalid: ValidationFailed | None = None
    has_secrets: bool = False  # They reach only the destination.
    old_has_secrets: bool = False
    mode: int | None = None

    def difference(self) -> list[str]:
        """The lines of a unified diff."""
        path = self.output.template.destination
        if self.new is None or self.new == self.old:
            return [f"{path} gets the mode {self.mode:04o} and its owner"] if self.outcome == "differs" else []
        if self.has_secrets or self.old_has_secrets:
            return [f"{path} differs; the difference is not shown, because it may hold secrets"]
        old, new = (data.decode(errors="backslashreplace").split("\n") for data in (self.old or b"", self.new))
        return list(difflib.unified_diff(old, new, "/dev/null" if self.old is None else path, path, lineterm=""))


async def render_once(
    tasks: Collection[DeclaredTask],
    settings: Settings,
    agents: Agents,
    database: Database,
    *,
    dry_run: bool,
    validates: bool = True,
) -> list[RenderResult]:
    by_key = {task.key: task for task in tasks if task.templates}
    context = RenderContext(QueryCache(agents, dry_run=dry_run), WorkerPool(), PendingChanges(database), dry_run)
    allocations = LocalAllocations(agents, context.pending, settings.trusted_jobs)
    await allocations.read(by_key.values())
    results = []
    for output in allocations.outputs(by_key.values()):
        problem, warning = allocations.problem(by_key[output.task]), allocations.warning(by_key[output.task])
        conflict = output.conflict and f"{output.task}: {output.conflict}"
        failed_read = problem if isinstance(problem, Unknown) else output.failed_read
        results.append(RenderResult(output, problem=str(problem), warning=warning or conflict, failed_read=failed_read))
    try:
        once = _Once(agents, context, allocations, validates)
        await asyncio.gather(*map(once.render, results))
    finally:
        await context.workers.close()
    if not dry_run:
        await asyncio.gather(*(_notify(target, results, context.pending) for target in context.pending.by_target()))
        await allocations.clean_up(())
    return results


@dataclass(frozen=True)
class _Once:
    agents: Agents
    context: RenderContext
    allocations: LocalAllocations
    validates: bool

    async def render(self, result: RenderResult) -> None:
        output = result.output
        try:
            if problem := result.problem or output.problem:
                raise TemplateError(problem, result.failed_read)
            if output.targets:
                await self._render(result)
            else:
                result.outcome = "unplaced"
        except NotYet as reason:
            result.outcome, result.warning = "waiting", result.warning or f"{output.task}: {reason}"
        except (TemplateError, OSError) as error:
            cause = unwritable(output, error) if isinstance(error, OSError) else error
            result.outcome, result.problem, result.failed_read = "failed", str(cause), cause.read
            if isinstance(error, ValidationFailed) and result.has_secrets:
                fix = "to see it, try the template with a made-up value in place of each secret"
                result.problem = f"{error.refusal}; what it printed is not shown, because the text holds secrets; {fix}"
            elif isinstance(error, ValidationFailed) and self.context.dry_run:
                result.invalid = error

    async def _render(self, result: RenderResult) -> None:
        output, writer = result.output, FileWriter(self.context.pending)
        if allocation := self.allocations.live.get(output.allocation):
            text = await self._text_in(allocation, result)
        else:
            text = await self.context.source_reader().read(output.template, output.namespace, "", has_block=False)
        rendered = await FileRenderer(self.context).render(output, text)
        result.has_secrets = rendered.has_secrets
        if not self.context.dry_run:
            result.outcome = "written" if await writer.write(output, rendered) else "unchanged"
            return
        old = output.destination.read()
        template = writer.with_mode(output, rendered, old)
        result.old, result.new, result.mode = old.content if old else None, rendered.content, template.perms
        result.old_has_secrets = old is not None and self._may_have_secrets(output, old)
        if result.new != result.old and self.validates:
            await validate(output, template, rendered.content, dry_run=True)
        if not (old and old.matches(rendered.content, template)):
            result.outcome = "differs"

    async def _text_in(self, allocation: PlacedAllocation, result: RenderResult) -> Text:
        """The published text, unless Nomad's counts. Raises TemplateError and NotYet."""
        output, place, nomad, job = result.output, result.output.task_folder, self.agents.nomad, allocation.job
        assert nomad and job
        records = JobRecords(nomad, output.namespace, allocation.submitted_job, dry_run=self.context.dry_run)
        await records.refresh(edits=False)
        own = own_text(output, records)
        try:
            [text] = await offered_texts(output, self.context.source_reader(), records)
            if not await records.applies(text, place, job):
                raise NotYet(OVERRULED)
        except NotYet as reason:
            if not (own and place and place.block and must_be_followed(place.block)):
                raise
            result.warning = f"{output.task}: {reason}"
            return own
        if output.conflict and own and own.source.text == text.source.text:
            raise NotYet(output.conflict)
        if output.conflict:
            raise TemplateError(f"the edit is refused: {output.conflict}")
        if cause := records.rollout.failed.get(text.revision):
            raise TemplateError(f"this text was taken back: {cause}; publish another")
        return text

    def _may_have_secrets(self, output: OutputFile, old: Existing) -> bool:
        place, known = output.task_folder, self.context.pending.has_secrets(output.template.destination)
        if place and place.block and reads_secrets(place.block):  # Nomad may have written it.
            return True
        is_private = not old.status.st_mode & stat.S_IROTH or "secrets" in output.destination.path.parts
        return is_private if known is None else known


async def _notify(key: str, results: list[RenderResult], pending: PendingChanges) -> None:
    due = pending.by_target().get(key, [])
    of_target = {result.output.template.destination: result for result in results if result.output.target(key)}
    changed = {path: result for path, result in of_target.items() if path in due}
    target = next((result.output.target(key) for result in changed.values()), None)
    if target is None:
        return
    notified, failure = await signal_or_restart(target.driver, [result.output.template for result in changed.values()])
    pending.mark_delivered(key, notified)
    for path in changed.keys() - notified if failure is not STARTING else ():
        result = changed[path]
        result.problem = result.problem or f"its task was not told, and the next run tries again: {failure}"
