"""Draining a Nomad node, and its eligibility."""

import msgspec
from pydantic import Field

from reconciler.clients.api import segment
from reconciler.clients.nomad import NODE_READ, Nomad
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.duration import NANOSECONDS
from reconciler.model.payload import FastPayload, Map, Payload, Slice
from reconciler.model.read import FoundOrUnknown, Read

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


def node_path(node_id: str) -> str:
    return f"/v1/node/{segment(node_id)}"


async def read_node(nomad: Nomad, node_id: str) -> Read[DrainNode]:
    return await nomad.find(
        node_path(node_id), DrainNode, needs=NODE_READ, absent=lambda answer: answer.text == "node not found"
    )


async def read_allocations(nomad: Nomad, node_id: str) -> FoundOrUnknown[list[DrainAllocation]]:
    """Nomad silently omits the allocations that the token may not read."""
    return await nomad.get(f"{node_path(node_id)}/allocations", list[DrainAllocation], needs=NODE_READ)


async def start_drain(
    nomad: Nomad, node_id: str, deadline: float, ignore_system: bool, meta: dict[str, str]
) -> FoundOrUnknown[None]:
    spec = {"Deadline": round(deadline * NANOSECONDS), "IgnoreSystemJobs": ignore_system}
    return await nomad.write("POST", f"{node_path(node_id)}/drain", {"DrainSpec": spec, "Meta": meta}, needs=NODE_WRITE)


async def make_eligible(nomad: Nomad, node: DrainNode) -> FoundOrUnknown[None]:
    """Also ends a running drain: Nomad refuses during one, and a lone node's drain lasts to its deadline."""
    if node.drain_strategy:
        body = {"DrainSpec": None, "MarkEligible": True}
        return await nomad.write("POST", f"{node_path(node.id)}/drain", body, needs=NODE_WRITE)
    return await nomad.write("POST", f"{node_path(node.id)}/eligibility", {"Eligibility": "eligible"}, needs=NODE_WRITE)
