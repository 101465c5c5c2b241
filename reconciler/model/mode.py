"""What one pass is asked to do. The operator's settings are in Policy."""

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


@dataclass(frozen=True, slots=True)
class HeldLock:
    """A Consul lock. A transaction fails unless this session still holds it."""

    key: str
    session: str


@dataclass(frozen=True, slots=True)
class Mode:
    read_only: bool = False  # `plan` and `explain`: not even the state is written.
    dry_run: bool = False
    standby: bool = False  # Another replica holds the lock.
    force: bool = False
    host_stopping: bool = False
    before_nomad: bool = False  # The `startup` hook, which Nomad waits for.
    held_lock: HeldLock | None = None
    focus: Focus | None = None  # None: read everything afresh.
    only_pass: bool = False  # `sync`: no later pass could confirm a difference.

    @property
    def acts(self) -> bool:
        return not (self.read_only or self.dry_run or self.standby)

    @property
    def looks_twice(self) -> bool:
        """Whether the pass waits and reads again, to see if a difference lasts."""
        return self.read_only or self.only_pass

    @property
    def remembers(self) -> bool:
        """A dry run with --force shows what would go, and must not reset the breaker."""
        return not (self.read_only or self.host_stopping or (self.force and not self.acts))
