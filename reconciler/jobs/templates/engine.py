"""Runs the daemon's templates: a FileUpdater for each file, and a ChangeNotifier for each task with changes."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from functools import partial

from reconciler.clients.agents import Agents
from reconciler.clients.watches import Watches
from reconciler.config.settings import Settings
from reconciler.host.waiting import woken
from reconciler.jobs.templates.applied_tasks import applied_tasks
from reconciler.jobs.templates.change_notifier import ChangeNotifier
from reconciler.jobs.templates.data.cache import QueryCache
from reconciler.jobs.templates.data.kept_leases import KeptLeases
from reconciler.jobs.templates.file_updater import FileUpdater
from reconciler.jobs.templates.local_allocations import LocalAllocations
from reconciler.jobs.templates.render.file_renderer import RenderContext
from reconciler.jobs.templates.render.file_writer import FileWriter
from reconciler.jobs.templates.render.outputs import OutputFile, namespace_of, task_and_allocation
from reconciler.jobs.templates.render.pending_changes import PendingChanges
from reconciler.jobs.templates.render.sources import shared_source
from reconciler.jobs.templates.render.worker_pool import WorkerPool
from reconciler.jobs.templates.rollout.allocation_rollout import RolloutContext
from reconciler.jobs.templates.rollout.history import History
from reconciler.jobs.templates.rollout.rollouts import Rollouts
from reconciler.model.jobs.declared_job import Snapshot
from reconciler.model.jobs.declared_task import DeclaredTask
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.read import Fault
from reconciler.model.report import TemplateState
from reconciler.state.database import Database

log = logging.getLogger(__name__)

_RECHECK, _RETRY = 30.0, 1.0
Publish = Callable[[tuple[TemplateState, ...], tuple[str, ...]], None]  # With the problems that concern no one file.


class TemplateEngine:
    def __init__(self, settings: Settings, agents: Agents, database: Database, watches: Watches, publish: Publish):
        self._watches, self._publish = watches, publish
        self._dry_run, self._edits = settings.dry_run, settings.templates
        self._group = asyncio.TaskGroup()
        self._tasks_changed, self._allocations_changed = asyncio.Event(), asyncio.Event()
        self._status_changed = asyncio.Event()
        self._pending, self._history = PendingChanges(database), History(database.path.parent)
        following = self._group, watches
        cache = QueryCache(agents, following, KeptLeases(database.path), dry_run=self._dry_run)
        self._context = RenderContext(cache, WorkerPool(), self._pending, self._dry_run)
        self._allocations = LocalAllocations(agents, self._pending, settings.trusted_jobs)
        context = RolloutContext(agents, self._context, self._history, self._status_changed.set)
        self.rollouts = Rollouts(self._allocations, context, following, self._tasks_changed.set, edits=self._edits)
        self._tasks: dict[str, DeclaredTask] = {}
        self._applied: dict[str, DeclaredTask] = {}
        self._whole = False
        self._updaters: dict[tuple[str, str], FileUpdater] = {}
        self._notifiers: dict[str, ChangeNotifier] = {}

    def update(self, snapshot: Snapshot) -> None:
        tasks = {task.key: task for task in snapshot.tasks if task.templates}
        self._tasks, self._whole = tasks, snapshot.whole
        if snapshot.whole and not self._dry_run:
            sources = {shared_source(each, namespace_of(task)) for task in tasks.values() for each in task.templates}
            self._pending.keep_sources(sources)
        self._tasks_changed.set()
        self._allocations_changed.set()

    async def run(self) -> None:
        self._allocations_changed.set()
        try:
            async with self._group:
                self._group.create_task(self._follow_nomad(), name="template-allocations")
                self._group.create_task(self._report(), name="template-status")
                self._group.create_task(self.rollouts.watch_client(), name="template-client")
                self._group.create_task(self.rollouts.publish_status(), name="template-progress")
                while await woken(self._tasks_changed, None):
                    self._sync_updaters()
        finally:
            await self._context.workers.close()

    async def _follow_nomad(self) -> None:
        allocations, logged = self._allocations, set[str]()
        while True:
            await woken(self._allocations_changed, _RETRY if allocations.incomplete else _RECHECK)
            await allocations.read(list(self._tasks.values()), every_job=self._edits)
            problems = (allocations.problem(task) or allocations.warning(task) for task in self._tasks.values())
            causes = {str(problem) for problem in problems if problem}
            for cause in causes - logged:
                log.warning("cannot follow a Nomad task", extra={"cause": cause})
            logged = causes
            self._watches.follow(self._allocations_changed.set, allocations.topics())
            self._sync_updaters()
            if not self._dry_run:
                in_use = {destination for _, destination in self._updaters}
                for ended in await allocations.clean_up(in_use, self._history.allocations()):
                    self._history.forget(ended)

    def _applied_tasks(self) -> Iterator[tuple[DeclaredTask, PlacedAllocation]]:
        for allocation in self._allocations.live.values() if self._edits else ():
            has_blocks = any(task.templates for task in allocation.tasks.values())
            if has_blocks and (edit := self.rollouts.records_of(allocation).edit):
                yield from ((task, allocation) for task in applied_tasks(allocation, edit))

    def _sync_updaters(self) -> None:
        applied = list(self._applied_tasks())
        self._applied = {task.key: task for task, _ in applied}
        outputs = {output.key: output for output in self._allocations.outputs(self._tasks.values(), applied)}
        for key, updater in self._updaters.items():
            updater.update(outputs.get(key))
        for key in outputs.keys() - self._updaters.keys():
            writer = FileWriter(self._pending, self._replaced)
            self._updaters[key] = FileUpdater(outputs[key], self._context, writer, partial(self._moved_on, key))
            self._group.create_task(self._follow(key), name="template")
        self.rollouts.sync(self._updaters.values())
        # This includes changes that an earlier run, or `render`, could not deliver.
        for target, due in {} if self._dry_run else self._pending.by_target().items():
            task, allocation = task_and_allocation(target)
            if self._updaters_of(target):
                self._notifier(target)
            elif self._whole and task not in self._tasks and not (self._edits and allocation):
                self._pending.mark_delivered(target, due)
        self._status_changed.set()

    async def _follow(self, key: tuple[str, str]) -> None:
        await self._updaters[key].run()
        del self._updaters[key]
        self._allocations_changed.set()  # Its file may now be removed.

    def _moved_on(self, key: tuple[str, str]) -> None:
        self._wake_rollouts(self._updaters[key].output)
        self._status_changed.set()

    def _wake_rollouts(self, output: OutputFile) -> None:
        for target in output.targets:
            if rollout := self.rollouts.of.get(target.allocation):
                rollout.wake()

    def _replaced(self, output: OutputFile) -> None:
        self._wake_rollouts(output)
        for target in output.targets if output.template.change_mode != "noop" else ():
            self._notifier(target.key).file_changed(output.template.destination)

    def _notifier(self, target: str) -> ChangeNotifier:
        if target not in self._notifiers:
            rollout = partial(self.rollouts.of.get, task_and_allocation(target)[1])
            self._notifiers[target] = ChangeNotifier(
                target, partial(self._updaters_of, target), rollout, self._pending, self._status_changed.set
            )
            self._group.create_task(self._deliver(target), name="template-signal")
        return self._notifiers[target]

    async def _deliver(self, target: str) -> None:
        await self._notifiers[target].run()
        del self._notifiers[target]
        if rollout := self.rollouts.of.get(task_and_allocation(target)[1]):
            rollout.wake()
        self._status_changed.set()

    def _updaters_of(self, target: str) -> list[FileUpdater]:
        return [updater for updater in self._updaters.values() if not updater.stopped and updater.output.target(target)]

    async def _report(self) -> None:
        logged = set[str]()
        while await woken(self._status_changed, None):
            self.rollouts.changed()
            problems, failure = self.rollouts.problems, self._allocations.failure
            if self._edits and failure and failure.fault is not Fault.UNREACHABLE:
                problems.add(f"edits cannot be followed: {failure}")
            for cause in problems - logged:
                log.warning("templates need attention", extra={"cause": cause})
            logged = problems
            self._publish(tuple(self._states()), tuple(sorted(problems)))
            await asyncio.sleep(0.05)

    def _states(self) -> Iterator[TemplateState]:
        undelivered = {path: n.problem for n in self._notifiers.values() if n.problem for path in n.undelivered}
        for (key, path), updater in sorted(self._updaters.items()):
            if (task := self._tasks.get(key) or self._applied.get(key)) and not updater.stopped:
                rollout = self.rollouts.of.get(updater.output.allocation)
                problem = updater.problem or (rollout and rollout.problem_of(updater)) or undelivered.get(path)
                problem = problem or str(self._allocations.problem(task))
                yield TemplateState(task.job, task.name, path, problem, updater.rendered_at)
