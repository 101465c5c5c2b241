"""An allocation with the further fields that templates need. A pass, which may hold 50,000, decodes none of them."""

from typing import Any

import msgspec
from pydantic import Field

from reconciler.model.allocation import AllocatedResources, Allocation, NetworkStatus, Port, TaskState
from reconciler.model.jobs.nomad_job import NomadGroup, NomadJob, NomadTask
from reconciler.model.payload import FastPayload, Map, Payload, Slice

_NEVER = "0001-"  # Go's zero time.


class _Cpu(Payload):
    shares: int = Field(0, alias="CpuShares")
    reserved_cores: Slice[int] = ()


class _Memory(Payload):
    memory_mb: int = 0
    memory_max_mb: int = 0


class _TaskNetwork(Payload):
    ip: str = ""
    reserved_ports: Slice[Port] = ()
    dynamic_ports: Slice[Port] = ()


class TaskResources(Payload):
    cpu: _Cpu = Field(default_factory=_Cpu, alias="Cpu")
    memory: _Memory = Field(default_factory=_Memory)
    networks: Slice[_TaskNetwork] = ()
    devices: Slice[Any] = ()


class _AllocatedResources(AllocatedResources):
    tasks: Map[TaskResources] = Field(default_factory=dict)


class _NetworkStatus(NetworkStatus):
    interface_name: str = ""


class TaskEvent(FastPayload):
    type: str
    time: int = 0  # Nanoseconds, on the client's clock.
    display_message: str = ""
    restart_reason: str = ""  # Empty for a restart that was asked for.


class _TaskState(TaskState):
    started_at: str | None = None
    events: list[TaskEvent] | None = None


class PlacedAllocation(Allocation, kw_only=True):
    reported: dict[str, _TaskState] | None = msgspec.field(name="TaskStates", default=None)  # type: ignore[assignment]
    allocated_resources: _AllocatedResources | None = None
    network_status: _NetworkStatus | None = None
    job: NomadJob | None = None
    create_time: int = 0

    @property
    def group(self) -> NomadGroup | None:
        return next((g for g in self.job.task_groups if g.name == self.task_group), None) if self.job else None

    @property
    def tasks(self) -> dict[str, NomadTask]:
        return {task.name: task for task in self.group.tasks} if self.group else {}

    @property
    def submitted_job(self) -> str:
        """For a dispatched or periodic job, its parent."""
        return (self.job and self.job.parent_id) or self.job_id

    @property
    def leaving(self) -> bool:
        return self.desired_status != "run" or self.ended

    def events_of(self, task: str) -> list[TaskEvent]:
        """The last ten."""
        state = (self.reported or {}).get(task)
        return (state and state.events) or []

    @property
    def task_resources(self) -> dict[str, TaskResources]:
        return self.allocated_resources.tasks if self.allocated_resources else {}

    def has_started(self, task: str) -> bool:
        """Also true between two restarts, when the task's state is `pending` again."""
        state = (self.reported or {}).get(task)
        return state is not None and not (state.started_at or _NEVER).startswith(_NEVER)
