"""The result of a pass: the only source of tables, JSON, exit codes, health and metrics."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reconciler.core.finding import Finding, Outcome, Reason, Verdict
from reconciler.core.observation import PAUSE_KEY, ConsulNode, Observation
from reconciler.core.policy import Scope
from reconciler.core.read import Fault, Found, Unknown

JSON_VERSION = 1


@dataclass(frozen=True)
class Report:
    scope: Scope
    findings: tuple[Finding, ...] = ()
    problems: tuple[Unknown, ...] = ()  # What could not be seen.
    warnings: tuple[str, ...] = ()
    breaker: str = ""
    observation: Observation | None = None  # None when Consul did not answer at all.
    grace_ends_in: float | None = None
    duration: float = 0.0

    @property
    def complete(self) -> bool:
        return not self.problems

    @property
    def paused(self) -> bool:
        return self.observation is not None and isinstance(self.observation.pause, Found)

    @cached_property
    def faults(self) -> tuple[Finding, ...]:
        """What it could not do."""
        failed = {Outcome.FAILED, Outcome.RETURNED}
        return tuple(f for f in self.findings if f.outcome in failed or f.reason is Reason.NODE_UNLINKED)

    @cached_property
    def notable(self) -> tuple[Finding, ...]:
        """What a person should look at, worst first: everything but what is plainly fine."""
        notable = (f for f in self.findings if f.verdict is not Verdict.KEEP or self._only_in_catalog(f))
        order = list(Verdict)
        return tuple(
            sorted(notable, key=lambda f: (not f.stale, order.index(f.verdict), not self.passing(f), f.node, f.id))
        )

    @cached_property
    def counts(self) -> Counter[tuple[Verdict, Reason]]:
        """What is in Consul, or missing from it, after the pass."""
        return Counter((f.verdict, f.reason) for f in self.findings if f.outcome is not Outcome.REMOVED)

    @property
    def degraded(self) -> tuple[str, ...]:
        """What needs a person although passes complete."""
        causes = [f"removals are paused by the key {PAUSE_KEY}"] if self.paused else []
        if held := next((f.detail for f in self.findings if f.reason is Reason.BREAKER), self.breaker):
            causes.append(f"the breaker is open: {self.breaker or held}")
        if self.faults:
            first = self.faults[0]
            causes.append(f"{len(self.faults)} entries could not be put right, first {first.service}: {first.detail}")
        return tuple(causes)

    def passing(self, finding: Finding) -> bool:
        """Whether Consul still routes traffic to it."""
        node = self._nodes.get(finding.node)
        return bool(finding.entry and node and node.dead_since is None and finding.id not in node.failing)

    def exit_code(self, *, hook: bool = False) -> int:
        """For the two hooks, Nomad being down is no fault."""
        excused = ("nomad", Fault.UNREACHABLE) if hook else None
        if self.faults or any((problem.source, problem.fault) != excused for problem in self.problems):
            return 1
        return 3 if any(finding.stale for finding in self.findings) else 0

    def as_json(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "scope": self.scope,
            "complete": self.complete,
            "problems": [str(problem) for problem in self.problems],
            "warnings": list(self.warnings),
            "findings": [finding.as_json() for finding in self.findings],
        }

    @cached_property
    def _nodes(self) -> dict[str, ConsulNode]:
        return {node.name: node for node in self.observation.nodes} if self.observation else {}

    def _only_in_catalog(self, finding: Finding) -> bool:
        node = self._nodes.get(finding.node)
        return node is not None and node.agent_lacks(finding.id) and finding.id != "consul"
