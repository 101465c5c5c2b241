"""The result of a pass: the only source of tables, JSON, exit codes, health and metrics."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from reconciler.model.entry import Layer
from reconciler.model.finding import NOT_AS_DECLARED, Finding, Kind, Outcome, Reason, Verdict
from reconciler.model.focus import FleetCount
from reconciler.model.observation import PAUSE_KEY, ConsulNode, Observation
from reconciler.model.plural import plural
from reconciler.model.policy import Scope
from reconciler.model.read import Fault, Found, Unknown

JSON_VERSION = 1
MAX_PROBLEMS = 20  # A broken proxy gives one for each node of a fleet.


# asyncio.run takes the repr of its result as it ends (Python 3.11): seconds and hundreds of megabytes for a fleet.
@dataclass(frozen=True, repr=False)
class Report:
    scope: Scope
    findings: tuple[Finding, ...] = ()
    problems: tuple[Unknown, ...] = ()  # The reads that failed.
    warnings: tuple[str, ...] = ()
    breaker: str = ""
    observation: Observation | None = None  # None when Consul did not answer at all.
    grace_ends: Mapping[str | None, float] = field(default_factory=dict)  # As in the Plan.
    duration: float = 0.0
    tokens: tuple[Finding, ...] | None = None  # Nomad's service identity tokens; None if they were not listed.
    namespace_limit: str = ""  # The one of `warnings` which says that other Consul namespaces went unchecked.
    fleet: FleetCount = FleetCount()
    leftovers: tuple[Finding, ...] = ()  # Checks, nodes, and the records of Nomad's own registry.

    @property
    def complete(self) -> bool:
        return not self.problems

    @property
    def unjudged(self) -> frozenset[str]:
        """The Consul nodes of which this pass says nothing."""
        return self.observation.others.nodes if self.observation and self.observation.others else frozenset()

    @property
    def paused(self) -> bool:
        return self.observation is not None and isinstance(self.observation.pause, Found)

    @property
    def pause_notice(self) -> str:
        """One line, with the operator's note. Empty unless removals are paused."""
        if self.observation is None or not isinstance(pause := self.observation.pause, Found):
            return ""
        note = " ".join(pause.value.split())
        return f"removals are paused by the key {PAUSE_KEY}" + f": {note}" * bool(note)

    @property
    def job_errors(self) -> tuple[str, ...]:
        return self.observation.declared.errors if self.observation and self.observation.declared else ()

    @cached_property
    def failures(self) -> tuple[Finding, ...]:
        """The findings that the pass failed to act on, or could not judge."""
        failed, unjudged = {Outcome.FAILED, Outcome.RETURNED}, {Reason.NODE_UNLINKED, Reason.TASK_UNKNOWN}
        return tuple(f for f in self._of_all_kinds if f.outcome in failed or f.reason in unjudged)

    @cached_property
    def notable(self) -> tuple[Finding, ...]:
        """The findings that an operator should see, worst first."""
        notable = (
            f
            for f in self.findings
            if f.verdict is not Verdict.KEEP or f.reason in NOT_AS_DECLARED or self._only_in_catalog(f)
        )
        order = list(Verdict)
        return tuple(
            sorted(notable, key=lambda f: (not f.stale, order.index(f.verdict), not self.passing(f), f.node, f.id))
        )

    @cached_property
    def notable_leftovers(self) -> tuple[Finding, ...]:
        notable = (f for f in self.leftovers if f.verdict is not Verdict.KEEP or f.kind is Kind.CHECK)
        return tuple(sorted(notable, key=lambda f: (not f.stale, f.kind, f.node, f.id)))

    @cached_property
    def held(self) -> tuple[Finding, ...]:
        """Entries that are in Consul and may be live or dead. Those that a brake holds count as stale instead."""
        return tuple(f for f in self.notable if f.verdict is Verdict.HOLD and f.entry and not f.stale)

    @cached_property
    def counts(self) -> Counter[tuple[Verdict, Reason]]:
        """What is in Consul, or missing from it, after the pass."""
        return Counter((f.verdict, f.reason) for f in self.findings if f.outcome is not Outcome.REMOVED)

    @property
    def degraded(self) -> tuple[str, ...]:
        """The problems that need an operator even though passes complete."""
        causes = [self.pause_notice] if self.paused else []
        if held := next((f.detail for f in self._of_all_kinds if f.reason is Reason.BREAKER), self.breaker):
            causes.append(f"the breaker is open: {self.breaker or held}")
        if self.failures:
            first, count = self.failures[0], plural(len(self.failures), "entry", "entries")
            causes.append(f"{count} could not be reconciled, starting with {first.service}: {first.detail}")
        return (*causes, *self.job_errors)

    def passing(self, finding: Finding) -> bool:
        """Whether Consul may still route traffic to it. A node with no `serfHealth` at all is routed to."""
        node = self._nodes.get(finding.node)
        listed = finding.entry and node and (Layer.CATALOG in finding.entry.layers or not node.whole)
        return bool(listed and node and not node.dead_since and finding.id not in (node.failing or ()))

    def traffic_note(self, finding: Finding) -> str:
        """Returns a phrase that says the entry still takes traffic, or "" if it takes none."""
        if not self.passing(finding):
            return ""
        # A removal that failed may only have gone unverified.
        unsure = self._nodes[finding.node].failing is None or finding.outcome is Outcome.FAILED
        return "it may still take traffic" if unsure else "it still takes traffic"

    def exit_code(self, *, hook: bool = False) -> int:
        """The `startup` and `shutdown` hooks do not fail just because Nomad is down."""
        if self.job_errors:
            return 2
        excused = ("nomad", Fault.UNREACHABLE) if hook else None
        if self.failures or any((problem.source, problem.fault) != excused for problem in self.problems):
            return 1
        return 3 if any(finding.stale for finding in self._of_all_kinds) else 0

    def as_json(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "scope": self.scope,
            "complete": self.complete,
            "problems": [*map(str, self.problems), *self.job_errors],
            "warnings": list(self.warnings),
            "breaker": self.breaker or None,
            "tokens": None if self.tokens is None else [_token_as_json(token) for token in self.tokens],
            "leftovers": [_leftover_as_json(finding) for finding in self.leftovers],
            "findings": [finding.as_json() for finding in self.findings],  # Last: the output streams it.
        }

    @property
    def _of_all_kinds(self) -> tuple[Finding, ...]:
        return self.findings + (self.tokens or ()) + self.leftovers

    @cached_property
    def _nodes(self) -> dict[str, ConsulNode]:
        return {node.name: node for node in self.observation.nodes} if self.observation else {}

    def _only_in_catalog(self, finding: Finding) -> bool:
        node = self._nodes.get(finding.node)
        return node is not None and node.agent_lacks(finding.id) and finding.id != "consul"


def _leftover_as_json(leftover: Finding) -> dict[str, Any]:
    return {"kind": leftover.kind} | {name: value for name, value in leftover.as_json().items() if name != "layers"}


def _token_as_json(token: Finding) -> dict[str, Any]:
    return {name: value for name, value in token.as_json().items() if name not in {"node", "layers"}}
