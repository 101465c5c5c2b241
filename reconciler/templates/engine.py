"""Runs the daemon's templates: a FileUpdater for each file, and a ChangeNotifier for each task with changes."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from reconciler.clients.agents import Agents
from reconciler.clients.watches import Watches
from reconciler.host.waiting import woken
from reconciler.model.jobs.declared_job import Snapshot
from reconciler.model.jobs.declared_task import DeclaredTask
from reconciler.state.database import Database
from reconciler.templates.change_notifier import ChangeNotifier
from reconciler.templates.data.cache import QueryCache
from reconciler.templates.file_updater import FileUpdater
from reconciler.templates.local_allocations import LocalAllocations
from reconciler.templates.render.file_renderer import FileRenderer, RenderContext
from reconciler.templates.render.outputs import OutputFile, namespace_of, task_and_allocation
from reconciler.templates.render.pending_changes import PendingChanges
from reconciler.templates.render.sources import shared_source
from reconciler.templates.render.worker_pool import WorkerPool

log = logging.getLogger(__name__)

_RECHECK, _RETRY = 30.0, 1.0


class FileStatus(NamedTuple):
    task: DeclaredTask
    destination: str
    problem: str
    rendered_at: float | None


class TemplateEngine:
    def __init__(
        self,
        agents: Agents,
        database: Database,
        watches: Watches,
        publish: Callable[[list[FileStatus]], None],
        dry_run: bool,
    ) -> None:
        self._watches, self._publish, self._dry_run = watches, publish, dry_run
        self._group = asyncio.TaskGroup()
        self._pending = PendingChanges(database)
        self._context = RenderContext(QueryCache(agents, (self._group, watches)), WorkerPool(), self._pending, dry_run)
        self._allocations = LocalAllocations(agents, self._pending)
        self._tasks: dict[str, DeclaredTask] = {}
        self._whole = False
        self._conflicts: set[tuple[str, str]] = set()
        self._updaters: dict[tuple[str, str], FileUpdater] = {}
        self._notifiers: dict[str, ChangeNotifier] = {}
        self._tasks_changed, self._allocations_changed = asyncio.Event(), asyncio.Event()
        self._status_changed = asyncio.Event()

    def update(self, snapshot: Snapshot) -> None:
        tasks = {task.key: task for task in snapshot.tasks if task.templates}
        self._tasks, self._whole = tasks, snapshot.whole
        if snapshot.whole and not self._dry_run:
            sources = {shared_source(each, namespace_of(task)) for task in tasks.values() for each in task.templates}
            self._pending.keep_sources(sources)
        self._tasks_changed.set()
        self._allocations_changed.set()

    async def run(self) -> None:
        try:
            async with self._group:
                self._group.create_task(self._follow_nomad(), name="template-allocations")
                self._group.create_task(self._report(), name="template-status")
                while await woken(self._tasks_changed, None):
                    self._sync_updaters()
        finally:
            await self._context.workers.close()

    async def _follow_nomad(self) -> None:
        allocations, logged = self._allocations, set[str]()
        while True:
            await woken(self._allocations_changed, _RETRY if allocations.incomplete else _RECHECK)
            await allocations.read(list(self._tasks.values()))
            causes = {allocations.problem(task) or allocations.warning(task) for task in self._tasks.values()} - {""}
            for cause in causes - logged:
                log.warning("cannot follow a Nomad task", extra={"cause": cause})
            logged = causes
            self._watches.follow(self._allocations_changed.set, allocations.topics())
            self._sync_updaters()
            if not self._dry_run:
                await allocations.clean_up({destination for _, destination in self._updaters})

    def _sync_updaters(self) -> None:
        outputs = {output.key: output for output in self._allocations.outputs(self._tasks.values())}
        conflicts = {(output.task, output.conflict) for output in outputs.values() if output.conflict}
        for name, cause in conflicts - self._conflicts:
            log.warning("Nomad also writes a template's file", extra={"task": name, "cause": cause})
        self._conflicts = conflicts
        for key, updater in self._updaters.items():
            updater.update(outputs.get(key))
        for key in outputs.keys() - self._updaters.keys():
            renderer = FileRenderer(self._context, self._replaced)
            self._updaters[key] = FileUpdater(outputs[key], renderer, self._status_changed.set, dry_run=self._dry_run)
            self._group.create_task(self._follow(key), name="template")
        # This includes changes that an earlier run, or `render`, could not deliver.
        for target, due in {} if self._dry_run else self._pending.by_target().items():
            if self._whole and task_and_allocation(target)[0] not in self._tasks:
                self._pending.mark_delivered(target, due)
            elif self._updaters_of(target):
                self._notifier(target)
        self._status_changed.set()

    async def _follow(self, key: tuple[str, str]) -> None:
        await self._updaters[key].run()
        del self._updaters[key]
        self._allocations_changed.set()  # Its file may now be removed.

    def _replaced(self, output: OutputFile) -> None:
        for target in output.targets if output.template.change_mode != "noop" else ():
            self._notifier(target.key).file_changed(output.template.destination)

    def _notifier(self, target: str) -> ChangeNotifier:
        if target not in self._notifiers:
            self._notifiers[target] = ChangeNotifier(
                target, partial(self._updaters_of, target), self._pending, self._status_changed.set
            )
            self._group.create_task(self._deliver(target), name="template-signal")
        return self._notifiers[target]

    async def _deliver(self, target: str) -> None:
        await self._notifiers[target].run()
        del self._notifiers[target]
        self._status_changed.set()

    def _updaters_of(self, target: str) -> list[FileUpdater]:
        return [updater for updater in self._updaters.values() if not updater.stopped and updater.output.target(target)]

    async def _report(self) -> None:
        while await woken(self._status_changed, None):
            self._publish(list(self._states()))
            await asyncio.sleep(0.05)

    def _states(self) -> Iterator[FileStatus]:
        undelivered = {path: n.problem for n in self._notifiers.values() if n.problem for path in n.undelivered}
        for (key, path), updater in sorted(self._updaters.items()):
            if (task := self._tasks.get(key)) and not updater.stopped:
                problem = updater.problem or undelivered.get(path) or self._allocations.problem(task)
                yield FileStatus(task, path, problem or updater.conflict, updater.rendered_at)
