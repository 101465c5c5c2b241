"""Draining a Nomad node, and its eligibility."""

import msgspec
from pydantic import Field

from reconciler.clients.api import segment
from reconciler.clients.nomad import READ_JOB, Nomad, node_path
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.duration import NANOSECONDS
from reconciler.model.payload import FastPayload, Map, Payload, Slice
from reconciler.model.plural import plural
from reconciler.model.read import FoundOrUnknown, Unknown

NODE_WRITE = 'node { policy = "write" }'


class DrainStrategy(Payload):
    ignore_system_jobs: bool = False


class LastDrain(Payload):
    status: str = ""
    accessor_id: str = ""
    meta: Map[str] = Field(default_factory=dict)


class NodeEvent(Payload):
    message: str
    create_index: int


class DrainNode(NomadNode):
    scheduling_eligibility: str
    drain_strategy: DrainStrategy | None
    last_drain: LastDrain | None = None
    events: Slice[NodeEvent]

    @property
    def eligible(self) -> bool:
        return self.scheduling_eligibility == "eligible" and self.drain_strategy is None


class Transition(FastPayload):
    migrate: bool | None = None


class DrainAllocation(Allocation, kw_only=True):
    desired_transition: Transition = msgspec.field(default_factory=Transition)  # Left out while it is empty.

    @property
    def told_to_leave(self) -> bool:
        return bool(self.desired_transition.migrate) or self.desired_status != "run"


class PlacementFailure(Payload):
    constraint_filtered: Map[int] = Field(default_factory=dict)
    dimension_exhausted: Map[int] = Field(default_factory=dict)

    @property
    def cause(self) -> str:
        """Empty if no node was eligible."""
        filtered, exhausted = self.constraint_filtered.items(), self.dimension_exhausted.items()
        causes = [f"{plural(n, 'node fails', 'nodes fail')} the constraint {name}" for name, n in filtered]
        causes += [f"{plural(n, 'node lacks', 'nodes lack')} {name}" for name, n in exhausted]
        return ", and ".join(causes)


class Evaluation(Payload):
    status: str
    modify_index: int = 0
    failed: Map[PlacementFailure] = Field(default_factory=dict, alias="FailedTGAllocs")  # By group.


async def evaluations(nomad: Nomad, job: str, namespace: str) -> FoundOrUnknown[list[Evaluation]]:
    path = f"/v1/job/{segment(job)}/evaluations"
    return await nomad.get(path, list[Evaluation], needs=READ_JOB, query={"namespace": namespace})


async def start_drain(
    nomad: Nomad, node_id: str, deadline: float, ignore_system: bool, meta: dict[str, str]
) -> Unknown | None:
    spec = {"Deadline": round(deadline * NANOSECONDS), "IgnoreSystemJobs": ignore_system}
    return await nomad.write("POST", f"{node_path(node_id)}/drain", {"DrainSpec": spec, "Meta": meta}, needs=NODE_WRITE)


async def make_eligible(nomad: Nomad, node: DrainNode) -> Unknown | None:
    """Also ends a running drain: Nomad refuses during one, and a lone node's drain lasts to its deadline."""
    if node.drain_strategy:
        body = {"DrainSpec": None, "MarkEligible": True}
        return await nomad.write("POST", f"{node_path(node.id)}/drain", body, needs=NODE_WRITE)
    return await nomad.write("POST", f"{node_path(node.id)}/eligibility", {"Eligibility": "eligible"}, needs=NODE_WRITE)
