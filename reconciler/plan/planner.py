"""Turns an observation into findings, and into the memory for the next pass."""

from collections.abc import Iterator

from reconciler.model.entry import Owner
from reconciler.model.finding import Finding, Kind, Reason, Verdict
from reconciler.model.mode import Mode
from reconciler.model.observation import Observation
from reconciler.model.policy import Policy
from reconciler.plan.brakes import breaker_cause, count_fleet
from reconciler.plan.evidence import Evidence, Pass
from reconciler.plan.judge import Subject, judge
from reconciler.plan.kinds.agent_entries import AgentEntry
from reconciler.plan.kinds.allocation_entries import AllocationEntry
from reconciler.plan.kinds.checks import CatalogCheck
from reconciler.plan.kinds.declared_entries import DeclaredEntry
from reconciler.plan.kinds.nodes import DeadNode
from reconciler.plan.kinds.nomad_records import NomadRecord
from reconciler.plan.kinds.tokens import AllocationToken, NodeToken
from reconciler.plan.marks import markings
from reconciler.plan.memory import remember
from reconciler.plan.result import Plan

SUBJECTS: tuple[type[Subject], ...] = (
    AllocationEntry,
    AgentEntry,
    DeclaredEntry,
    CatalogCheck,
    NomadRecord,
    DeadNode,
    AllocationToken,
    NodeToken,
)


def gather_evidence(observation: Observation, policy: Policy) -> list[Evidence]:
    return Pass(observation, policy).nodes


def plan(observation: Observation, policy: Policy, mode: Mode = Mode()) -> Plan:
    this = Pass(observation, policy, mode)
    fleet = count_fleet(observation, this.nodes)
    breaker = "" if mode.force else breaker_cause(observation, policy, fleet)
    findings, skipped = list(_not_ours(this)), frozenset[Kind]()
    for rules in SUBJECTS:
        if (subjects := rules.subjects(this)) is None:
            skipped |= {rules.kind}
        else:
            findings += [judge(subject, breaker) for subject in subjects]
    memory = remember(this, skipped)
    return Plan(tuple(findings), memory, breaker, this.timers.next_ends, fleet, markings(this.nodes, findings), skipped)


def _not_ours(this: Pass) -> Iterator[Finding]:
    for node in this.observation.nodes:
        for entry in node.entries:
            if entry.owner is Owner.OTHER:
                ghost = "only in the catalog; if it is stale, `remove` clears it"
                detail = ghost if node.only_in_catalog(entry.id) else "not registered by Nomad"
                yield Finding.on(entry, Verdict.KEEP, Reason.NOT_OURS, detail)
