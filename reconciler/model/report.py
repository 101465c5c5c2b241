"""The result of a pass: the only source of tables, JSON, exit codes, health and metrics."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from reconciler.model.entry import Layer
from reconciler.model.finding import NOT_AS_DECLARED, Finding, Kind, Outcome, Reason, Verdict
from reconciler.model.memory import Place
from reconciler.model.mode import FleetCount
from reconciler.model.observation import PAUSE_KEY, ConsulNode, Observation
from reconciler.model.plural import plural
from reconciler.model.policy import Scope
from reconciler.model.read import Fault, Found, Unknown

JSON_VERSION = 1
MAX_PROBLEMS = 20  # A broken proxy gives one for each node of a fleet.
_DONE = {Outcome.REMOVED, Outcome.REGISTERED}


@dataclass(frozen=True, slots=True)
class TemplateState:
    """It never has the rendered text: it may hold secrets."""

    job: str
    task: str
    destination: str
    error: str = ""  # Why the file is not what the template says, or its task was not told.
    last_render: float | None = None  # When the file was last written or found right.


# asyncio.run takes the repr of its result as it ends (Python 3.11): seconds and hundreds of megabytes for a fleet.
@dataclass(frozen=True, repr=False)
class Report:
    scope: Scope
    findings: tuple[Finding, ...] = ()  # Of every kind.
    problems: tuple[Unknown, ...] = ()  # The reads that failed.
    warnings: tuple[str, ...] = ()
    fleet_breaker: str = ""  # As in the Plan.
    observation: Observation | None = None  # None when Consul did not answer at all.
    grace_ends: Mapping[Place, float] = field(default_factory=dict)  # As in the Plan.
    duration: float = 0.0
    namespace_limit: str = ""  # The one of `warnings` which says that other Consul namespaces went unchecked.
    fleet: FleetCount = FleetCount()
    skipped: frozenset[Kind] = frozenset()  # The kinds of which this pass says nothing.

    @property
    def complete(self) -> bool:
        return not self.problems

    def of_kind(self, kind: Kind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind is kind]

    @cached_property
    def entries(self) -> list[Finding]:
        """The findings on services in Consul, and on those that it lacks."""
        return self.of_kind(Kind.SERVICE)

    @cached_property
    def breaker(self) -> str:
        """Why a breaker is open, or "". A kind may have one of its own, which counts while it holds something."""
        return self.fleet_breaker or next((f.brake for f in self.findings if f.reason is Reason.BREAKER), "")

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
        notice, note = f"removals are paused by the key {PAUSE_KEY}", " ".join(pause.value.split())
        return f"{notice}: {note}" if note else notice

    @property
    def job_errors(self) -> tuple[str, ...]:
        return self.observation.declared.errors if self.observation and self.observation.declared else ()

    @cached_property
    def failures(self) -> tuple[Finding, ...]:
        """The findings that the pass failed to act on, or could not judge."""
        failed, unjudged = {Outcome.FAILED, Outcome.RETURNED}, {Reason.NODE_UNLINKED, Reason.TASK_UNKNOWN}
        return tuple(f for f in self.findings if f.outcome in failed or f.reason in unjudged)

    @cached_property
    def notable(self) -> tuple[Finding, ...]:
        """The findings that an operator should see, worst first."""
        found, order = filter(self._is_notable, self.findings), list(Verdict)
        return tuple(
            sorted(found, key=lambda f: (not f.leaked, order.index(f.verdict), not self.passing(f), f.node, f.id))
        )

    @cached_property
    def stale_and_passing(self) -> tuple[Finding, ...]:
        """The dead entries that may still take traffic."""
        return tuple(f for f in self.notable if f.stale and self.passing(f))

    @cached_property
    def by_urgency(self) -> tuple[Finding, ...]:
        """The notable findings that are not dealt with. Traffic matters more than whether a brake holds one."""
        still_open = (f for f in self.notable if f.outcome not in _DONE)
        return tuple({id(f): f for f in chain(self.stale_and_passing, still_open)}.values())

    @cached_property
    def kept(self) -> tuple[Finding, ...]:
        """The findings that `by_urgency` leaves out, but for what was removed."""
        urgent = set(map(id, self.by_urgency))
        return tuple(f for f in self.findings if id(f) not in urgent and f.outcome is not Outcome.REMOVED)

    @cached_property
    def held(self) -> tuple[Finding, ...]:
        """Entries that are in Consul and may be live or dead. Those that a brake holds count as stale instead."""
        return tuple(f for f in self.notable if f.verdict is Verdict.HOLD and f.entry and not f.stale)

    @cached_property
    def counts(self) -> Counter[tuple[Verdict, Reason]]:
        """What is in Consul, or missing from it, after the pass."""
        return Counter((f.verdict, f.reason) for f in self.entries if f.outcome is not Outcome.REMOVED)

    @property
    def degraded(self) -> tuple[str, ...]:
        """The problems that need an operator even though passes complete."""
        causes = [self.pause_notice] if self.paused else []
        if self.breaker:
            causes.append(f"the breaker is open: {self.breaker}")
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

    def faults(self, *, hook: bool = False) -> tuple[Unknown, ...]:
        """The problems that fail a command. Nomad is meant to be down while the `startup` and `shutdown` hooks run."""
        excused = ("nomad", Fault.UNREACHABLE) if hook else None
        return tuple(problem for problem in self.problems if (problem.source, problem.fault) != excused)

    def exit_code(self, *, hook: bool = False) -> int:
        if self.job_errors:
            return 2
        if self.failures or self.faults(hook=hook):
            return 1
        return 3 if any(finding.stale for finding in self.findings) else 0

    def as_json(self, *, with_output: bool = False) -> dict[str, Any]:
        tokens_listed = self.observation is not None and self.observation.tokens is not None
        leftovers = (f for f in self.findings if f.kind is not Kind.SERVICE and f.kind is not Kind.TOKEN)
        return {
            "version": JSON_VERSION,
            "scope": self.scope,
            "complete": self.complete,
            "problems": [*map(str, self.problems), *self.job_errors],
            "warnings": list(self.warnings),
            "breaker": self.breaker or None,
            "tokens": [_json_without(f, "node", "layers") for f in self.of_kind(Kind.TOKEN)] if tokens_listed else None,
            "leftovers": [{"kind": f.kind} | _json_without(f, "layers", with_output=with_output) for f in leftovers],
            "findings": [f.as_json(with_output=with_output) for f in self.entries],  # Last: the output streams it.
        }

    @cached_property
    def _nodes(self) -> dict[str, ConsulNode]:
        return {node.name: node for node in self.observation.nodes} if self.observation else {}

    def _is_notable(self, finding: Finding) -> bool:
        if finding.verdict is not Verdict.KEEP or finding.reason in NOT_AS_DECLARED or finding.kind is Kind.CHECK:
            return True
        node = self._nodes.get(finding.node) if finding.entry else None
        return node is not None and node.only_in_catalog(finding.id)


def _json_without(finding: Finding, *names: str, with_output: bool = False) -> dict[str, Any]:
    return {name: value for name, value in finding.as_json(with_output=with_output).items() if name not in names}
