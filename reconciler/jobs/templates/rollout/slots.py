"""One allocation's claim on its group's `max_parallel` slots."""

import time

from reconciler.clients.nomad import Nomad
from reconciler.jobs.templates.rollout.health import healthy_time, update_of
from reconciler.jobs.templates.rollout.job_records import JobRecords
from reconciler.model.allocation import AllocationState
from reconciler.model.duration import NANOSECONDS
from reconciler.model.jobs.edits import Slot
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.plural import few_of

_TIME_TO_REPORT = 5.0  # The daemon of an allocation that has ended may be about to mark its text as failed.


class SlotClaim:
    def __init__(self, allocation: str, records: JobRecords, nomad: Nomad) -> None:
        self._id, self._records, self._nomad = allocation, records, nomad
        self._ended_at: dict[str, float] = {}
        self.is_denied = False  # The last try failed, and not just because the slots are taken.

    @property
    def held(self) -> Slot | None:
        return self._records.rollout.slots.get(self._id)

    async def take(self, allocation: PlacedAllocation, since: float | None = None) -> str:
        """Returns why it must wait, or "" once it has a slot. One that it has is renewed."""
        update, group, now = update_of(allocation), allocation.task_group, time.time()
        self._records.watch_rollout()
        holders = self._records.rollout.others(self._id, group)
        ended = [each for each in holders if await self._has_ended(each)]
        self._ended_at = {each: self._ended_at.get(each, now) for each in ended}
        gone = {each for each, at in self._ended_at.items() if now - at > _TIME_TO_REPORT}
        # Time to fail, and to recover with the last good text.
        until = now + 2 * (update.healthy_deadline / NANOSECONDS + healthy_time(allocation))
        slot = Slot(group=group, since=since or now, until=until)
        failure = await self._records.change(
            lambda rollout: rollout.take(self._id, slot, update.max_parallel, gone, now)
        )
        self.is_denied = failure is not None
        if failure:
            return f"it cannot take its turn: {failure}"
        others = few_of(each[:8] for each in self._records.rollout.others(self._id, group))
        return "" if self.held else f"its turn comes after {others}"

    async def keep(self, allocation: PlacedAllocation) -> None:
        """Renews the slot before it runs out, for as long as the task has not been told."""
        if (held := self.held) and held.until - time.time() < update_of(allocation).healthy_deadline / NANOSECONDS:
            await self.take(allocation, held.since)

    async def _has_ended(self, allocation: str) -> bool:
        return await self._nomad.state_of(allocation) not in {AllocationState.LIVE, AllocationState.UNKNOWN}
