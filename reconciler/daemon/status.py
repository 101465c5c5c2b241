"""What the daemon knows of itself, for its endpoints."""

import time
from dataclasses import dataclass, field
from typing import Any

from reconciler.core.duration import format_duration
from reconciler.core.report import Report


@dataclass(slots=True)
class Status:
    report: Report | None = None
    last_attempt: float = 0.0  # Unix times.
    last_success: float = 0.0
    overdue_at: float = float("inf")  # When, on the monotonic clock, the next pass is too late.
    standby: bool = False
    troubles: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By the part of the daemon that has them.

    def record(self, report: Report) -> None:
        self.report, self.last_attempt = report, time.time()
        if report.complete:
            self.last_success = self.last_attempt

    @property
    def failures(self) -> tuple[str, ...]:
        """Why passes do not complete."""
        if self.report is None:
            return ("the first pass has not ended yet",)
        if time.monotonic() > self.overdue_at:
            return (f"no pass has ended for {format_duration(time.time() - self.last_attempt)}; see the log",)
        return tuple(map(str, self.report.problems))

    @property
    def degraded(self) -> tuple[str, ...]:
        of_the_pass = self.report.degraded if self.report else ()
        return (*of_the_pass, *(cause for causes in self.troubles.values() for cause in causes))

    def health(self) -> dict[str, Any]:
        failures, degraded = self.failures, self.degraded
        return {
            "status": "failing" if failures else "degraded" if degraded else "ok",
            "causes": [*failures, *degraded],
            "warnings": list(self.report.warnings) if self.report else [],
            "standby": self.standby,
            "last_success": self.last_success or None,
        }
