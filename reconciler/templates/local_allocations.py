"""Finds this node's allocations of declared Nomad tasks, and removes the files of allocations that have ended."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from pydantic import Field

from reconciler.clients.agents import Agents
from reconciler.clients.api import quoted, segment
from reconciler.clients.nomad import NODE_READ, Nomad
from reconciler.clients.watches import Topic
from reconciler.model.allocation import AllocationState, NomadNode, state_of
from reconciler.model.jobs.declared_task import DeclaredTask, NomadConfig
from reconciler.model.jobs.job import Job
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.payload import Map, Payload
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Read, Unknown
from reconciler.sweep.observe.own_client import OwnClient
from reconciler.templates.render import destination
from reconciler.templates.render.outputs import (
    OutputFile,
    each_file_once,
    in_nomad,
    on_host,
    task_and_allocation,
    unplaced,
)
from reconciler.templates.render.pending_changes import PendingChanges

log = logging.getLogger(__name__)

_NO_CLIENT = Unknown(
    Fault.UNREACHABLE,
    "this host's Nomad client was not found",
    "check that it runs, and that NOMAD_ADDR or the first of nomad.addresses is its address",
    "nomad",
)


class _ClientConfig(Payload):
    alloc_dir: str = ""


class _AgentConfig(Payload):
    data_dir: str = ""
    client: _ClientConfig | None = None


class _Agent(Payload):
    config: _AgentConfig = Field(default_factory=_AgentConfig, alias="config")
    stats: Map[Map[str]] = Field(default_factory=dict, alias="stats")

    @property
    def node_id(self) -> str:
        return self.stats.get("client", {}).get("node_id", "")


class LocalAllocations:
    """While Nomad cannot be read, this keeps the allocations that it last saw."""

    def __init__(self, agents: Agents, pending: PendingChanges) -> None:
        self._agents, self._pending = agents, pending
        self._own_client: OwnClient | None = None
        self._node_id = ""  # Kept even if its allocations cannot be read, which spares a search.
        self._node: NomadNode | None = None
        self._allocations: list[PlacedAllocation] = []
        self._folder: FoundOrUnknown[str] = _NO_CLIENT  # Where the client keeps its allocations' folders.
        self._needs_folder = False
        self._no_such_job: set[NomadConfig] = set()
        self.problems: dict[NomadConfig, str] = {}

    def outputs(self, tasks: Collection[DeclaredTask]) -> list[OutputFile]:
        return list(each_file_once(output for task in tasks for output in self._outputs_of(task)))

    def _outputs_of(self, task: DeclaredTask) -> list[OutputFile]:
        config, nomad = task.config, self._agents.nomad
        if not isinstance(config, NomadConfig):
            return on_host(task)
        if nomad is None:
            return unplaced(task, "the nomad driver needs Nomad; run without --no-nomad")
        placed = in_nomad(task, nomad, self._node, self._of(config), self._folder) if self._node else []
        return placed or unplaced(task)

    def problem(self, task: DeclaredTask) -> str:
        return self.problems.get(task.config, "") if isinstance(task.config, NomadConfig) else ""

    def warning(self, task: DeclaredTask) -> str:
        """A job that Nomad lacks is only a warning, because its templates may be deployed first."""
        if not isinstance(config := task.config, NomadConfig) or config not in self._no_such_job:
            return ""
        fix = "submit it, or correct `job` or `namespace` in the task's config"
        return f"{task.key}: Nomad has no job {config.job} in the namespace {config.namespace}; {fix}"

    @property
    def incomplete(self) -> bool:
        """Whether a read should soon be tried again."""
        unreachable = isinstance(self._folder, Unknown) and self._folder.fault is Fault.UNREACHABLE
        return bool(self.problems) or (unreachable and self._needs_folder)

    def topics(self) -> list[Topic]:
        """The sweep watches the same topics, so these need no extra connection."""
        if not (self._agents.nomad and self._node):
            return []
        path = f"/v1/node/{segment(self._node.id)}"
        return [Topic(self._agents.nomad, path), Topic(self._agents.nomad, f"{path}/allocations")]

    async def read(self, tasks: Collection[DeclaredTask]) -> None:
        nomad = self._agents.nomad
        self._needs_folder = any(template.in_task_folder for task in tasks for template in task.templates)
        configs = {task.config for task in tasks if isinstance(task.config, NomadConfig)}
        if nomad is None or not configs:
            self._node, self._allocations, self.problems = None, [], {}
            return
        node = await self._read_node(nomad)
        listed = node if isinstance(node, Unknown) else await _allocations_on(nomad, node.value)
        if isinstance(listed, Unknown):
            self.problems = dict.fromkeys(configs, str(listed))
            return
        assert isinstance(node, Found)
        folder = await _allocations_folder(nomad, node.value)
        if isinstance(folder, Found) or isinstance(self._folder, Unknown):  # Tasks run on while their client is down.
            self._folder = folder
        self._node = node.value
        self._allocations = [a for a in listed.value if state_of(Found(a), {}) is AllocationState.LIVE]
        jobs = {config: await self._job(nomad, config) for config in configs}
        self._no_such_job = {config for config, job in jobs.items() if isinstance(job, Absent)}
        self.problems = {config: problem for config, job in jobs.items() if (problem := _problem(config, job))}

    async def clean_up(self, in_use: Collection[str]) -> None:
        """Removes the files and pending changes of allocations that have ended, according to Nomad's leader."""
        nomad, pending = self._agents.nomad, self._pending
        if nomad is None:
            return
        with_changes = {task_and_allocation(key)[1] for key in pending.by_target()} - {""}
        # Nomad's list silently omits what the token may not read, so read each allocation by its ID.
        for allocation in {*pending.files_to_remove().values(), *with_changes} - {
            live.id for live in self._allocations
        }:
            if await nomad.state_of(allocation) not in {AllocationState.FINISHED, AllocationState.NOT_FOUND}:
                continue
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

    def _of(self, config: NomadConfig) -> list[PlacedAllocation]:
        return [
            allocation
            for allocation in self._allocations
            if allocation.job and allocation.namespace == config.namespace
            if config.job in {allocation.job_id, allocation.job.parent_id}
        ]

    async def _job(self, nomad: Nomad, config: NomadConfig) -> Read[Job]:
        if job := next((allocation.job for allocation in self._of(config)), None):
            return Found(job)
        return await nomad.find(
            f"/v1/job/{segment(config.job)}",
            Job,
            needs=f'namespace {quoted(config.namespace)} {{ capabilities = ["read-job"] }}',
            absent=lambda answer: answer.text == "job not found",
            query={"namespace": config.namespace},
        )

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


