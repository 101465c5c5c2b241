"""What was decided about one entry, missing registration or other leftover, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from reconciler.model.entry import Entry


class Kind(StrEnum):
    SERVICE = "service"  # In Consul.
    TOKEN = "token"
    CHECK = "check"
    NOMAD_SERVICE = "nomad_service"  # In Nomad's own registry.
    NODE = "node"


class Verdict(StrEnum):
    REMOVE = "remove"
    REGISTER = "register"
    MISSING = "missing"
    HOLD = "hold"
    KEEP = "keep"


class Outcome(StrEnum):
    REMOVED = "removed"
    REGISTERED = "registered"
    FAILED = "failed"
    RETURNED = "returned"


class Reason(StrEnum):
    HOST_STOPPING = "host_stopping"
    ALLOCATION_FINISHED = "allocation_finished"
    HOST_REBOOTED = "host_rebooted"
    TASK_DEAD = "task_dead"
    NOMAD_UNAVAILABLE = "nomad_unavailable"
    ALLOCATION_HIDDEN = "allocation_hidden"
    SERVICE_UNDECLARED = "service_undeclared"
    ALLOCATION_LIVE = "allocation_live"
    OTHER_CLUSTER = "other_cluster"
    NODE_UNLINKED = "node_unlinked"
    CATALOG_GHOST = "catalog_ghost"
    STILL_SERVING = "still_serving"
    ALLOCATION_FORGOTTEN = "allocation_forgotten"
    ALLOCATION_QUIET = "allocation_quiet"
    HOST_DEAD = "host_dead"
    UNCONFIRMED = "unconfirmed"
    NOT_REGISTERED = "not_registered"
    NOMAD_AGENT = "nomad_agent"
    AGENT_SUPERSEDED = "agent_superseded"
    DECLARED_JOB = "declared_job"
    TASK_RUNNING = "task_running"
    TASK_STOPPED = "task_stopped"
    TASK_UNKNOWN = "task_unknown"
    SERVICE_CHANGED = "service_changed"
    NOT_OURS = "not_ours"
    EXCLUDED = "excluded"
    PAUSED = "paused"
    BREAKER = "breaker"
    OPERATOR = "operator"
    NOT_ENABLED = "not_enabled"
    NOT_IN_CATALOG = "not_in_catalog"
    IN_MAINTENANCE = "in_maintenance"
    SERVICE_DIFFERS = "service_differs"
    HOST_LOST = "host_lost"
    ALLOCATION_STUCK = "allocation_stuck"
    CHECK_GHOST = "check_ghost"
    NODE_DEAD = "node_dead"


# The entry is kept, but it is not what its job says, or cannot be reached.
NOT_AS_DECLARED = frozenset(
    {
        Reason.IN_MAINTENANCE,
        Reason.SERVICE_UNDECLARED,
        Reason.SERVICE_DIFFERS,
        Reason.HOST_LOST,
        Reason.ALLOCATION_STUCK,
    }
)


@dataclass(slots=True)  # Never changed, but not frozen: that makes a fleet's findings three times as slow to build.
class Finding:
    node: str
    id: str
    service: str
    allocation: str | None
    verdict: Verdict
    reason: Reason
    detail: str
    entry: Entry | None = None  # None for all but a service that is in Consul.
    outcome: Outcome | None = None
    kind: Kind = Kind.SERVICE
    record: Mapping[str, Any] | None = None  # What was read of another kind of object.
    wants_mark: bool = False  # It is held until its agent has been asked by a mark.

    @classmethod
    def on(cls, entry: Entry, verdict: Verdict, reason: Reason, detail: str) -> "Finding":
        return cls(entry.node, entry.id, entry.service, entry.allocation, verdict, reason, detail, entry)

    def held(self, reason: Reason, why: str) -> "Finding":
        return replace(self, verdict=Verdict.HOLD, reason=reason, detail=f"{why} (else {self.reason}: {self.detail})")

    def only_reported(self, flag: str) -> "Finding":
        """A removal whose switch is off. It changes no exit code."""
        detail = f"{self.detail}; {flag} removes it"
        return replace(self, verdict=Verdict.HOLD, reason=Reason.NOT_ENABLED, detail=detail)

    def ended(self, outcome: Outcome, note: str = "") -> "Finding":
        return replace(self, outcome=outcome, detail=f"{self.detail}; {note}" if note else self.detail)

    @property
    def key(self) -> str:
        return f"{self.node}/{self.id}"

    @property
    def stale(self) -> bool:
        """Whether the entry is proven stale and is still there."""
        if self.verdict is Verdict.REMOVE:
            return self.outcome is not Outcome.REMOVED
        return self.reason in {Reason.PAUSED, Reason.BREAKER}

    def as_json(self) -> dict[str, Any]:
        return {
            "node": self.node,
            "id": self.id,
            "service": self.service,
            "allocation": self.allocation,
            "layers": list(self.entry.layers) if self.entry else [],
            "verdict": self.verdict,
            "reason": self.reason,
            "outcome": self.outcome,
            "detail": self.detail,
        }
