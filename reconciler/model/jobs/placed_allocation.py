"""An allocation with the further fields that templates need. A pass, which may hold 50,000, decodes none of them."""

from typing import Any

import msgspec
from pydantic import Field

from reconciler.model.allocation import AllocatedResources, Allocation, NetworkStatus, Port, TaskState
from reconciler.model.jobs.job import Job, RestartPolicy, Task, TaskGroup, TaskTemplate
from reconciler.model.payload import Map, Payload, Slice

_NEVER = "0001-"  # Go's zero time.


class NomadBlock(TaskTemplate):
    """A `template` block of the Nomad job itself."""

    dest_path: str = ""
    source_path: str = ""
    embedded_tmpl: str = ""
    left_delim: str = ""
    right_delim: str = ""
    once: bool = False


class _RestartPolicy(RestartPolicy):
    render_templates: bool = False


class PlacedTask(Task):
    templates: Slice[NomadBlock] = ()
    restart_policy: _RestartPolicy | None = None


class _TaskGroup(TaskGroup):
    tasks: Slice[PlacedTask] = ()


class _Job(Job):
    task_groups: Slice[_TaskGroup] = ()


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


class _TaskState(TaskState):
    started_at: str | None = None


class PlacedAllocation(Allocation, kw_only=True):
    reported: dict[str, _TaskState] | None = msgspec.field(name="TaskStates", default=None)  # type: ignore[assignment]
    allocated_resources: _AllocatedResources | None = None
    network_status: _NetworkStatus | None = None
    job: _Job | None = None

    @property
    def tasks(self) -> dict[str, PlacedTask]:
        groups = self.job.task_groups if self.job else ()
        return {task.name: task for group in groups if group.name == self.task_group for task in group.tasks}

    @property
    def task_resources(self) -> dict[str, TaskResources]:
        return self.allocated_resources.tasks if self.allocated_resources else {}

    def has_started(self, task: str) -> bool:
        """Also true between two restarts, when the task's state is `pending` again."""
        state = (self.reported or {}).get(task)
        return state is not None and not (state.started_at or _NEVER).startswith(_NEVER)
