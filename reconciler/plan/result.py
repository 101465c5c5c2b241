"""What the planner decided, and the removals among it."""

from collections.abc import Mapping
from dataclasses import dataclass

from reconciler.model.entry import Entry
from reconciler.model.finding import Finding, Kind, Verdict
from reconciler.model.memory import Memory, Place
from reconciler.model.mode import FleetCount


@dataclass(frozen=True, slots=True)
class Removal:
    """Code that deletes anything requires one. A Plan and the `remove` command make them."""

    finding: Finding

    def __post_init__(self) -> None:
        assert self.finding.verdict is Verdict.REMOVE and self.finding.outcome is None, "a brake or a doubt holds it"

    @property
    def entry(self) -> Entry:
        assert self.finding.entry is not None
        return self.finding.entry


@dataclass(frozen=True, slots=True)
class Marking:
    """The entries to mark on one node."""

    entries: tuple[Entry, ...]
    control: Entry | None


@dataclass(frozen=True, slots=True)
class Plan:
    findings: tuple[Finding, ...]
    memory: Memory
    breaker: str  # Why the breaker is open, or "".
    grace_ends: Mapping[Place, float]  # Seconds until the next one.
    fleet: FleetCount
    markings: tuple[Marking, ...] = ()
    skipped: frozenset[Kind] = frozenset()  # The kinds that this pass did not read.

    def removals(self, kind: Kind) -> list[Removal]:
        return [Removal(f) for f in self.findings if f.verdict is Verdict.REMOVE and f.kind is kind and not f.outcome]
