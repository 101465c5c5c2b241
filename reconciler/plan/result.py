"""What the planner decided, and the removals among it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from reconciler.model.entry import Entry
from reconciler.model.finding import Finding, Kind, Verdict
from reconciler.model.focus import FleetCount
from reconciler.model.memory import Memory


@dataclass(frozen=True, slots=True)
class Removal:
    """Code that deletes anything requires one. Only a Plan and the `remove` command make them."""

    finding: Finding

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
    grace_ends: Mapping[str | None, float]  # Seconds until the next one, by Consul node; None stands for the tokens.
    fleet: FleetCount
    tokens: tuple[Finding, ...] | None = None  # Nomad's service identity tokens; None if they were not listed.
    leftovers: tuple[Finding, ...] = ()  # Checks, nodes, and the records of Nomad's own registry.
    markings: tuple[Marking, ...] = ()

    @property
    def removals(self) -> list[Removal]:
        return _removals(self.findings)

    @property
    def token_removals(self) -> list[Removal]:
        return _removals(self.tokens or ())

    def removals_of(self, kind: Kind) -> list[Removal]:
        return _removals(finding for finding in self.leftovers if finding.kind is kind)


def _removals(findings: Iterable[Finding]) -> list[Removal]:
    return [Removal(finding) for finding in findings if finding.verdict is Verdict.REMOVE and finding.outcome is None]
