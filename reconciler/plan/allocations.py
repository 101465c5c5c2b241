"""The verdict on an allocation's entry, and the entries that an allocation lacks."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from reconciler.model.allocation import Allocation, AllocationState
from reconciler.model.duration import format_duration
from reconciler.model.entry import ALLOCATION_PREFIX, Entry
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.read import Found
from reconciler.plan.evidence import Evidence
from reconciler.plan.holds import nomad_says, why_it_stays
from reconciler.plan.marks import agents_word
from reconciler.plan.proofs import TIMED, Fact, Facts, nearest_proof


def judge(entry: Entry, allocation: str, evidence: Evidence) -> Finding:
    read = (nomad := evidence.observation.nomad).allocation(allocation)
    if evidence.healthy_from_afar and isinstance(read, Found) and nomad.state_of(allocation) is AllocationState.LIVE:
        # A shortcut for nearly all of a fleet's entries: no proof applies, and nothing hides them.
        return Finding.on(entry, Verdict.KEEP, Reason.ALLOCATION_LIVE, f"allocation {read.value.client_status}")
    facts = facts_of(entry, allocation, evidence)
    if word := agents_word(entry, facts, evidence):
        if word.detail:
            held = Finding.on(entry, Verdict.HOLD, word.reason, f"{nomad_says(allocation, evidence)}, {word.detail}")
            return replace(held, wants_mark=word.wants_mark)
        facts = facts.adding(Fact.MARK_STAYED)
    proof, left = nearest_proof(facts) or (None, 0)
    if proof and not left:
        detail = ", and ".join(filter(None, (nomad_says(allocation, evidence), proof.detail)))
        return Finding.on(entry, Verdict.REMOVE, proof.reason, detail)
    waiting = f"{proof.detail}; {format_duration(ceil(left))} of grace left" if proof else ""
    return Finding.on(entry, *why_it_stays(entry, allocation, facts, waiting, evidence))


def facts_of(entry: Entry, allocation: str, evidence: Evidence) -> Facts:
    """Returns the facts that hold for the entry, and starts or continues their grace periods."""
    node, state = evidence.node, evidence.observation.nomad.state_of(allocation)
    if not evidence.local and state is AllocationState.FINISHED:
        return Facts(frozenset({Fact.FINISHED}), {})
    observed = {
        Fact.HOST_STOPPING: evidence.host_stopping,
        Fact.FINISHED: state is AllocationState.FINISHED,
        Fact.LIVE: state is AllocationState.LIVE and allocation not in evidence.on_purged_nodes,
        Fact.STOPPING: evidence.stopping(allocation),
        Fact.GIVEN_UP: evidence.given_up(allocation),
        Fact.UNDECLARED: evidence.undeclared(entry.id, allocation),
        Fact.TASK_ENDED: state is AllocationState.LIVE and evidence.task_ended(entry, allocation),
        Fact.AGENT_LACKS: node.agent_lacks(entry.id),
        Fact.CLIENT_LACKS: evidence.client_has(allocation) == Found(False),
    }
    facts = frozenset(fact for fact, holds in observed.items() if holds)
    if allocation in evidence.in_doubt:
        on_client = evidence.client_has(allocation) not in (None, Found(False))
        facts |= evidence.host.facts(entry, allocation, on_client=on_client, before_nomad=evidence.before_nomad)
    left = {fact: evidence.timers.left(f"{fact.name}/{node.name}/{allocation}") for fact in facts & TIMED}
    if evidence.dead_in is None or evidence.ready_clients or evidence.client_answers:  # Only an agent may have died.
        return Facts(facts, left)
    if not (evidence.ours or allocation in evidence.on_purged_nodes):  # A purge takes the link with it.
        return Facts(facts, left)
    return Facts(facts | {Fact.HOST_GONE}, left | {Fact.HOST_GONE: evidence.dead_in})


def expected(evidence: Evidence) -> Iterator[tuple[str, str, Allocation]]:
    """Yields ID, name and allocation of each service that should be registered by now, but is not on the agent."""
    if evidence.host.no_client or evidence.host.client_refuses:
        return  # What the servers call running is only the client's last word.
    present = evidence.on_agent
    for allocation_id, desired in evidence.desired.items():
        if (allocation := evidence.running(allocation_id)) is None:
            continue
        prefix = ALLOCATION_PREFIX + allocation_id
        running = {name for name, task in allocation.task_states.items() if task.state == "running"}
        for registration in desired.registrations:
            if registration.task is not None and registration.task not in running:
                continue
            # It keeps the name that it got when its task started.
            others = present - registration.names.keys() if registration.pattern != registration.id else ()
            if not any(key.startswith(prefix) and registration in desired.declaring(key) for key in others):
                yield from ((key, name, allocation) for key, name in registration.names.items() if key not in present)


def missing(evidence: Evidence) -> Iterator[Finding]:
    node = evidence.node
    skipped = {entry.id for entry in node.entries} | {difference.id for difference in evidence.observation.unsettled}
    for entry_id, name, allocation in expected(evidence):
        if node.whole and node.agent_lacks(entry_id) and entry_id not in skipped:
            detail = f"job {allocation.job_id} declares it and runs, but Nomad has not registered it; run `doctor`"
            yield Finding(node.name, entry_id, name, allocation.id, Verdict.MISSING, Reason.NOT_REGISTERED, detail)
