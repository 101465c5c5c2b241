"""Runs the records, rollouts and stand-ins of this host's allocations, and tells other hosts how they are doing."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterable

from reconciler.clients.watches import Watches
from reconciler.host.nomad_lock import LONGEST_HOLD, client_down
from reconciler.host.waiting import happens, woken
from reconciler.jobs.templates.file_updater import FileUpdater
from reconciler.jobs.templates.local_allocations import LocalAllocations
from reconciler.jobs.templates.rollout import stand_ins, store
from reconciler.jobs.templates.rollout.allocation_rollout import AllocationRollout, RolloutContext
from reconciler.jobs.templates.rollout.job_records import JobRecords
from reconciler.jobs.templates.rollout.stand_ins import StandIn
from reconciler.model.jobs.edits import HEARTBEAT, ClientStatus
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.read import Fault, Unknown

log = logging.getLogger(__name__)

_RETRY, _GAP = 5.0, 0.1


class Rollouts:
    def __init__(
        self,
        local: LocalAllocations,
        context: RolloutContext,
        following: tuple[asyncio.TaskGroup, Watches],
        records_changed: Callable[[], None],
        *,
        edits: bool,
    ) -> None:
        """`edits` is the setting `templates`."""
        self._local, self._context, self._records_changed, self._edits = local, context, records_changed, edits
        self._tasks, self._watches = following
        self._dry_run = context.render.dry_run
        self._records: dict[tuple[str, str], tuple[JobRecords, asyncio.Task[None]]] = {}
        self._stand_ins: dict[FileUpdater, tuple[StandIn, asyncio.Task[None]]] = {}
        self._updaters: Collection[FileUpdater] = ()
        self._has_stand_ins, self._status_changed = asyncio.Event(), asyncio.Event()
        self._unpublished: Unknown | None = None
        self.of: dict[str, AllocationRollout] = {}

    @property
    def problems(self) -> set[str]:
        """An agent that is down is reported by the pass."""
        failures = (self._unpublished, *(records.problem for records, _ in self._records.values()))
        return {
            f"edits cannot be followed: {each}" for each in failures if each and each.fault is not Fault.UNREACHABLE
        }

    def records_of(self, allocation: PlacedAllocation) -> JobRecords:
        key = allocation.namespace, allocation.submitted_job
        if key not in self._records:
            nomad = self._context.agents.nomad
            assert nomad
            records = JobRecords(nomad, *key, dry_run=self._dry_run)
            following = records.follow(self._watches, self._records_changed, edits=self._edits)
            self._records[key] = records, self._tasks.create_task(following, name="template-records")
        return self._records[key][0]

    def sync(self, updaters: Iterable[FileUpdater]) -> None:
        self._updaters, live = [each for each in updaters if not each.stopped], self._local.live
        reads: dict[str, list[FileUpdater]] = {}
        for updater in self._updaters:
            for target in (target for target in updater.output.targets if target.allocation):
                reads.setdefault(target.allocation, []).append(updater)
        for key in reads.keys() - self.of.keys():
            self.of[key] = AllocationRollout(live[key], self.records_of(live[key]), self._context)
            self._tasks.create_task(self._run(key), name="template-rollout")
        for key, rollout in self.of.items():
            rollout.update(live[key] if key in reads else None, reads.get(key, rollout.reads))
        in_use = {
            (each.namespace, each.submitted_job) for each in (*live.values(), *(r.allocation for r in self.of.values()))
        }
        for job in self._records.keys() - in_use:
            self._records.pop(job)[1].cancel()
        self.changed()

    async def _run(self, key: str) -> None:
        await self.of[key].run()
        del self.of[key]
        self._records_changed()

    def changed(self) -> None:
        """Call this when a file or a rollout has moved on."""
        wanted = [] if self._dry_run else [each for each in self._updaters if stand_ins.needs_stand_in(each)]
        for updater in self._stand_ins.keys() - wanted:
            self._stand_ins.pop(updater)[1].cancel()
        for updater in wanted:
            if updater not in self._stand_ins:
                new = StandIn(updater, self._context.render, self._local.client_is_back)
                self._stand_ins[updater] = new, self._tasks.create_task(new.follow(), name="template-stand-in")
                self._has_stand_ins.set()
            self._stand_ins[updater][0].note(self._local.live.get(updater.output.allocation))
        self._status_changed.set()

    async def watch_client(self) -> None:
        while await woken(self._has_stand_ins, None):
            while self._stand_ins and (client := self._local.client):
                async with client_down(client.state_file):
                    covering = [each for each, _ in self._stand_ins.values() if each.can_cover]
                    for stand_in in covering:
                        stand_in.covers = True
                        self._tasks.create_task(stand_in.cover(client.state_file), name="template-cover")
                    await asyncio.gather(*(happens(each.is_in_place, LONGEST_HOLD) for each in covering))
                await asyncio.sleep(LONGEST_HOLD)

    async def publish_status(self) -> None:
        published = ClientStatus(at=0, follows_edits=self._edits)
        while not self._dry_run:
            await woken(self._status_changed, _RETRY if self._unpublished else HEARTBEAT / 4)
            node, nomad = self._local.node, self._context.agents.nomad
            statuses = {key: rollout.status for key, rollout in self.of.items()}
            is_due = (self._edits or statuses) and time.time() - published.at >= HEARTBEAT
            if node is None or nomad is None or not (is_due or statuses != published.allocations):
                continue
            status = ClientStatus(at=time.time(), follows_edits=self._edits, allocations=statuses)
            done = await store.write(nomad, store.client_place(node.id), status)
            self._unpublished = done if isinstance(done, Unknown) else None
            published = published if self._unpublished else status
            await asyncio.sleep(_RETRY if self._unpublished and self._unpublished.needs else _GAP)