def _problem(config: NomadConfig, job: Read[Job]) -> str:
    """It is an error if the job cannot be read or lacks the task. It is no error if no allocation runs here."""
    if not isinstance(job, Found):
        return str(job) if isinstance(job, Unknown) else ""
    groups = [group for group in job.value.task_groups if config.group in {"", group.name}]
    if not groups:
        names = sorted(group.name for group in job.value.task_groups)
        return f"the Nomad job {config.job} has no group {config.group}; it has {', '.join(names)}"
    names = sorted({task.name for group in groups for task in group.tasks})
    if config.task in names:
        return ""
    return f"the Nomad job {config.job} has no task {config.task}; it has {', '.join(names)}"


async def _allocations_on(nomad: Nomad, node: NomadNode) -> FoundOrUnknown[list[PlacedAllocation]]:
    return await nomad.get(f"/v1/node/{segment(node.id)}/allocations", list[PlacedAllocation], needs=NODE_READ)


async def _allocations_folder(nomad: Nomad, node: NomadNode) -> FoundOrUnknown[str]:
    agent = await nomad.get("/v1/agent/self", _Agent, needs='agent { policy = "read" }')
    if isinstance(agent, Unknown):
        return agent
    if agent.value.node_id != node.id:
        return _NO_CLIENT
    config = agent.value.config
    if folder := (config.client and config.client.alloc_dir) or (config.data_dir and f"{config.data_dir}/alloc"):
        return Found(os.path.normpath(folder))
    return Unknown(Fault.LOCAL, "the Nomad client has no data_dir, as under -dev", "start it with -data-dir", "nomad")
