"""Follows one job's edit and rollout, for all of its allocations on this host."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import find_job
from reconciler.clients.nomad_variables import folder_topic, variable_topic
from reconciler.clients.watches import Watches
from reconciler.host.waiting import woken
from reconciler.jobs.templates.render.sources import Text
from reconciler.jobs.templates.render.task_folder import TaskFolder
from reconciler.jobs.templates.rollout import store
from reconciler.model.back_off import BackOff
from reconciler.model.jobs.edits import Edit, Replaced, Rollout
from reconciler.model.jobs.nomad_job import NomadJob
from reconciler.model.read import Found, Unknown

_RECHECK = 30.0
_WATCH_FOR = 600.0  # Each watch takes a connection or a poll, so a rollout has one only while it is under way here.


class JobRecords:
    """While a record cannot be read, this keeps the one that it last saw."""

    def __init__(self, nomad: Nomad, namespace: str, job: str, *, dry_run: bool) -> None:
        self.namespace, self.job = namespace, job
        self._nomad, self._dry_run = nomad, dry_run
        self._place = store.rollout_place(namespace, job)
        self.edit: Edit | None = None
        self.rollout = Rollout()
        self.problem: Unknown | None = None
        self.was_read = asyncio.Event()
        self._stale, self._lock = asyncio.Event(), asyncio.Lock()
        self._watch_until = 0.0

    async def follow(self, watches: Watches, changed: Callable[[], None], *, edits: bool) -> None:
        retry = BackOff(1.0, _RECHECK)
        try:
            while True:
                before = self.edit, self.rollout, self.problem, self.was_read.is_set()
                await self.refresh(edits=edits)
                if before != (self.edit, self.rollout, self.problem, True):
                    changed()
                topics = [folder_topic(self._nomad, store.EDITS)] if edits else []
                if time.monotonic() < self._watch_until:
                    topics.append(variable_topic(self._nomad, self._place))
                watches.follow(self._stale.set, topics)
                if not self.problem:
                    retry.reset()
                await woken(self._stale, retry.next() if self.problem else _RECHECK)
        finally:
            watches.follow(self._stale.set, ())

    async def refresh(self, *, edits: bool) -> None:
        async with self._lock:
            place = store.edit_place(self.namespace, self.job)
            edit = await store.read(self._nomad, place, Edit) if edits else Found(None)
            rollout = edit if isinstance(edit, Unknown) else await store.read(self._nomad, self._place, Rollout)
            # Both or neither, since an edit that has failed must not look new.
            self.problem = rollout if isinstance(rollout, Unknown) else None
            if isinstance(edit, Found) and isinstance(rollout, Found):
                self.edit, self.rollout = edit.value, rollout.value or Rollout()
        self.was_read.set()

    def watch_rollout(self) -> None:
        if time.monotonic() >= self._watch_until:
            self._stale.set()
        self._watch_until = time.monotonic() + _WATCH_FOR

    async def change(self, change: Callable[[Rollout], object]) -> Unknown | None:
        """Returns the failure, if any."""
        if self._dry_run:
            return None
        async with self._lock:
            changed = await store.change_rollout(self._nomad, self._place, change)
            if isinstance(changed, Unknown):
                return changed
            self.rollout = changed.value
        return None

    async def bind(self, text: Text, place: TaskFolder) -> Text:
        """A key or a file does not say which block it replaces: it is the job's when the text is first seen."""
        key = f"{text.revision} {place.name}"
        if key not in self.rollout.bound and not (self.problem or self._dry_run):
            job = await find_job(self._nomad, self.job, self.namespace, NomadJob)
            if isinstance(job, Found):
                digest = next((block.digest for name, _, block in job.value.blocks() if name == place.name), "")
                replaced = Replaced(digest=digest, job_modified=job.value.job_modify_index)
                await self.change(lambda rollout: rollout.bound.setdefault(key, replaced))
        return replace(text, replaces=self.rollout.bound.get(key))

    async def applies(self, text: Text, place: TaskFolder | None, job: NomadJob) -> bool:
        """Also records that a later version of the job has ended the text, so that a revert does not bring it back."""
        if place is None or (replaces := text.replaces) is None:
            return True
        key, index = f"{text.revision} {place.name}", job.job_modify_index
        ends = place.block and place.block.digest != replaces.digest and index > replaces.job_modified
        if ends and key not in self.rollout.ended:
            await self.change(lambda rollout: rollout.ended.setdefault(key, index))
        return self.rollout.applies(text.revision, place.name, replaces, place.block, job)
