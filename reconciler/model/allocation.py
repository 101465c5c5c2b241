"""Nomad's allocations and nodes, and the state of an allocation according to Nomad's leader."""

from collections.abc import Mapping
from enum import StrEnum

import msgspec
from pydantic import Field

from reconciler.model.jobs.job import Job, TaskGroup
from reconciler.model.payload import FastPayload, Map, Payload, Slice
from reconciler.model.read import Absent, Read, Unknown

ENDED = ("complete", "failed")


class Port(Payload):
    label: str
    value: int
    to: int = 0
    host_ip: str = ""


class SharedResources(Payload):
    ports: Slice[Port] = ()


class AllocatedResources(Payload):
    shared: SharedResources


class TaskState(FastPayload):
    state: str
    finished_at: str | None = None


class DeploymentStatus(FastPayload):
    canary: bool = False
    healthy: bool | None = None


class NetworkStatus(FastPayload):
    address: str = ""


class Allocation(FastPayload, kw_only=True):
    """A whole allocation, or a list's stub, which has no job and no resources."""

    id: str
    name: str = ""
    namespace: str = "default"
    node_id: str = ""
    job_id: str = ""
    next_allocation: str = ""  # The ID of the one that replaces it.
    job_type: str = ""  # In a stub only.
    task_group: str = ""
    desired_status: str
    client_status: str
    reported: dict[str, TaskState] | None = msgspec.field(name="TaskStates", default=None)
    create_index: int = 0
    modify_index: int = 0
    alloc_modify_index: int = 0  # Moves only when the scheduler writes, as for a new version of the job.
    deployment_status: DeploymentStatus | None = None
    allocated_resources: AllocatedResources | None = None
    network_status: NetworkStatus | None = None
    job: Job | None = None

    @property
    def task_states(self) -> Mapping[str, TaskState]:
        """Empty until a client has reported."""
        return self.reported or {}

    @property
    def group(self) -> TaskGroup | None:
        return next((g for g in self.job.task_groups if g.name == self.task_group), None) if self.job else None

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.allocated_resources.shared.ports if self.allocated_resources else ()

    @property
    def ended(self) -> bool:
        return self.client_status in ENDED

    @property
    def meant_to_run(self) -> bool:
        """Whether it is live whatever its node's status."""
        return self.desired_status == "run" and not self.ended and self.client_status != "lost"

    @property
    def tasks_ended(self) -> bool:
        """`failed` comes with the first failed task, while others may still run."""
        return self.ended and all(task.state == "dead" for task in self.task_states.values())

    @property
    def ended_by_itself(self) -> bool:
        return self.ended and self.desired_status == "run"

    @property
    def dropped_by_its_client(self) -> bool:
        """A service never completes by itself. After a node purge, its client may start it again."""
        lasting = (self.job.type if self.job else self.job_type) in {"service", "system"}
        return lasting and (self.client_status, self.desired_status) == ("complete", "run")


class NomadNode(Payload):
    id: str
    name: str = ""
    status: str = ""
    datacenter: str = ""
    node_class: str = ""
    node_pool: str = ""
    http_addr: str = ""
    tls_enabled: bool = False
    status_updated_at: int = 0
    attributes: Map[str] = Field(default_factory=dict)
    meta: Map[str] = Field(default_factory=dict)
    create_index: int = 0
    modify_index: int = 0

    @property
    def consul_node(self) -> tuple[str, str] | None:
        """The Consul node's datacenter and name. Both vanish when Nomad's own Consul token is revoked."""
        name = self.attributes.get("unique.consul.name")
        return (self.attributes.get("consul.datacenter", ""), name) if name else None


class AllocationState(StrEnum):
    FINISHED = "finished"
    LOST = "lost"
    NOT_FOUND = "not found"
    LIVE = "live"
    UNKNOWN = "unknown"


# Nomad's answer alone proves nothing here: the tasks may still serve after a partition or a restore.
IN_DOUBT = frozenset({AllocationState.LOST, AllocationState.NOT_FOUND})


def state_of(read: Read[Allocation], nodes: Mapping[str, NomadNode]) -> AllocationState:
    """Only with its node, read after it, can an allocation that ended by itself count as finished."""
    if isinstance(read, Unknown):
        return AllocationState.UNKNOWN
    if isinstance(read, Absent):
        return AllocationState.NOT_FOUND
    allocation, node = read.value, nodes.get(read.value.node_id)
    if allocation.tasks_ended:
        # A client whose node is purged ends its allocations, registers again, and then starts them again.
        purged = allocation.ended_by_itself and (node is None or node.create_index > allocation.create_index)
        return AllocationState.LOST if purged or allocation.dropped_by_its_client else AllocationState.FINISHED
    if allocation.client_status == "lost":
        return AllocationState.LOST
    cut_off = node is not None and node.status in {"down", "disconnected"}
    if cut_off and (allocation.ended or allocation.desired_status in {"stop", "evict"}):
        return AllocationState.LOST
    return AllocationState.LIVE
