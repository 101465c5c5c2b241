"""The one way to a removal: exclusion, proof, grace period, switch and brake, for every kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum
from math import ceil
from typing import Any, ClassVar, Literal, NamedTuple

from reconciler.model.duration import format_duration
from reconciler.model.entry import Entry
from reconciler.model.finding import ON_NO_NODE, Finding, Kind, Reason, Verdict
from reconciler.model.memory import timer_key
from reconciler.model.read import Fault, Read, Unknown
from reconciler.plan.brakes import brake
from reconciler.plan.evidence import Evidence, Pass

Observed = Mapping[Any, object]  # Whether each fact holds. None does after a failed read.
Facts = Set[Enum]
AT_ONCE: Facts = frozenset()
_LEFT_OUT = "left out by the `include` or `exclude` setting"


class Proof(NamedTuple):
    reason: Reason
    now: Facts
    for_the_grace_period: Facts  # It runs while all of these hold. Their names are stored in `Memory.timers`.
    detail: str = ""


class Wait(NamedTuple):
    """A proof whose facts all hold."""

    proof: Proof
    left: float  # Of its grace period.

    @property
    def time_left(self) -> str:
        return format_duration(ceil(self.left))

    def __str__(self) -> str:
        return f"{self.proof.detail}; {self.time_left} of grace left"


class Identity(NamedTuple):
    node: str  # "" if it is not known.
    id: str
    service: str
    allocation: str | None = None
    record: Mapping[str, Any] | None = None  # What was read of it, for the journal and its remover.
    entry: Entry | None = None


class Stay(NamedTuple):
    verdict: Literal[Verdict.REGISTER, Verdict.MISSING, Verdict.HOLD, Verdict.KEEP]
    reason: Reason
    detail: str
    wants_mark: bool = False


def unconfirmed(detail: str) -> Stay:
    return Stay(Verdict.HOLD, Reason.UNCONFIRMED, detail)


def unread(allocation: Read[object], *lists: Read[object]) -> Stay | None:
    """The hold for the first of Nomad's reads that failed."""
    failure = next((read for read in (allocation, *lists) if isinstance(read, Unknown)), None)
    if failure is None:
        return None
    hidden = failure is allocation and failure.fault is Fault.DENIED
    return Stay(Verdict.HOLD, Reason.ALLOCATION_HIDDEN if hidden else Reason.NOMAD_UNAVAILABLE, str(failure))


@dataclass
class Subject(ABC):
    """One thing that may be removed. A subclass has the rules for its kind."""

    kind: ClassVar[Kind]
    proofs: ClassVar[tuple[Proof, ...]]
    switch: ClassVar[str] = ""  # The setting that allows removal, if it is only on request.

    this: Pass
    own_breaker: str = field(default="", kw_only=True)  # Why its kind's own breaker is open, if it has one.

    @classmethod
    @abstractmethod
    def subjects(cls, this: Pass) -> Iterable["Subject | Finding"] | None:
        """None if this pass did not read them, so that their timers stay. A finding is for what plainly stays."""

    @abstractmethod
    def identity(self) -> Identity: ...

    @abstractmethod
    def observed(self) -> Observed: ...

    @abstractmethod
    def why_it_stays(self, facts: Facts, wait: Wait | None) -> Stay:
        """`wait` is the proof that will hold soonest, if there is one."""

    def finding(self, verdict: Verdict, reason: Reason, detail: str) -> Finding:
        node, key, service, allocation, record, entry = self.identity()
        return Finding(node, key, service, allocation, verdict, reason, detail, entry, kind=self.kind, record=record)

    def names(self) -> tuple[Sequence[str], Sequence[str]]:
        """Its node's names and its services' names, for `include` and `exclude`."""
        who = self.identity()
        services = who.entry.names if who.entry else [who.service]
        return [who.node] if who.node else [], list(filter(None, services))

    def timed_as(self) -> str:
        """Its grace periods start again when this name changes."""
        return self.identity().id

    def said(self) -> str:
        """What is known of it. A proof's detail follows this."""
        return ""

    def grace_left(self, proof: Proof, period: float | None = None) -> float:
        node = "" if self.kind in ON_NO_NODE else self.identity().node
        condition = "+".join(sorted(fact.name for fact in proof.for_the_grace_period))
        return self.this.timers.left(timer_key(self.kind, node, condition, self.timed_as()), period)

    def nearest_proof(self, facts: Facts) -> Wait | None:
        """The first proof that holds, or else the one that will hold soonest. Starts or continues the timers."""
        waits = []
        for proof in self.proofs:
            if proof.for_the_grace_period <= facts:
                left = self.grace_left(proof) if proof.for_the_grace_period else 0.0
                if proof.now <= facts:
                    waits.append(Wait(proof, left))
        return min(waits, key=lambda wait: wait.left, default=None)


@dataclass
class EntrySubject(Subject):
    kind = Kind.SERVICE

    evidence: Evidence
    entry: Entry

    def identity(self) -> Identity:
        return Identity(self.entry.node, self.entry.id, self.entry.service, self.entry.allocation, entry=self.entry)


def judge(subject: Subject | Finding, breaker: str) -> Finding:
    if isinstance(subject, Finding):
        assert subject.verdict is not Verdict.REMOVE, "only a proof removes"
        return subject
    this, (nodes, services) = subject.this, subject.names()
    if not this.policy.covers_all_of(nodes, services):
        why = _LEFT_OUT if nodes else f"{_LEFT_OUT}, or on a node that is not known and so may be"
        return subject.finding(Verdict.KEEP, Reason.EXCLUDED, "; ".join(filter(None, (subject.said(), why))))
    facts = {fact for fact, holds in subject.observed().items() if holds}
    wait = subject.nearest_proof(facts)
    if wait is None or wait.left:
        stay = subject.why_it_stays(facts, wait)
        finding = subject.finding(stay.verdict, stay.reason, stay.detail)
        if stay.wants_mark:
            finding = replace(finding, wants_mark=True)
    else:
        detail = ", and ".join(filter(None, (subject.said(), wait.proof.detail)))
        if subject.switch and not getattr(this.policy, subject.switch):
            flag = "--" + subject.switch.replace("_", "-")
            return subject.finding(Verdict.HOLD, Reason.NOT_ENABLED, f"{detail}; {flag} removes it")
        finding = subject.finding(Verdict.REMOVE, wait.proof.reason, detail)
    return brake(finding, this, breaker or subject.own_breaker)
