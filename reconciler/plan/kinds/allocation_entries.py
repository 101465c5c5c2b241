"""An allocation's entries in Consul, and those that it lacks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from reconciler.model.allocation import Allocation, AllocationState
from reconciler.model.entry import Layer
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.read import Found, Unknown
from reconciler.plan.differences import expected, why_unreachable
from reconciler.plan.evidence import Evidence, Pass
from reconciler.plan.facts import Fact
from reconciler.plan.judge import AT_ONCE, EntrySubject, Facts, Observed, Proof, Stay, Wait, unconfirmed, unread
from reconciler.plan.marks import MARK_STAYED, agents_word

F, R = Fact, Reason
_NOT_ON_CLIENT = {F.CLIENT_LACKS, F.NO_SIGN_OF_LIFE}
PROOFS = (
    Proof(R.HOST_STOPPING, {F.HOST_STOPPING}, AT_ONCE, "the host is going down"),
    Proof(R.ALLOCATION_FINISHED, {F.FINISHED}, AT_ONCE),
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


@dataclass
class AllocationEntry(EntrySubject):
    proofs = PROOFS

    allocation: str

    @classmethod
    def subjects(cls, this: Pass) -> Iterator["AllocationEntry | Finding"]:
        nomad = this.observation.nomad
        for evidence in this.nodes:
            for entry in evidence.node.entries:
                if (key := entry.allocation) is None:
                    continue
                live = evidence.healthy_from_afar and nomad.state_of(key) is AllocationState.LIVE
                if live and isinstance(read := nomad.allocation(key), Found) and this.policy.covers_entry(entry):
                    # A shortcut for nearly all of a fleet's entries: no proof applies, and nothing hides them.
                    yield Finding.on(entry, Verdict.KEEP, R.ALLOCATION_LIVE, f"allocation {read.value.client_status}")
                else:
                    yield cls(this, evidence, entry, key)
            if evidence.local and not evidence.host_stopping:
                yield from _missing(evidence)

    def said(self) -> str:
        read, state = self.this.observation.nomad.allocation(self.allocation), self._state
        if not isinstance(read, Found):
            return "Nomad does not know the allocation" if state is AllocationState.NOT_FOUND else ""
        if self.allocation in self.evidence.on_purged_nodes:
            return f"allocation {read.value.client_status}, on a node that Nomad no longer has"
        if state is AllocationState.LOST:
            untold = f"allocation {read.value.client_status}, though not told to stop"
            return untold if read.value.ended_by_itself else "allocation lost"
        return f"allocation {read.value.client_status}{_since(read.value) if state is AllocationState.FINISHED else ''}"

    def timed_as(self) -> str:
        return self.allocation

    def grace_left(self, proof: Proof, period: float | None = None) -> float:
        host_dead_in = self.evidence.dead_in if F.HOST_GONE in proof.for_the_grace_period else None
        return max(super().grace_left(proof, period), host_dead_in or 0.0)

    def observed(self) -> Observed:
        if not self.evidence.local and self._state is AllocationState.FINISHED:
            return {F.FINISHED: True}
        return {**self._without_marks, F.MARK_STAYED: self._agents_word == MARK_STAYED}

    def why_it_stays(self, facts: Facts, wait: Wait | None) -> Stay:
        evidence, allocation, said = self.evidence, self.allocation, self.said()
        nomad, node = evidence.observation.nomad, evidence.node
        if word := self._agents_word:
            return word._replace(detail=f"{said}, {word.detail}")
        if F.LIVE in facts:
            if wait and F.NO_CLIENT in facts:
                return unconfirmed(f"{said}, but {wait}")
            if unreachable := why_unreachable(self.entry, evidence):
                return unreachable
            note = ""
            if F.UNDECLARED in facts:
                note = "; its job does not declare this service"
            elif node.whole and Layer.CATALOG not in self.entry.layers:
                note = "; the agent has not put it in the catalog"
            return Stay(Verdict.KEEP, R.ALLOCATION_LIVE, said + note)
        if held := unread(nomad.allocation(allocation), nomad.index, nomad.nodes):
            return held
        if not node.whole:
            return unconfirmed(f"{said}, but this node's entries could not all be read")
        if F.GIVEN_UP not in facts:
            unlinked = f"{said}, and no client of this region runs on Consul node {node.name}"
            fix = "point the reconciler at this host's own Nomad cluster, or set own_all_nodes if there is only one"
            if evidence.local:
                return Stay(Verdict.HOLD, R.NODE_UNLINKED, f"{unlinked}; {fix}")
            return Stay(Verdict.KEEP, R.OTHER_CLUSTER, unlinked)
        if wait:
            return unconfirmed(f"{said}, and {wait}")
        has, sign = evidence.client_has(allocation), evidence.host.sign_of_life(allocation)
        if isinstance(sign, Found) and sign.value:
            return Stay(Verdict.HOLD, R.STILL_SERVING, f"{said}, but {sign.value}")
        if has == Found(True):
            return Stay(Verdict.HOLD, R.STILL_SERVING, f"{said}, but the Nomad client still has it")
        if evidence.dead_in is not None and evidence.client_answers:
            return unconfirmed(f"{said}, but its Nomad client answers, and may still run it")
        host = (
            (evidence.observation.host.ports, evidence.host.processes.none_runs(allocation)) if evidence.local else ()
        )
        doubt = next((str(r) for r in (sign, *host, has) if isinstance(r, Unknown)), None)
        hint = "" if evidence.local else "; node scope there can tell more"
        unseen = f"nothing shows that its tasks have stopped{hint}"
        return unconfirmed(f"{said}, but {doubt or unseen}")

    @property
    def _state(self) -> AllocationState:
        return self.this.observation.nomad.state_of(self.allocation)

    @cached_property
    def _without_marks(self) -> Observed:
        evidence, entry, allocation, state = self.evidence, self.entry, self.allocation, self._state
        purged, client_has = allocation in evidence.on_purged_nodes, evidence.client_has(allocation)
        observed: dict[Fact, object] = {
            F.HOST_STOPPING: evidence.host_stopping,
            F.FINISHED: state is AllocationState.FINISHED,
            F.LIVE: state is AllocationState.LIVE and not purged,
            F.STOPPING: evidence.stopping(allocation),
            F.GIVEN_UP: evidence.given_up(allocation),
            F.UNDECLARED: evidence.undeclared(entry.id, allocation),
            F.TASK_ENDED: state is AllocationState.LIVE and evidence.task_ended(entry, allocation),
            F.AGENT_LACKS: evidence.node.agent_lacks(entry.id),
            F.CLIENT_LACKS: client_has == Found(False),
            # A purge takes the link with it.
            F.HOST_GONE: evidence.host_gone and not evidence.ready_clients and (evidence.ours or purged),
        }
        if allocation in evidence.in_doubt:
            on_client, before_nomad = client_has not in (None, Found(False)), self.this.mode.before_nomad
            observed |= evidence.host.facts(entry, allocation, on_client=on_client, before_nomad=before_nomad)
        return observed

    @cached_property
    def _agents_word(self) -> Stay | None:
        """None unless a proof needs it. The entry is marked only when all else in that proof holds."""
        facts = {F.MARK_STAYED, *(fact for fact, holds in self._without_marks.items() if holds)}
        wait = None if self.evidence.local else self.nearest_proof(facts)
        if wait is None or F.MARK_STAYED not in wait.proof.now:
            return None
        word = agents_word(self.entry, self.evidence)  # Its timers run during the grace period too.
        return unconfirmed(f"and {wait}") if wait.left else word


def _missing(evidence: Evidence) -> Iterator[Finding]:
    node = evidence.node
    skipped = {entry.id for entry in node.entries} | {difference.id for difference in evidence.observation.unsettled}
    for entry_id, name, allocation in expected(evidence):
        lacking = node.whole and node.agent_lacks(entry_id) and entry_id not in skipped
        if lacking and evidence.policy.covers(node.name, name):
            detail = f"job {allocation.job_id} declares it and runs, but Nomad has not registered it; run `doctor`"
            yield Finding(node.name, entry_id, name, allocation.id, Verdict.MISSING, R.NOT_REGISTERED, detail)


def _since(allocation: Allocation) -> str:
    last = max((task.finished_at or "" for task in allocation.task_states.values()), default="")
    return f" since {last[:19].replace('T', ' ')} UTC" if last.endswith("Z") and not last.startswith("0001") else ""
