"""Renders every template once, for the `render` command. It ignores `wait` and `splay`."""

import asyncio
import difflib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from reconciler.clients.agents import Agents
from reconciler.drivers.nomad import STARTING
from reconciler.model.jobs.declared_task import DeclaredTask
from reconciler.state.database import Database
from reconciler.templates.data.cache import QueryCache
from reconciler.templates.language.source import TemplateError
from reconciler.templates.local_allocations import LocalAllocations
from reconciler.templates.render.file_renderer import FileRenderer, NotYet, RenderContext, ValidationFailed, unwritable
from reconciler.templates.render.outputs import OutputFile
from reconciler.templates.render.pending_changes import PendingChanges
from reconciler.templates.render.worker_pool import WorkerPool
from reconciler.templates.signal_task import signal_or_restart


@dataclass
class RenderResult:
    output: OutputFile
    outcome: Literal["unchanged", "written", "differs", "unplaced", "waiting", "failed"] = "unchanged"
    problem: str = ""
    warning: str = ""
    # These are set only in a dry run, because they may hold secrets.
    old: bytes | None = None
    new: bytes | None = None
    invalid: ValidationFailed | None = None
    has_secrets: bool = False  # From Vault or Consul's CA. They reach only the destination.

    def difference(self) -> list[str]:
        """The lines of a unified diff."""
        path, template = self.output.template.destination, self.output.template
        if self.new is None or self.new == self.old:
            return [f"{path} gets the mode {template.perms:04o} and its owner"] if self.outcome == "differs" else []
        if self.has_secrets:
            return [f"{path} differs; the difference is not shown, because it holds secrets"]
        old, new = (data.decode(errors="backslashreplace").split("\n") for data in (self.old or b"", self.new))
        return list(difflib.unified_diff(old, new, "/dev/null" if self.old is None else path, path, lineterm=""))


async def render_once(
    tasks: Collection[DeclaredTask], agents: Agents, database: Database, *, dry_run: bool
) -> list[RenderResult]:
    by_key = {task.key: task for task in tasks if task.templates}
    context = RenderContext(QueryCache(agents), WorkerPool(), PendingChanges(database), dry_run)
    allocations = LocalAllocations(agents, context.pending)
    await allocations.read(by_key.values())
    results = []
    for output in allocations.outputs(by_key.values()):
        problem, warning = allocations.problem(by_key[output.task]), allocations.warning(by_key[output.task])
        results.append(RenderResult(output, problem=problem, warning=warning or _conflict(output)))
    try:
        await asyncio.gather(*(_render(result, FileRenderer(context), dry_run) for result in results))
    finally:
        await context.workers.close()
    if not dry_run:
        await asyncio.gather(*(_notify(target, results, context.pending) for target in context.pending.by_target()))
        await allocations.clean_up(())
    return results


def _conflict(output: OutputFile) -> str:
    return output.conflict and f"{output.task}: {output.conflict}"


async def _render(result: RenderResult, renderer: FileRenderer, dry_run: bool) -> None:
    output = result.output
    try:
        if problem := result.problem or output.problem:
            raise TemplateError(problem)
        if not output.targets:
            result.outcome = "unplaced"
        elif not dry_run:
            result.outcome = "written" if await renderer.write(output, await renderer.text(output)) else "unchanged"
        else:
            result.new = await renderer.text(output)
            result.has_secrets = renderer.read_secret
            old = output.destination.read()
            result.old = old.content if old else None
            if result.new != result.old:
                await renderer.validate_copy(output, result.new)
            if not (old and old.matches(result.new, output.template)):
                result.outcome = "differs"
    except NotYet as reason:
        result.outcome, result.warning = "waiting", result.warning or f"{output.task}: {reason}"
    except (TemplateError, OSError) as error:
        cause = unwritable(output, error) if isinstance(error, OSError) else error
        result.outcome, result.problem = "failed", str(cause)
        if isinstance(error, ValidationFailed) and renderer.read_secret:
            fix = "to see it, try the template with a made-up value in place of each secret"
            result.problem = f"{error.refusal}; what it printed is not shown, because the text holds secrets; {fix}"
        elif isinstance(error, ValidationFailed) and dry_run:
            result.invalid = error


async def _notify(key: str, results: list[RenderResult], pending: PendingChanges) -> None:
    due = pending.by_target().get(key, [])
    changed = {path: r for r in results if r.output.target(key) and (path := r.output.template.destination) in due}
    target = next((result.output.target(key) for result in changed.values()), None)
    if target is None:
        return
    notified, failure = await signal_or_restart(target.driver, [result.output.template for result in changed.values()])
    pending.mark_delivered(key, notified)
    for path in changed.keys() - notified if failure is not STARTING else ():
        result = changed[path]
        result.problem = result.problem or f"its task was not told, and the next run tries again: {failure}"
