"""The facts, and the table of proofs. An allocation's entry is removed only if one row of the table holds."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from reconciler.model.finding import Reason


class Fact(Enum):
    """Stated only if observed, never after a failed read. The names of timed facts are stored in `Memory.timers`."""

    HOST_STOPPING = auto()  # The shutdown hook runs, and systemd says that the host is going down.
    # Nomad's leader.
    FINISHED = auto()
    LIVE = auto()
    STOPPING = auto()  # Live, and told to stop.
    GIVEN_UP = auto()  # Lost, or not found on a linked node.
    UNDECLARED = auto()  # Its job does not declare this service.
    TASK_ENDED = auto()  # The tasks behind this entry are dead.
    # The host's agents.
    AGENT_LACKS = auto()
    MARK_STAYED = auto()  # Cluster scope: the agent has synced with the catalog, and left the entry's mark there.
    CLIENT_LACKS = auto()
    # The host.
    EARLIER_BOOT = auto()  # It had entries here in an earlier boot, and no client was seen in this one.
    NO_CLIENT = auto()  # No process may be this host's Nomad client, and nothing listens at its address.
    NO_SIGN_OF_LIFE = auto()  # None of its processes or ports was found.
    NO_TASK_RUNS = auto()  # The process table would surely show its tasks, and there is no sign of life.
    TASK_DIED = auto()  # The same of the tasks behind this one entry, and they had started.
    NO_TRACE = auto()  # The process table has no executor or mount of it either, and its ports are closed.
    CLOSED_BEFORE_NOMAD = auto()  # In the `startup` hook, its ports and its client's are closed.
    HOST_GONE = auto()  # Consul's gossip does not have it alive, and no Nomad client is ready or answers on it.


class Facts(NamedTuple):
    now: frozenset[Fact]
    grace_left: Mapping[Fact, float]  # For the facts that must last for the grace period.

    def adding(self, fact: Fact) -> "Facts":
        return Facts(self.now | {fact}, self.grace_left)


class Proof(NamedTuple):
    reason: Reason
    now: set[Fact]
    for_the_grace_period: set[Fact]
    detail: str  # Follows what Nomad says of the allocation.


F, R, AT_ONCE = Fact, Reason, set[Fact]()
_NOT_ON_CLIENT = {F.CLIENT_LACKS, F.NO_SIGN_OF_LIFE}
PROOFS = (
    Proof(R.HOST_STOPPING, {F.HOST_STOPPING}, AT_ONCE, "the host is going down"),
    Proof(R.ALLOCATION_FINISHED, {F.FINISHED}, AT_ONCE, ""),
    Proof(R.HOST_REBOOTED, {F.EARLIER_BOOT, F.NO_CLIENT, F.NO_TASK_RUNS}, AT_ONCE, "the host has rebooted"),
    Proof(R.HOST_REBOOTED, {F.EARLIER_BOOT, F.CLOSED_BEFORE_NOMAD}, AT_ONCE, "the host has rebooted"),
    Proof(R.TASK_DEAD, {F.NO_CLIENT, F.TASK_DIED}, AT_ONCE, "its task has died while no Nomad client runs here"),
    Proof(R.TASK_DEAD, {F.NO_TASK_RUNS}, {F.NO_CLIENT}, "neither its tasks nor a Nomad client run here"),
    Proof(R.TASK_STOPPED, {F.TASK_ENDED, F.AGENT_LACKS}, AT_ONCE, "its task has ended, and only the catalog has it"),
    Proof(R.SERVICE_UNDECLARED, {F.LIVE, F.AGENT_LACKS, F.UNDECLARED}, AT_ONCE, "its job no longer declares it"),
    Proof(R.CATALOG_GHOST, {F.GIVEN_UP, F.AGENT_LACKS, F.NO_SIGN_OF_LIFE}, AT_ONCE, "only the catalog has it"),
    Proof(R.ALLOCATION_FORGOTTEN, {F.GIVEN_UP, F.CLIENT_LACKS, F.NO_TRACE}, AT_ONCE, "its host has no trace of it"),
    Proof(R.ALLOCATION_FORGOTTEN, {F.GIVEN_UP, F.CLIENT_LACKS}, {F.NO_TASK_RUNS}, "the Nomad client does not have it"),
    Proof(R.ALLOCATION_FORGOTTEN, {F.GIVEN_UP, F.MARK_STAYED}, _NOT_ON_CLIENT, "the Nomad client does not have it"),
    Proof(R.ALLOCATION_QUIET, {F.GIVEN_UP}, {F.NO_TASK_RUNS}, "none of its tasks runs"),
    Proof(R.ALLOCATION_QUIET, {F.STOPPING, F.AGENT_LACKS}, {F.NO_TASK_RUNS}, "none of its tasks runs"),
    Proof(R.HOST_DEAD, {F.GIVEN_UP}, {F.HOST_GONE, F.NO_SIGN_OF_LIFE}, "its host is not alive in Consul"),
)
TIMED = frozenset(fact for proof in PROOFS for fact in proof.for_the_grace_period)


def nearest_proof(facts: Facts) -> tuple[Proof, float] | None:
    """Returns the first proof that holds, or else the one that will hold soonest, and the grace that is left."""
    possible = [proof for proof in PROOFS if proof.now <= facts.now and proof.for_the_grace_period <= facts.now]
    waits = [max((facts.grace_left[fact] for fact in proof.for_the_grace_period), default=0.0) for proof in possible]
    return (possible[waits.index(min(waits))], min(waits)) if possible else None
