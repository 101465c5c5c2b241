"""The entries of declared jobs, which the reconciler registers and removes as a Nomad client would."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from reconciler.model.entry import SIDECAR_SUFFIX, Entry, Layer, Owner
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.observation import Declared, DeclaredService
from reconciler.model.read import Found, FoundOrUnknown, Unknown
from reconciler.plan.differences import why_unreachable
from reconciler.plan.evidence import Evidence, Pass
from reconciler.plan.judge import AT_ONCE, EntrySubject, Facts, Observed, Proof, Stay, Subject, Wait, unconfirmed

_UNDECLARED = "no job file declares it"
_AGENT_LACKS_IT = Stay(Verdict.REGISTER, Reason.NOT_REGISTERED, "its task runs, and the agent lacks it")


class F(Enum):
    HOST_STOPPING = auto()
    TASK_STOPPED = auto()
    NOT_SERVING = auto()
    UNDECLARED = auto()  # This folder registered it, every file was read, and none declares it.
    FOLDER_SETTLED = auto()
    PORTS_CLOSED = auto()  # It has ports on this host, and they refuse.
    HAS_SUCCESSOR = auto()


@dataclass
class DeclaredEntry(EntrySubject):
    proofs = (
        Proof(Reason.HOST_STOPPING, {F.HOST_STOPPING}, AT_ONCE, "the host is going down"),
        Proof(Reason.TASK_STOPPED, {F.TASK_STOPPED, F.NOT_SERVING}, AT_ONCE, "its task is stopped"),
        Proof(Reason.SERVICE_UNDECLARED, {F.UNDECLARED, F.FOLDER_SETTLED, F.PORTS_CLOSED}, AT_ONCE, _UNDECLARED),
        Proof(Reason.SERVICE_UNDECLARED, {F.UNDECLARED, F.FOLDER_SETTLED, F.HAS_SUCCESSOR}, AT_ONCE, _UNDECLARED),
        Proof(Reason.SERVICE_UNDECLARED, {F.FOLDER_SETTLED}, {F.UNDECLARED}, _UNDECLARED),
    )

    family: list[Entry]  # A service and its sidecar. Consul removes a sidecar with its parent.

    @classmethod
    def subjects(cls, this: Pass) -> Iterator[Subject | Finding]:
        for evidence in this.nodes:
            families = defaultdict[str, list[Entry]](list)
            for entry in evidence.node.entries:
                if entry.owner is Owner.DECLARED:
                    families[_parent_id(entry)].append(entry)
            yield from (cls(this, evidence, entry, family) for family in families.values() for entry in family)
            if evidence.local and not evidence.host_stopping:
                yield from _unregistered(evidence)

    def observed(self) -> Observed:
        declared, entry, host = self.this.observation.declared, self.entry, self.this.observation.host
        if self.evidence.host_stopping:
            return {F.HOST_STOPPING: True}
        if declared is None:
            return {}
        not_serving = self._serves(declared) == Found(False)
        if service := declared.services.get(entry.id):
            return {F.TASK_STOPPED: service.running == Found(False), F.NOT_SERVING: not_serving}
        ports_here = all(e.address.port and e.address.host in host.reachable for e in self._going_with_it(declared))
        return {
            F.UNDECLARED: entry.id not in declared.foreign and (declared.whole or not declared.errors),
            F.FOLDER_SETTLED: declared.whole,
            F.PORTS_CLOSED: not_serving and ports_here,
            F.HAS_SUCCESSOR: len(self.family) == 1 and _has_successor(entry, declared, self.evidence),
        }

    def why_it_stays(self, facts: Facts, wait: Wait | None) -> Stay:
        if (declared := self.this.observation.declared) is None:
            return Stay(Verdict.KEEP, Reason.DECLARED_JOB, "a declared job's entry; this pass has no --jobs")
        if service := declared.services.get(self.entry.id):
            return self._while_declared(service, self._serves(declared))
        if self.entry.id in declared.foreign:
            return unconfirmed("this jobs folder did not register it")
        if F.UNDECLARED not in facts:
            return unconfirmed("the job files could not all be read")
        if wait is None:
            return unconfirmed("the jobs folder has only just changed")
        if self._serves(declared) == Found(True):
            detail = f"{_UNDECLARED}, but its port still serves; it goes in {wait.time_left}"
            return Stay(Verdict.HOLD, Reason.STILL_SERVING, detail)
        return unconfirmed(f"{_UNDECLARED}, but it may serve; it goes in {wait.time_left}")

    def _while_declared(self, service: DeclaredService, serves: FoundOrUnknown[bool]) -> Stay:
        if isinstance(service.running, Unknown):
            return Stay(Verdict.HOLD, Reason.TASK_UNKNOWN, str(service.running))
        if not service.running.value:
            if isinstance(serves, Unknown):
                return unconfirmed(f"its task is stopped, but {serves}")
            return Stay(Verdict.HOLD, Reason.STILL_SERVING, "its task is stopped, but its port still serves")
        if self.evidence.node.agent_lacks(self.entry.id):
            return _AGENT_LACKS_IT
        if service.change:
            return Stay(Verdict.REGISTER, Reason.SERVICE_CHANGED, service.change)
        return why_unreachable(self.entry, self.evidence) or Stay(Verdict.KEEP, Reason.TASK_RUNNING, "its task runs")

    def _serves(self, declared: Declared) -> FoundOrUnknown[bool]:
        return self.evidence.host.serves_at(entry.address for entry in self._going_with_it(declared))

    def _going_with_it(self, declared: Declared) -> list[Entry]:
        """A declared sidecar stays for as long as its parent does. Those that are undeclared share a verdict."""
        if self.entry.id in declared.services:
            return [entry for entry in self.family if entry.id in {self.entry.id, _parent_id(self.entry)}]
        return [entry for entry in self.family if entry.id not in declared.services]


def _has_successor(entry: Entry, declared: Declared, evidence: Evidence) -> bool:
    """Whether a healthy declared entry answers every look-up that this one does, as after its job was renamed."""
    failing = evidence.node.failing
    return failing is not None and any(
        (other.service, other.address) == (entry.service, entry.address)
        and other.id in declared.services
        and declared.services[other.id].running == Found(True)
        and other.id not in failing
        and set(other.layers) == set(Layer)
        and _tags(entry) <= _tags(other)
        for other in evidence.node.entries
    )


def _tags(entry: Entry) -> set[str]:
    return set(entry.registration.tags)


def _parent_id(entry: Entry) -> str:
    """Its own ID, unless it is a sidecar."""
    return entry.id if entry.parent_service is None else entry.id.removesuffix(SIDECAR_SUFFIX)


def _unregistered(evidence: Evidence) -> Iterator[Finding]:
    node, declared = evidence.node, evidence.observation.declared
    present = {entry.id for entry in node.entries}
    for entry_id, service in declared.services.items() if declared else ():
        if entry_id in present or not node.agent_lacks(entry_id) or not evidence.policy.covers(node.name, service.name):
            continue
        if isinstance(service.running, Unknown):
            detail = str(service.running)
            yield Finding(node.name, entry_id, service.name, None, Verdict.HOLD, Reason.TASK_UNKNOWN, detail)
        elif service.running.value:
            verdict, reason, detail, _ = _AGENT_LACKS_IT
            yield Finding(node.name, entry_id, service.name, None, verdict, reason, detail)
