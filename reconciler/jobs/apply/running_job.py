"""A running job with its edit: reads it, publishes another, and says how far each allocation has come."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import Self

from reconciler.clients.agents import Agents
from reconciler.clients.api import quoted
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import (
    ListedAllocation,
    find_job,
    job_allocations,
    job_deployments,
    placed_allocation,
)
from reconciler.clients.nomad_variables import LIMIT, write_variable
from reconciler.jobs.templates.rollout import store
from reconciler.jobs.templates.rollout.unfollowed import allocations_and_clients, follows
from reconciler.model.errors import ConfigError, ReconcilerError
from reconciler.model.jobs.edits import ClientStatus, Edit, Progress, Rollout
from reconciler.model.jobs.nomad_job import NomadJob
from reconciler.model.read import Fault, Found, Unknown, require

NO_DAEMON = "no daemon"
_POLL = 0.2
_OUTAGE = 60.0
_DEPLOYMENT_WAIT = 60.0


@dataclass(frozen=True)
class AllocationRow:
    id: str
    node: str
    state: str  # A Progress, or NO_DAEMON.
    has: str | None  # The edit's ID, or "" for the job's own text. None if nobody knows.
    detail: str = ""


@dataclass(frozen=True)
class Round:
    rows: list[AllocationRow]
    failure: str  # Why the edit is taken back.

    @property
    def is_last(self) -> bool:
        return not any(row.state in {Progress.WAITING, Progress.CHECKING} for row in self.rows)


@dataclass(frozen=True)
class RunningJob:
    nomad: Nomad
    namespace: str
    id: str
    job: NomadJob | None
    edit: Edit | None
    edit_index: int
    rollout: Rollout

    @classmethod
    async def read(cls, agents: Agents, namespace: str, job_id: str, region: str) -> Self:
        if (nomad := agents.nomad) is None:
            raise ConfigError("apply needs Nomad; unset no_nomad")
        if region:
            nomad.always["region"] = region
        if isinstance(job := await find_job(nomad, job_id, namespace, NomadJob), Unknown):
            raise ReconcilerError(str(job))
        if isinstance(edit := await store.read(nomad, store.edit_place(namespace, job_id), Edit), Unknown):
            raise ReconcilerError(str(edit))
        rollout = require(await store.read(nomad, store.rollout_place(namespace, job_id), Rollout)) or Rollout()
        found = job.value if isinstance(job, Found) else None
        return cls(nomad, namespace, job_id, found, edit.value, edit.index, rollout)

    async def require_editable(self) -> NomadJob:
        name, job = quoted(self.id), self.job
        if job is None or job.stop:
            raise ReconcilerError(f"the job {name} does not run in the namespace {self.namespace}; use `nomad job run`")
        if job.only_starts_others:
            raise ReconcilerError(f"the job {name} only starts other jobs; use `nomad job run`")
        listed, digests = require(await job_allocations(self.nomad, self.id, self.namespace)), _digests(job)
        for older in {each.job_version: each.id for each in listed if each.job_version != job.version}.values():
            its_job = require(await placed_allocation(self.nomad, older)).job
            if its_job and _digests(its_job) != digests:
                what = f"the allocation {older[:8]} still has the templates of version {its_job.version}"
                raise ReconcilerError(f"{what}; let the job's deployment end first")
        return job

    async def active_deployment(self) -> str:
        """Its ID, or the empty string."""
        deployments = require(await job_deployments(self.nomad, self.id, self.namespace))
        version = self.job.version if self.job else 0
        return next((each.id for each in deployments if each.job_version >= version and not each.has_ended), "")

    async def wait_for_deployment(self) -> None:
        """Nomad may never replace an allocation that an edit fails during a deployment."""
        deadline = time.monotonic() + _DEPLOYMENT_WAIT
        while deployment := await self.active_deployment():
            if time.monotonic() > deadline:
                fix = f"run this again when it has: see `nomad deployment status {deployment[:8]}`"
                raise ReconcilerError(f"nothing was changed, because the job's deployment has not ended; {fix}")
            await asyncio.sleep(_POLL)

    async def require_same_job(self) -> None:
        """The question and the wait take time, and the daemons ignore an edit of a text that the job no longer has."""
        if isinstance(latest := await find_job(self.nomad, self.id, self.namespace, NomadJob), Unknown):
            raise ReconcilerError(f"nothing was changed: {latest}")
        if not (self.job and isinstance(latest, Found) and latest.value.job_modify_index == self.job.job_modify_index):
            raise ReconcilerError("nothing was changed, because the job has changed meanwhile; run this again")

    def require_room(self, edit: Edit) -> None:
        size = len(store.encoded(edit))
        if size > LIMIT or len(edit.model_dump_json().encode()) > store.LONGEST_EDIT:
            what = f"the edited texts and the last good ones are too long ({size // 1024 + 1} KiB compressed)"
            raise ReconcilerError(f"{what}: a Nomad variable holds at most 64 KiB; use `nomad job run`")

    async def publish(self, edit: Edit) -> None:
        place = store.edit_place(self.namespace, self.id)
        if not require(await store.write(self.nomad, place, edit, self.edit_index)):
            latest = require(await store.read(self.nomad, place, Edit))
            if latest is None or latest.id != edit.id:  # A request that is sent twice loses to itself.
                who = f"{latest.by} has published an edit" if latest else "the job was handed back to Nomad"
                raise ReconcilerError(f"nothing was changed, because {who} meanwhile; run this again to see it")

    async def hand_back(self, edit: Edit) -> None:
        """Deletes the job's records, unless the edit is no longer the latest."""
        place = store.edit_place(self.namespace, self.id)
        latest = await store.read(self.nomad, place, Edit)
        still_ours = (found := require(latest)) is not None and found.id == edit.id
        if not (
            still_ours
            and isinstance(latest, Found)
            and require(await write_variable(self.nomad, place, "", latest.index))
        ):
            raise ReconcilerError("the job was not handed back, because its edit has changed meanwhile")
        require(await write_variable(self.nomad, store.rollout_place(self.namespace, self.id), ""))

    async def rows(self, groups: Collection[str]) -> list[AllocationRow]:
        """What each allocation has now."""
        found = require(await allocations_and_clients(self.nomad, self.namespace, self.id, groups))
        return [_row(allocation, client, self.edit, failed=False) for allocation, client in found]

    async def watch(self, edit: Edit) -> AsyncIterator[Round]:
        """Ends once no allocation is on its way. The daemons go on without it."""
        read_at = time.monotonic()
        while True:
            started = time.monotonic()
            if isinstance(latest := await self._round(edit), Round):
                read_at = started
                yield latest
                if latest.is_last:
                    return
            elif latest.fault is not Fault.UNREACHABLE or started - read_at > _OUTAGE:
                raise ReconcilerError(f"the edit is published, but cannot be watched: {latest}")
            await asyncio.sleep(max(_POLL, 2 * (time.monotonic() - started)))

    async def _round(self, edit: Edit) -> Round | Unknown:
        found = await allocations_and_clients(self.nomad, self.namespace, self.id, edit.groups)
        if isinstance(found, Unknown):
            return found
        # Read last, so that no failure is missed between two allocations' reports.
        rollout = await store.read(self.nomad, store.rollout_place(self.namespace, self.id), Rollout)
        if isinstance(rollout, Unknown):
            return rollout
        if isinstance(latest := await store.read(self.nomad, store.edit_place(self.namespace, self.id), Edit), Unknown):
            return latest
        if latest.value is None or latest.value.id != edit.id:
            who = f"{latest.value.by} has published another" if latest.value else "the job was handed back to Nomad"
            raise ReconcilerError(f"this edit no longer counts: {who}")
        failure = rollout.value.failed.get(edit.id, "") if rollout.value else ""
        return Round([_row(each, client, edit, failed=bool(failure)) for each, client in found.value], failure)


def _digests(job: NomadJob) -> dict[str, str]:
    return {name: block.digest for name, _, block in job.blocks()}


def _row(
    allocation: ListedAllocation, client: ClientStatus | None, edit: Edit | None, *, failed: bool
) -> AllocationRow:
    key, node = allocation.id, allocation.node_name
    status = client.allocations.get(key) if client else None
    if not follows(client, key, applied=True) or allocation.client_status == "unknown":
        return AllocationRow(key, node, NO_DAEMON, status.has if status else None)
    if edit is None:
        return AllocationRow(key, node, Progress.CURRENT, "")
    if status is None or status.seen != edit.id or (failed and not status.knows_failure):
        return AllocationRow(key, node, Progress.WAITING, status.has if status else "", "its daemon has yet to report")
    return AllocationRow(key, node, status.progress, status.has, status.detail)
