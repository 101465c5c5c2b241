"""Every template once, for `render`. It does not wait for `wait` or `splay`."""

import asyncio
import difflib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from reconciler.clients.agents import Agents
from reconciler.core.declared_task import DeclaredTask
from reconciler.drivers.nomad import STARTING
from reconciler.state.database import Database
from reconciler.templates import destination
from reconciler.templates.answers import Answers
from reconciler.templates.changes import announce
from reconciler.templates.ledger import Ledger
from reconciler.templates.outputs import Output
from reconciler.templates.placements import Placements
from reconciler.templates.renderer import Renderer
from reconciler.templates.rendering import Invalid, Rendering, Workshop, unwritable
from reconciler.templates.source import TemplateFault


@dataclass
class Result:
    output: Output
    outcome: Literal["unchanged", "written", "differs", "unplaced", "failed"] = "unchanged"
    problem: str = ""
    warning: str = ""
    # Only in a dry run, since they may hold secrets.
    old: bytes | None = None
    new: bytes | None = None
    invalid: Invalid | None = None

    def difference(self) -> list[str]:
        """The lines of a unified diff."""
        path, template = self.output.template.destination, self.output.template
        if self.new is None or self.new == self.old:
            return [f"{path} gets the mode {template.perms:04o} and its owner"] if self.outcome == "differs" else []
        old, new = (data.decode(errors="backslashreplace").split("\n") for data in (self.old or b"", self.new))
        return list(difflib.unified_diff(old, new, "/dev/null" if self.old is None else path, path, lineterm=""))


async def render_once(
    tasks: Collection[DeclaredTask], agents: Agents, database: Database, *, dry_run: bool
) -> list[Result]:
    tasks = [task for task in tasks if task.templates]
    workshop = Workshop(Answers(agents), Renderer(), Ledger(database))
    placements = Placements(agents, workshop.ledger)
    await placements.read(tasks)
    results = [
        Result(output, problem=placements.problem(task), warning=placements.warning(task))
        for task in tasks
        for output in placements.outputs(task)
    ]
    try:
        await asyncio.gather(*(_render(result, Rendering(workshop), dry_run) for result in results))
    finally:
        await workshop.renderer.close()
    if not dry_run:
        await asyncio.gather(*(_tell(target, results, workshop.ledger) for target in workshop.ledger.due()))
        await placements.tidy(())
    return results


async def _render(result: Result, rendering: Rendering, dry_run: bool) -> None:
    output, path = result.output, Path(result.output.template.destination)
    try:
        if problem := result.problem or output.problem:
            raise TemplateFault(problem)
        if not output.targets:
            result.outcome = "unplaced"
        elif not dry_run:
            result.outcome = "written" if await rendering.write(output, await rendering.text(output)) else "unchanged"
        else:
            result.old = destination.current(path)
            result.new = await rendering.text(output)
            if result.new != result.old:
                await rendering.rehearse(output, result.new)
            if result.new != result.old or not destination.as_asked(path, output.template):
                result.outcome = "differs"
    except (TemplateFault, OSError) as error:
        result.outcome, result.problem = "failed", str(unwritable(path, error) if isinstance(error, OSError) else error)
        result.invalid = error if dry_run and isinstance(error, Invalid) else None


async def _tell(key: str, results: list[Result], ledger: Ledger) -> None:
    due = ledger.due().get(key, [])
    changed = {r.output.template.destination: r for r in results if any(t.key == key for t in r.output.targets)}
    changed = {path: result for path, result in changed.items() if path in due}
    if not changed:
        return
    driver = next(t.driver for result in changed.values() for t in result.output.targets if t.key == key)
    told, failure = await announce(driver, [result.output.template for result in changed.values()])
    ledger.settle(key, told)
    for path in changed.keys() - told if failure is not STARTING else ():
        result = changed[path]
        result.problem = result.problem or f"its task was not told, and the next run tries again: {failure}"
