"""Finds this node's allocations and their files, and removes the files of allocations that have ended."""

import logging
import os
import time
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from reconciler.clients.agents import Agents
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import NO_CLIENT, ClientSetUp, client_set_up, find_job
from reconciler.clients.watches import Topic
from reconciler.jobs.templates.render import destination
from reconciler.jobs.templates.render.outputs import (
    OutputFile,
    each_file_once,
    in_nomad,
    on_host,
    task_and_allocation,
    unplaced,
)
from reconciler.jobs.templates.render.pending_changes import PendingChanges
from reconciler.model.allocation import AllocationState, NomadNode, state_of
from reconciler.model.jobs.declared_task import DeclaredTask, NomadConfig
from reconciler.model.jobs.job import Job
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Read, Unknown
from reconciler.sweep.observe.own_client import OwnClient

log = logging.getLogger(__name__)

_NOT_FOUND_FOR = 120.0  # Where the client's folders cannot be seen, only time shows that Nomad's answer was right.


class LocalAllocations:
    """While Nomad cannot be read, this keeps the allocations that it last saw."""

    def __init__(self, agents: Agents, pending: PendingChanges, trusted_jobs: Collection[str]) -> None:
        self._agents, self._pending, self._trusted_jobs = agents, pending, trusted_jobs
        self._own_client: OwnClient | None = None
        self._node_id = ""  # Kept even if its allocations cannot be read, which spares a search.
        self.node: NomadNode | None = None
        self.live: dict[str, PlacedAllocation] = {}
        self._client: FoundOrUnknown[ClientSetUp] = NO_CLIENT
        self._not_found_at: dict[str, float] = {}
        self.failure: Unknown | None = None  # Of the last read.
        self._needs_folder = False
        self._no_such_job: set[NomadConfig] = set()
        self.problems: dict[NomadConfig, Unknown | str] = {}

    @property
    def client(self) -> ClientSetUp | None:
        return self._client.value if isinstance(self._client, Found) else None

    def outputs(
        self, tasks: Collection[DeclaredTask], applied: Collection[tuple[DeclaredTask, PlacedAllocation]] = ()
    ) -> list[OutputFile]:
        """Each of `applied` is for one allocation, since another may have another version of the job."""
        of_jobs = [output for task, allocation in applied for output in self._placed(task, [allocation])]
        return list(each_file_once([*of_jobs, *(output for task in tasks for output in self._outputs_of(task))]))

    def _placed(self, task: DeclaredTask, allocations: Collection[PlacedAllocation]) -> list[OutputFile]:
        config, nomad = task.config, self._agents.nomad
        assert isinstance(config, NomadConfig) and nomad
        name = f"{config.job}@{config.namespace}"
        # A pattern for a job must not match another namespace's, where others may submit jobs.
        trusted = any(fnmatchcase(name, p if "@" in p else f"{p}@default") for p in self._trusted_jobs)
        return in_nomad(task, nomad, self.node, allocations, self._client, trusted=trusted) if self.node else []

    def _outputs_of(self, task: DeclaredTask) -> list[OutputFile]:
        config, nomad = task.config, self._agents.nomad
        if not isinstance(config, NomadConfig):
            return on_host(task)
        if nomad is None:
            return unplaced(task, "the nomad driver needs Nomad; run without --no-nomad")
        return self._placed(task, self._of(config)) or unplaced(task)

    def problem(self, task: DeclaredTask) -> Unknown | str:
        return self.problems.get(task.config, "") if isinstance(task.config, NomadConfig) else ""

    def warning(self, task: DeclaredTask) -> str:
        """A job that Nomad lacks is only a warning, because its templates may be deployed first."""
        config = task.config
        if not isinstance(config, NomadConfig) or config not in self._no_such_job:
            return ""
        fix = "submit it, or correct `job` or `namespace` in the task's config"
        return f"{task.key}: Nomad has no job {config.job} in the namespace {config.namespace}; {fix}"

    @property
    def incomplete(self) -> bool:
        """Whether a read should soon be tried again."""
        unreachable = isinstance(self._client, Unknown) and self._client.fault is Fault.UNREACHABLE
        return bool(self.problems or self.failure or self._not_found_at) or (unreachable and self._needs_folder)

    async def client_is_back(self) -> bool:
        """Whether this host's client answers, and its servers do. Its templates may need them."""
        nomad, node = self._agents.nomad, self.node
        if nomad is None or node is None or isinstance(await client_set_up(nomad, node), Unknown):
            return False
        return isinstance(await nomad.node(node.id), Found)

    def topics(self) -> list[Topic]:
        """The sweep watches the same topics, so these need no extra connection."""
        nomad, node = self._agents.nomad, self.node
        return [nomad.node_topic(node.id), nomad.node_allocations_topic(node.id)] if nomad and node else []

    async def read(self, tasks: Collection[DeclaredTask], *, every_job: bool = False) -> None:
        nomad = self._agents.nomad
        self._needs_folder = every_job or any(template.in_task_folder for task in tasks for template in task.templates)
        configs = {task.config for task in tasks if isinstance(task.config, NomadConfig)}
        if nomad is None or not (configs or every_job):
            self.node, self.live, self.problems, self.failure = None, {}, {}, None
            return
        node = await self._read_node(nomad)
        listed = (
            node if isinstance(node, Unknown) else await nomad.node_allocations(node.value.id, list[PlacedAllocation])
        )
        if isinstance(listed, Unknown):
            self.problems, self.failure = dict.fromkeys(configs, listed), listed
            return
        assert isinstance(node, Found)
        client = await client_set_up(nomad, node.value)
        if isinstance(client, Found) or isinstance(self._client, Unknown):  # Tasks run on while their client is down.
            self._client = client
        self.node = node.value
        self.failure = self._client if every_job and isinstance(self._client, Unknown) else None
        self.live = {a.id: a for a in listed.value if a.job and state_of(Found(a), {}) is AllocationState.LIVE}
        jobs = {config: await self._job(nomad, config) for config in configs}
        self._no_such_job = {config for config, job in jobs.items() if isinstance(job, Absent)}
        self.problems = {config: problem for config, job in jobs.items() if (problem := _problem(config, job))}

    async def clean_up(self, in_use: Collection[str], others: Collection[str] = ()) -> list[str]:
        """Removes the files and pending changes of allocations that have ended. Returns those, also among `others`."""
        nomad, pending = self._agents.nomad, self._pending
        if nomad is None:
            return []
        with_changes = {task_and_allocation(key)[1] for key in pending.by_target()} - {""}
        # Nomad's list silently omits what the token may not read, so read each allocation by its ID.
        unlisted = {*pending.files_to_remove().values(), *with_changes, *others} - self.live.keys()
        states, now = {each: await nomad.state_of(each) for each in unlisted}, time.monotonic()
        not_found = (each for each, state in states.items() if state is AllocationState.NOT_FOUND)
        self._not_found_at = {
            each: self._not_found_at.get(each, now) for each in not_found if not self._has_folder(each)
        }
        ended = [each for each, state in states.items() if state is AllocationState.FINISHED]
        ended += [each for each, at in self._not_found_at.items() if now - at > _NOT_FOUND_FOR or self._sees_folders]
        for allocation in ended:
            for key, due in pending.by_target().items():
                if task_and_allocation(key)[1] == allocation:
                    pending.mark_delivered(key, due)
            files = pending.files_to_remove()
            for path in [path for path, owner in files.items() if owner == allocation and path not in in_use]:
                try:
                    destination.remove(Path(path), allocation)
                except OSError as error:
                    log.warning("cannot remove a rendered file", extra={"destination": path, "cause": error.strerror})
                else:
                    pending.mark_removed(path)
                    log.info("rendered file removed", extra={"destination": path, "allocation": allocation})
        return ended

    @property
    def _sees_folders(self) -> bool:
        return self.client is not None and os.access(self.client.allocations_folder, os.X_OK)

    def _has_folder(self, allocation: str) -> bool:
        """The client deletes it only after the tasks have ended. Servers that were restored forget them sooner."""
        return self.client is not None and os.path.lexists(f"{self.client.allocations_folder}/{allocation}")

    def _of(self, config: NomadConfig) -> list[PlacedAllocation]:
        return [
            allocation
            for allocation in self.live.values()
            if allocation.job and allocation.namespace == config.namespace
            if config.job in {allocation.job_id, allocation.job.parent_id}
        ]

    async def _job(self, nomad: Nomad, config: NomadConfig) -> Read[Job]:
        if job := next((allocation.job for allocation in self._of(config)), None):
            return Found(job)
        return await find_job(nomad, config.job, config.namespace, Job)

    async def _read_node(self, nomad: Nomad) -> FoundOrUnknown[NomadNode]:
        known = await nomad.node(self._node_id) if self._node_id else None
        if isinstance(known, Unknown) or (isinstance(known, Found) and known.value.status != "down"):
            return known
        # A reinstalled host has a new node ID.
        self._own_client = self._own_client or OwnClient(self._agents.consul, nomad)
        found = await self._own_client.ready()
        if isinstance(found, Found):
            self._node_id = found.value.id
        return known if isinstance(found, Unknown) and isinstance(known, Found) else found


def _problem(config: NomadConfig, job: Read[Job]) -> Unknown | str:
    """It is an error if the job cannot be read or lacks the task. It is no error if no allocation runs here."""
    if not isinstance(job, Found):
        return job if isinstance(job, Unknown) else ""
    groups = [group for group in job.value.task_groups if config.group in {"", group.name}]
    if not groups:
        names = sorted(group.name for group in job.value.task_groups)
        return f"the Nomad job {config.job} has no group {config.group}; it has {', '.join(names)}"
    names = sorted({task.name for group in groups for task in group.tasks})
    if config.task in names:
        return ""
    return f"the Nomad job {config.job} has no task {config.task}; it has {', '.join(names)}"
