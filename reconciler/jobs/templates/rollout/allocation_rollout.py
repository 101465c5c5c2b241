"""Takes one allocation through a change: choose the texts, take a slot, deliver, watch its health, give the slot back.

Each step starts from the shared record and the files, so a daemon that was killed goes on where it was.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from reconciler.clients.agents import Agents
from reconciler.clients.nomad_tasks import placed_allocation
from reconciler.host.waiting import woken
from reconciler.jobs.templates.file_updater import FileUpdater
from reconciler.jobs.templates.render.file_renderer import RenderContext
from reconciler.jobs.templates.rollout import health
from reconciler.jobs.templates.rollout.history import History
from reconciler.jobs.templates.rollout.job_records import JobRecords
from reconciler.jobs.templates.rollout.slots import SlotClaim
from reconciler.jobs.templates.rollout.text_choice import TextChoice
from reconciler.model.duration import NANOSECONDS, format_duration
from reconciler.model.jobs.edits import AllocationStatus, Progress, Rollout
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.read import Found, Unknown

log = logging.getLogger(__name__)

_QUICK_POLL, _HEALTH_POLL, _RETRY = 0.05, 0.25, 2.0
_MAX_DETAIL = 400
_STRAGGLER = 600.0  # A daemon that comes this long after a text's first success is not part of its rollout.


@dataclass(frozen=True)
class RolloutContext:
    agents: Agents
    render: RenderContext
    history: History
    report: Callable[[], None]


@dataclass
class _Trial:
    since: float  # A Unix time. The others are on the monotonic clock.
    written: bool = False
    delivered_at: float | None = None
    healthy_at: float | None = None
    told: set[str] = field(default_factory=set)  # The tasks that were signalled or restarted.


def _prove(revision: str, rollout: Rollout) -> None:
    rollout.proven.setdefault(revision, time.time())


class AllocationRollout:
    def __init__(self, allocation: PlacedAllocation, records: JobRecords, context: RolloutContext) -> None:
        assert context.agents.nomad
        self.allocation, self.records, self.stopped = allocation, records, False
        self._context, self._nomad = context, context.agents.nomad
        self._slot = SlotClaim(allocation.id, records, self._nomad)
        self._stored = context.history.load(allocation.id)
        self.reads: Collection[FileUpdater] = ()
        self._files: dict[FileUpdater, TextChoice] = {}
        self._failed_here: dict[str, str] = {}
        self._unrecorded = False  # A failure has yet to reach the shared record.
        self._trial: _Trial | None = None
        self._followed_since = time.time()
        self._stale = asyncio.Event()
        self.status = AllocationStatus(progress=Progress.WAITING)

    @property
    def awaits_signal(self) -> bool:
        """It has its turn, and all its files are written. Each trial has one restart, and only then."""
        return bool(self._trial and self._trial.written and self.is_delivering and self._slot.held)

    @property
    def is_delivering(self) -> bool:
        return self._trial is not None and self._trial.delivered_at is None

    def wake(self) -> None:
        self._stale.set()

    def update(self, allocation: PlacedAllocation | None, reads: Collection[FileUpdater]) -> None:
        """`reads` are the files of the allocation's tasks. None stops it."""
        self.allocation, self.reads, self.stopped = allocation or self.allocation, reads, allocation is None
        self.wake()

    def problem_of(self, updater: FileUpdater) -> str:
        file = self._files.get(updater)
        return (file.choice.problem if file else "") or (self.status.detail if self._slot.is_denied else "")

    async def run(self) -> None:
        await self.records.was_read.wait()
        while not self.stopped:
            self._stale.clear()
            edit, rollout = self.records.edit, self.records.rollout
            try:
                progress, detail = await self._step()
            except Exception as error:  # A bug here must not end the sweep. The error's text could quote a value.
                progress, detail = Progress.FAILING, f"it failed with {type(error).__name__}; please report this"
                log.error("a rollout failed", extra={"allocation": self.allocation.id, "cause": detail})
            revisions = {file.updater.text.revision for file in self._files.values() if file.updater.text}
            status = AllocationStatus(
                progress=progress,
                detail=detail[:_MAX_DETAIL],
                seen=edit.id if edit else "",
                has=next((each for each in (edit.id, edit.last_good_id) if each in revisions), "") if edit else "",
                knows_failure=bool(edit and edit.id in rollout.failed),
            )
            self.status = status
            self._context.report()
            unsettled = progress is not Progress.CURRENT or detail
            await woken(self._stale, self._next_look(self._trial) if self._trial else _RETRY if unsettled else None)
        await self._end()

    def _next_look(self, trial: _Trial) -> float:
        """Every other allocation waits for this one, so no time is lost at the start and the end of its watch."""
        if trial.healthy_at is None:
            return _QUICK_POLL if trial.delivered_at and time.time() - trial.since < _RETRY else _HEALTH_POLL
        left = trial.healthy_at + health.healthy_time(self.allocation) - time.monotonic()
        return left if 0 < left < _HEALTH_POLL else _HEALTH_POLL

    async def _step(self) -> tuple[Progress, str]:
        known = self.records.rollout
        await self._choose()
        files = list(self._files.values())
        blocked = {file.choice.newest for file in files if file.choice.blocked}
        changing = [file for file in files if file.choice.changes_file and file.choice.newest not in blocked]
        for file in files:
            file.updater.use(file.current() if file.choice.changes_file else file.choice.text)
        if self._unrecorded and not await self._record_failures():
            changing = [file for file in changing if file.on_trial]  # Going back does not wait for the record.
        if self._trial is None and (held := self._slot.held):
            self._trial = _Trial(held.since)
        if self._trial is None:
            await self._accept_unchanged(others_change=bool(changing))
        restarts = any(updater.output.template.change_mode == "restart" for updater in self._undelivered())
        wanted = changing or (restarts and self._can_begin_restart())
        if wanted and not self.allocation.leaving and (waits := await self._begin(changing, known)):
            return Progress.WAITING, waits
        if self._trial:
            return Progress.CHECKING, await self._watch(self._trial)
        return self._outcome(files)

    async def _choose(self) -> None:
        own = [each for each in self.reads if each.output.allocation == self.allocation.id]
        for updater in self._files.keys() - own:
            self._files.pop(updater).close()
        assert self.allocation.job
        for updater in own:
            if (file := self._files.get(updater)) is None:
                good = self._stored.get(updater.output.template.destination) or [*filter(None, [updater.text])]
                file = self._files[updater] = TextChoice(updater, good, self.records, self._context.render, self.wake)
            before = file.choice
            await file.choose(self.allocation.job, self.records.rollout.failed | self._failed_here)
            fields = {"task": updater.output.task, "destination": updater.output.template.destination}
            if file.choice.problem and file.choice.problem != before.problem:
                log.warning("a new text is not used", extra={**fields, "cause": file.choice.problem})
            if file.choice.note and file.choice.note != before.note:
                log.info("no published text is used", extra={**fields, "cause": file.choice.note})
        # An edit is taken whole or not at all. A key or a file may yet be mended by creating what it reads.
        edit = self.records.edit
        for choice in (file.choice for file in self._files.values()):
            if choice.refused and edit and choice.newest == edit.id:
                self._fail([edit.id], choice.problem)
                await self._choose()
                return

    def _can_begin_restart(self) -> bool:
        """Changed data waits for a trial's end, unless it may be the cure for the data that is on trial."""
        trial = self._trial
        if trial is None or not self._slot.held:
            return not self._context.render.dry_run
        is_unhealthy = trial.delivered_at is not None and trial.healthy_at is None
        return is_unhealthy and not any(file.on_trial for file in self._files.values())

    async def _begin(self, changing: Collection[TextChoice], known: Rollout) -> str:
        """Returns why it must wait, or "". `known` is the record by which the texts were chosen."""
        restarts = not changing or any(file.updater.output.template.change_mode == "restart" for file in changing)
        joins_late = all(self._joins_late(file.choice.text.revision) for file in changing if file.choice.text)
        going_back = self._trial is not None and changing and all(file.on_trial for file in changing)
        needs_slot = restarts or not joins_late or self._slot.held
        if needs_slot and (waits := await self._slot.take(self.allocation)) and not going_back:
            return waits
        latest = self.records.rollout
        if (latest.failed, latest.bound, latest.ended) != (known.failed, known.bound, known.ended):
            self.wake()  # The slot's last holder may just have marked the text as failed.
            return "it is reading the rollout again"
        self._trial = _Trial(time.time())
        for file in changing:
            file.updater.use(file.choice.text)
        return ""

    def _joins_late(self, revision: str) -> bool:
        """An allocation that is newer than the text's first success is not part of its rollout."""
        return self.allocation.create_time / NANOSECONDS > self.records.rollout.proven.get(revision, math.inf)

    def _undelivered(self) -> list[FileUpdater]:
        due = self._context.render.pending.by_target()
        return [
            updater
            for updater in self.reads
            for target in updater.output.targets
            if target.allocation == self.allocation.id
            and updater.output.template.destination in due.get(target.key, ())
        ]

    async def _watch(self, trial: _Trial) -> str:
        """Returns what the trial waits for."""
        if trial.delivered_at is None:
            await self._slot.keep(self.allocation)
            if waits := self._deliver(trial):
                return waits
        read = await placed_allocation(self._nomad, self.allocation.id)
        if isinstance(read, Found) and (cause := health.crash(read.value, trial.since)) and self._give_up(cause):
            return cause
        why = read if isinstance(read, Unknown) else await health.why_unhealthy(self._context.agents, read.value)
        if isinstance(read, Unknown) or isinstance(why, Unknown):  # That proves nothing against the text.
            trial.healthy_at, trial.delivered_at = None, time.monotonic()
            return str(why)
        now, needed = time.monotonic(), health.healthy_time(read.value)
        unheard = [task for task in trial.told if not health.has_read_files(read.value, task, trial.since, math.inf)]
        if not (why.value or unheard):
            trial.healthy_at = trial.healthy_at or now
            if now - trial.healthy_at >= needed:
                await self._finish(healthy=True)
            return f"it must stay healthy for {format_duration(needed)}"
        trial.healthy_at = None
        deadline = health.update_of(read.value).healthy_deadline / NANOSECONDS
        if now - (trial.delivered_at or now) > deadline:
            cause = f"it was not healthy within {format_duration(deadline)}: {why.value}"
            if not (why.value and self._give_up(cause)):
                log.warning("an allocation is not healthy after a change", extra={"allocation": self.allocation.id})
                await self._finish(healthy=False)
        return why.value or "Nomad has yet to report the change"

    def _deliver(self, trial: _Trial) -> str:
        unwritten = [file.updater for file in self._files.values() if file.updater.written != file.updater.text]
        for updater in unwritten:
            if updater.error and not updater.busy and not updater.error.is_transient and self._give_up(updater.problem):
                return updater.problem
        if any(updater.busy or updater.error is None or updater.error.is_transient for updater in unwritten):
            return "its files are being written"
        trial.written = True
        if undelivered := self._undelivered():
            trial.told |= {updater.output.nomad_task for updater in undelivered}
            # A task that keeps exiting cannot be restarted, so that must be seen here too.
            cause = health.crash(self.allocation, trial.since)
            return cause if cause and self._give_up(cause) else "its task is being told"
        trial.delivered_at = time.monotonic()
        return ""

    def _give_up(self, cause: str) -> bool:
        """Marks the texts on trial as failed. False if there are none: only data changed, or it is going back."""
        revisions = {file.to_blame for file in self._files.values()} - {""}
        self._fail(revisions - self._failed_here.keys(), cause)
        return bool(revisions)

    def _fail(self, revisions: Collection[str], cause: str) -> None:
        for revision in revisions:
            self._failed_here[revision] = f"in the allocation {self.allocation.id[:8]}, {cause}"[:_MAX_DETAIL]
            self._unrecorded = True
            self.wake()

    async def _record_failures(self) -> bool:
        """The trouble of a new allocation, or of a late daemon, must not take a text from all that are well with it."""
        proven = self.records.rollout.proven
        shared = {
            revision: why
            for revision, why in self._failed_here.items()
            if not self._joins_late(revision) and self._followed_since < proven.get(revision, math.inf) + _STRAGGLER
        }
        self._unrecorded = bool(shared and await self.records.change(lambda rollout: rollout.failed.update(shared)))
        return not self._unrecorded

    async def _finish(self, *, healthy: bool) -> None:
        texts = [file.updater.text for file in self._files.values() if healthy and file.on_trial]

        def release(rollout: Rollout) -> None:
            rollout.slots.pop(self.allocation.id, None)
            for text in filter(None, texts):
                _prove(text.revision, rollout)

        if not self._unrecorded and not await self.records.change(release):
            self._trial = None
            self._accept()
            self.wake()
            if healthy:
                log.info("allocation healthy after a template change", extra={"allocation": self.allocation.id})

    async def _accept_unchanged(self, *, others_change: bool) -> None:
        """A new text that renders the same file needs no trial, and is the last good one from now on."""
        new = [file.updater.text for file in self._files.values() if file.has_new_text]
        if others_change and new:
            return
        self._accept()
        for text in filter(None, new):
            await self.records.change(partial(_prove, text.revision))

    def _accept(self) -> None:
        for file in self._files.values():
            if file.updater.written == file.updater.text:
                file.accept()
        good = {updater.output.template.destination: file.good for updater, file in self._files.items() if file.good}
        if not good.items() <= self._stored.items() and not self._context.render.dry_run:
            self._stored |= good
            self._context.history.save(self.allocation.id, self._stored)

    def _outcome(self, files: Collection[TextChoice]) -> tuple[Progress, str]:
        self._slot.is_denied = False
        for file in files:
            updater, choice = file.updater, file.choice
            if choice.blocked or (updater.error and updater.error.is_transient):
                return Progress.WAITING, choice.blocked or updater.problem
            if updater.error:
                return Progress.FAILING, updater.problem
            if updater.written != updater.text or choice.changes_file:
                return Progress.WAITING, "it is stopping" if self.allocation.leaving else "its files are being written"
        for choice in (file.choice for file in files if file.choice.problem):
            taken_back = choice.newest in self.records.rollout.failed
            return Progress.CURRENT if taken_back else Progress.FAILING, choice.problem
        return Progress.CURRENT, ""

    async def _end(self) -> None:
        """If a text has ended the allocation, its replacement must not get that text."""
        if self._trial:
            read = await placed_allocation(self._nomad, self.allocation.id)
            if isinstance(read, Found) and (cause := health.crash(read.value, self._trial.since)):
                self._give_up(cause)
            await self._record_failures()
        if self._slot.held:
            await self.records.change(lambda rollout: rollout.slots.pop(self.allocation.id, None))
        for file in self._files.values():
            file.close()
