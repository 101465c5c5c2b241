"""What a daemon hands to a pass, so that it reads only what has changed."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.read import Found, Read


@dataclass(frozen=True, slots=True)
class FleetCount:
    """Consul's nodes, as the breaker counts them."""

    nodes: frozenset[str] = frozenset()
    linked: frozenset[str] = frozenset()
    stale: frozenset[str] = frozenset()

    def without(self, names: Set[str]) -> "FleetCount":
        return FleetCount(self.nodes - names, self.linked - names, self.stale - names)


@dataclass(frozen=True, slots=True)
class Focus:
    """Cached reads may only conclude that all is well. `plan.cached_reads` has the rule."""

    allocations: Mapping[str, Read[Allocation]] = field(default_factory=dict)  # As earlier passes read them.
    outdated: frozenset[str] = frozenset()  # Those of them that must be read again.
    # Cluster scope only.
    nodes: frozenset[str] = frozenset()  # The Consul nodes to judge.
    others: FleetCount = FleetCount()
    clients: Mapping[str, NomadNode] | None = None  # Nomad's nodes as last listed, or None to ask the leader.
    registry: bool = False  # Whether to judge Nomad's own registry too.

    def cached(self, wanted: Iterable[str]) -> dict[str, Read[Allocation]]:
        reads = ((key, self.allocations.get(key)) for key in wanted if key not in self.outdated)
        return {key: read for key, read in reads if isinstance(read, Found) and read.value.meant_to_run}
