"""What the rows know of one Consul node."""

from dataclasses import dataclass
from functools import cached_property

from reconciler.core.desired import Desired, desired_services
from reconciler.core.entry import Entry
from reconciler.core.links import Link
from reconciler.core.memory import Timers
from reconciler.core.observation import ConsulNode, Observation
from reconciler.core.policy import Policy, Scope
from reconciler.core.read import Found
from reconciler.core.serving import Serving


@dataclass(frozen=True)
class Evidence:
    observation: Observation
    policy: Policy
    node: ConsulNode
    link: Link | None
    timers: Timers
    vanished: frozenset[str]

    @cached_property
    def local(self) -> bool:
        return self.policy.scope is Scope.NODE

    @property
    def linked(self) -> bool:
        return self.link is not None or self.policy.own_all_nodes

    @cached_property
    def serving(self) -> Serving:
        return Serving(self.observation, self.node, self.link)

    @cached_property
    def ready_clients(self) -> frozenset[str]:
        return frozenset(client.id for client in self.link.ready) if self.link else frozenset()

    def replaced(self, allocation_id: str) -> bool:
        """A ready client runs here, and it is not the one that the allocation was placed on."""
        read = self.observation.nomad.allocation(allocation_id)
        return bool(self.ready_clients) and not (isinstance(read, Found) and read.value.node_id in self.ready_clients)

    @cached_property
    def by_allocation(self) -> dict[str, list[Entry]]:
        entries: dict[str, list[Entry]] = {}
        for entry in self.node.entries:
            if entry.allocation:
                entries.setdefault(entry.allocation, []).append(entry)
        return entries

    @cached_property
    def dead_in(self) -> float | None:
        """The grace that is left before the host counts as dead, or None if it passes `serfHealth`."""
        if self.local or self.node.dead_since is None or not self.linked:
            return None
        # With the index in the key, a host that flapped between two passes starts again.
        return self.timers.left(f"dead/{self.node.name}/{self.node.dead_since}")

    @cached_property
    def desired(self) -> dict[str, Desired]:
        """By allocation. Node scope only: the cluster's allocation list has no jobs."""
        nomad = self.observation.nomad
        return {
            key: desired_services(read.value, nomad.known_nodes[read.value.node_id])
            for key, read in (nomad.allocations.items() if self.local else ())
            if isinstance(read, Found) and read.value.node_id in nomad.known_nodes and not read.value.ended
        }
