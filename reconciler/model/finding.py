"""What was decided about one thing, of whatever kind, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

from reconciler.model.entry import Entry


class Kind(StrEnum):
    SERVICE = "service"  # An entry in Consul.
    TOKEN = "token"
    CHECK = "check"
    NOMAD_SERVICE = "nomad_service"  # A record in Nomad's own registry.
    NODE = "node"


class Words(NamedTuple):
    title: str  # Of its table.
    id_header: str
    removed: str  # The log's message.
    rule: str = ""  # For `explain`. An entry has one for each reason.
    cannot_return: str = ""  # Why `restore` refuses it.


WORDS = {
    Kind.SERVICE: Words("Entries", "ID", "service deregistered"),
    Kind.TOKEN: Words(
        "Identity tokens",
        "TOKEN ACCESSOR",
        "token revoked",
        "a token is stale once its allocation has ended, or all that ran on the Nomad node that it names",
        "it was a Consul token, and the journal never holds a secret; replace its allocation to get a new one",
    ),
    Kind.CHECK: Words(
        "Checks that only the catalog has",
        "CHECK ID",
        "check deregistered",
        "a check of Nomad's is stale if its agent lacks it; `remove` takes anyone else's",
        "it was a check that no agent ran; register it again on its agent if you need it",
    ),
    Kind.NOMAD_SERVICE: Words(
        "Nomad's registry",
        "ID IN NOMAD'S REGISTRY",
        "record removed from Nomad's registry",
        "a record in Nomad's registry is stale once its allocation has ended, or its host is given up",
        "it was in Nomad's own registry, which only a client can write; restart its task",
    ),
    Kind.NODE: Words(
        "Dead nodes",
        "DEAD NODE",
        "node pruned",
        "a linked node with no service is pruned once Consul and Nomad have both had it as dead for `prune_nodes`",
        "it was a node, which only its own agent can bring back; start Consul on that host",
    ),
}
ON_NO_NODE = frozenset({Kind.TOKEN, Kind.NOMAD_SERVICE})  # A pass judges all of such a kind, or none of it.
PUT_BACK_BY_AGENTS = frozenset({Kind.SERVICE, Kind.CHECK})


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
    TASK_WAITING = "task_waiting"
    TASK_RESTARTING = "task_restarting"
    OFFERED_WITHOUT_TASK = "offered_without_task"
    ADDRESS_GONE = "address_gone"
    NETWORK_LOST = "network_lost"
    STALE_NAT_RULE = "stale_nat_rule"
    PORT_CLOSED = "port_closed"
    CHECK_FAILING = "check_failing"
    CHECK_MISSING = "check_missing"
    CATALOG_DISAGREES = "catalog_disagrees"
    REGISTRATION_REFUSED = "registration_refused"
    SIDECAR_DOWN = "sidecar_down"
    DNS_UNRESOLVED = "dns_unresolved"


# A step on a request's way to a live service fails. Of several, the earlier is the likelier cause of the others.
NO_TRAFFIC = (
    Reason.REGISTRATION_REFUSED,
    Reason.OFFERED_WITHOUT_TASK,
    Reason.TASK_RESTARTING,
    Reason.TASK_WAITING,
    Reason.CATALOG_DISAGREES,
    Reason.ADDRESS_GONE,
    Reason.NETWORK_LOST,
    Reason.STALE_NAT_RULE,
    Reason.PORT_CLOSED,
    Reason.CHECK_FAILING,
    Reason.CHECK_MISSING,
    Reason.SIDECAR_DOWN,
    Reason.DNS_UNRESOLVED,
)
# Consul's API gives the instance out, and it can serve.
STILL_OFFERED = frozenset(
    {Reason.SERVICE_UNDECLARED, Reason.SERVICE_DIFFERS, Reason.CHECK_MISSING, Reason.DNS_UNRESOLVED}
)
# The entry is kept, but it is not what its job says, or cannot be reached.
NOT_AS_DECLARED = frozenset(
    {
        Reason.IN_MAINTENANCE,
        Reason.SERVICE_UNDECLARED,
        Reason.SERVICE_DIFFERS,
        Reason.HOST_LOST,
        Reason.ALLOCATION_STUCK,
        *NO_TRAFFIC,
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
    brake: str = ""  # Why the pause key or a breaker holds it.
    output: str = ""  # A failing check's. It may hold secrets, so only commands show it, never a log or a page.

    @classmethod
    def on(cls, entry: Entry, verdict: Verdict, reason: Reason, detail: str) -> "Finding":
        return cls(entry.node, entry.id, entry.service, entry.allocation, verdict, reason, detail, entry)

    def held(self, reason: Reason, why: str) -> "Finding":
        detail = f"{why} (else {self.reason}: {self.detail})"
        return replace(self, verdict=Verdict.HOLD, reason=reason, detail=detail, brake=why)

    def ended(self, outcome: Outcome, note: str = "") -> "Finding":
        return replace(self, outcome=outcome, detail=f"{self.detail}; {note}" if note else self.detail)

    @property
    def key(self) -> str:
        return f"{self.node}/{self.id}"

    @property
    def registration(self) -> Mapping[str, Any]:
        return self.entry.registration.whole if self.entry else self.record or {}

    @property
    def leaked(self) -> bool:
        """Whether it is stale, or would be with its kind's switch on. Only `stale` changes an exit code."""
        return self.stale or self.reason is Reason.NOT_ENABLED

    @property
    def stale(self) -> bool:
        """Whether the entry is proven stale and is still there."""
        if self.verdict is Verdict.REMOVE:
            return self.outcome is not Outcome.REMOVED
        return self.reason in {Reason.PAUSED, Reason.BREAKER}

    def as_json(self, *, with_output: bool = False) -> dict[str, Any]:
        document: dict[str, Any] = {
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
        if with_output and self.output:
            document["output"] = self.output
        return document
