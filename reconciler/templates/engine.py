"""All declared templates at once: a follower for each file, and a messenger for each task that is owed a signal."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from reconciler.clients.agents import Agents
from reconciler.clients.watches import Watches
from reconciler.core.declared_job import Snapshot
from reconciler.core.declared_task import DeclaredTask
from reconciler.host.events import woken
from reconciler.state.database import Database
from reconciler.templates.answers import Answers
from reconciler.templates.follower import Follower
from reconciler.templates.ledger import Ledger
from reconciler.templates.messenger import Messenger
from reconciler.templates.outputs import Output, task_and_allocation
from reconciler.templates.placements import Placements
from reconciler.templates.renderer import Renderer
from reconciler.templates.rendering import Rendering, Workshop

log = logging.getLogger(__name__)

_RECHECK, _RETRY = 30.0, 1.0


class State(NamedTuple):
    task: DeclaredTask
    destination: str
    problem: str
    rendered_at: float | None


class Engine:
    def __init__(
        self,
        agents: Agents,
        database: Database,
        watches: Watches,
        publish: Callable[[list[State]], None],
        dry_run: bool,
    ) -> None:
        self._watches, self._publish, self._dry_run = watches, publish, dry_run
        self._group = asyncio.TaskGroup()
        self._ledger = Ledger(database)
        self._workshop = Workshop(Answers(agents, (self._group, watches)), Renderer(), self._ledger)
        self._placements = Placements(agents, self._ledger)
        self._tasks: dict[str, DeclaredTask] = {}
        self._whole = False
        self._followers: dict[tuple[str, str], Follower] = {}
        self._messengers: dict[str, Messenger] = {}
        self._declared, self._moved, self._news = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def update(self, snapshot: Snapshot) -> None:
        tasks = {task.key: task for task in snapshot.tasks if task.templates}
        self._tasks, self._whole = tasks, snapshot.whole
        self._declared.set()
        self._moved.set()

    async def run(self) -> None:
        try:
            async with self._group:
                self._group.create_task(self._follow_nomad(), name="template-allocations")
                self._group.create_task(self._report(), name="template-status")
                while await woken(self._declared, None):
                    self._arrange()
        finally:
            await self._workshop.renderer.close()

    async def _follow_nomad(self) -> None:
        placements, logged = self._placements, set[str]()
        while True:
            await woken(self._moved, _RETRY if placements.problems else _RECHECK)
            await placements.read(list(self._tasks.values()))
            causes = {placements.problem(task) or placements.warning(task) for task in self._tasks.values()} - {""}
            for cause in causes - logged:
                log.warning("cannot follow a Nomad task", extra={"cause": cause})
            logged = causes
            self._watches.follow(self._moved.set, placements.topics())
            self._arrange()
            if not self._dry_run:
                await placements.tidy({destination for _, destination in self._followers})

    def _arrange(self) -> None:
        outputs = {output.key: output for task in self._tasks.values() for output in self._placements.outputs(task)}
        for key, follower in self._followers.items():
            follower.update(outputs.get(key))
        for key in outputs.keys() - self._followers.keys():
            rendering = Rendering(self._workshop, self._replaced)
            self._followers[key] = Follower(outputs[key], rendering, self._news.set, dry_run=self._dry_run)
            self._group.create_task(self._follow(key), name="template")
        # Also what an earlier run, or `render`, could not deliver.
        for target, due in {} if self._dry_run else self._ledger.due().items():
            if self._whole and task_and_allocation(target)[0] not in self._tasks:
                self._ledger.settle(target, due)
            elif self._followers_of(target):
                self._messenger(target)
        self._news.set()

    async def _follow(self, key: tuple[str, str]) -> None:
        await self._followers[key].run()
        del self._followers[key]
        self._moved.set()  # Its file may now be removed.

    def _replaced(self, output: Output) -> None:
        for target in output.targets if output.template.change_mode != "noop" else ():
            self._messenger(target.key).note(output.template.destination)

    def _messenger(self, target: str) -> Messenger:
        if target not in self._messengers:
            self._messengers[target] = Messenger(
                target, partial(self._followers_of, target), self._ledger, self._news.set
            )
            self._group.create_task(self._deliver(target), name="template-signal")
        return self._messengers[target]

    async def _deliver(self, target: str) -> None:
        await self._messengers[target].run()
        del self._messengers[target]
        self._news.set()

    def _followers_of(self, target: str) -> list[Follower]:
        current = (follower for follower in self._followers.values() if not follower.retired)
        return [follower for follower in current if any(t.key == target for t in follower.output.targets)]

    async def _report(self) -> None:
        while await woken(self._news, None):
            self._publish(list(self._states()))
            await asyncio.sleep(0.05)

    def _states(self) -> Iterator[State]:
        untold = {path: m.problem for m in self._messengers.values() if m.problem for path in m.undelivered}
        for (key, path), follower in sorted(self._followers.items()):
            if (task := self._tasks.get(key)) and not follower.retired:
                problem = follower.problem or untold.get(path) or self._placements.problem(task)
                yield State(task, path, problem, follower.rendered_at)
