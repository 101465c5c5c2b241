"""The daemon's state, as its endpoints report it."""

import time
from dataclasses import dataclass, field
from typing import Any

from reconciler.daemon.latest_report import LatestReport
from reconciler.model.duration import format_duration
from reconciler.model.read import Unknown
from reconciler.model.report import Report, TemplateState
from reconciler.model.traffic import Diagnosis
from reconciler.state.database import Backlog

_UNJOURNALLED = (
    "the journal lacks the latest removals or registrations, because the state file cannot be written;"
    " free or repair its folder, and do not restart the daemon until it has written them"
)


@dataclass(slots=True)
class DaemonStatus:
    latest: LatestReport = field(default_factory=LatestReport)
    last_attempt: float = 0.0  # Unix times.
    last_success: float = 0.0
    overdue_at: float = float("inf")  # When, on the monotonic clock, the next pass is too late.
    standby: bool = False
    leader: str = ""  # Who holds the cluster's lock, if that is known.
    lock_problem: Unknown | None = None
    held_since: dict[tuple[str, str], float] = field(default_factory=dict)  # By node and ID, on the monotonic clock.
    templates: tuple[TemplateState, ...] = ()
    part_problems: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By part of the daemon.
    unjournalled: Backlog = field(default_factory=Backlog)  # Here, so that it outlasts a reload.
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    _diagnosed: tuple[Report, Diagnosis, Report] | None = None  # The last report that was asked for, with its parts.

    @property
    def report(self) -> Report | None:
        """The passes' findings, with the reasons why live services get no traffic."""
        if (report := self.latest.report) is None:
            return None
        if not (self._diagnosed and self._diagnosed[0] is report and self._diagnosed[1] is self.diagnosis):
            self._diagnosed = report, self.diagnosis, self.diagnosis.added_to(report)
        return self._diagnosed[2]

    def record(self, report: Report) -> tuple[Report | None, Report]:
        """Returns what was reported on this pass's nodes before, and what is now."""
        before, report = self.latest.add(report)
        self._diagnosed = None
        self.last_attempt = time.time()
        if report.complete:
            self.last_success = self.last_attempt
        now, nodes = time.monotonic(), report.observation.nodes if report.observation else ()
        # An entry that this pass could not see may still be held.
        unread = {node.name for node in nodes if not node.whole} | report.unjudged
        unseen = {key: since for key, since in self.held_since.items() if not report.fleet.nodes or key[0] in unread}
        self.held_since = unseen | {(f.node, f.id): self.held_since.get((f.node, f.id), now) for f in report.held}
        return before, report

    @property
    def oldest_hold(self) -> float:
        """The longest time, in seconds, that this daemon has held an entry that takes traffic."""
        report, now = self.report, time.monotonic()
        held = (finding for finding in report.held if report.passing(finding)) if report else ()
        return max((now - self.held_since[finding.node, finding.id] for finding in held), default=0.0)

    def stand_by(self, leader: str = "", problem: Unknown | None = None) -> None:
        """Drops this replica's findings: they would go out of date while the leader reports its own."""
        self.standby, self.leader, self.lock_problem = True, leader, problem
        self.latest, self.overdue_at = LatestReport(), float("inf")
        self.diagnosis, self._diagnosed = Diagnosis(), None

    def lead(self, name: str) -> None:
        self.standby, self.leader, self.lock_problem = False, name, None

    @property
    def problems(self) -> tuple[Unknown, ...]:
        return (*(self.report.problems if self.report else ()), *([self.lock_problem] if self.lock_problem else ()))

    @property
    def breaker_open(self) -> bool:
        return bool(self.report and self.report.breaker)

    @property
    def failures(self) -> tuple[str, ...]:
        """Why passes do not complete, or a standby could not take over."""
        if self.report is None and not self.standby:
            return ("the first pass has not ended yet",)
        if time.monotonic() > self.overdue_at:
            return (f"no pass has ended for {format_duration(time.time() - self.last_attempt)}; see the log",)
        return tuple(map(str, self.problems))

    @property
    def degraded(self) -> tuple[str, ...]:
        return (
            *(self.report.degraded if self.report else ()),
            *(f"template {state.destination}: {state.error}" for state in self.templates if state.error),
            *([_UNJOURNALLED] if self.unjournalled else []),
            *(cause for causes in self.part_problems.values() for cause in causes),
        )

    def health(self, *, in_detail: bool = True) -> dict[str, Any]:
        """The detail names services, nodes and files. Without it, the causes are only their kinds."""
        failures, degraded = self.failures, self.degraded
        return {
            "status": "failing" if failures else "degraded" if degraded else "ok",
            "causes": [*failures, *degraded] if in_detail else self._kinds_of_cause(),
            "warnings": list(self.report.warnings) if self.report and in_detail else [],
            "standby": self.standby,
            "last_success": self.last_success or None,
        }

    def _kinds_of_cause(self) -> list[str]:
        report = self.report
        kinds: dict[str, object] = {
            **{f"{problem.source or 'this host'}: {problem.fault}": True for problem in self.problems},
            "no pass has ended": self.failures and not self.problems,
            "removals are paused": report and report.paused,
            "the breaker is open": self.breaker_open,
            "entries could not be reconciled": report and report.failures,
            "a template is failing": any(state.error for state in self.templates),
            "the journal cannot be written": self.unjournalled,
            "another part needs attention": any(self.part_problems.values()),
        }
        return [f"{kind}; see the log" for kind, holds in kinds.items() if holds]
