"""Turns an observation into one finding per entry, and into the memory for the next pass."""

from collections.abc import Iterator
from dataclasses import replace

from reconciler.model.entry import Entry, Owner
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.memory import Timers
from reconciler.model.mode import Mode
from reconciler.model.observation import Observation
from reconciler.model.policy import Policy, Scope
from reconciler.plan import allocations, declared_jobs, nomad_agents
from reconciler.plan.brakes import brake, breaker_cause, count_fleet
from reconciler.plan.evidence import Evidence
from reconciler.plan.leftovers.checks import judge_checks
from reconciler.plan.leftovers.dead_nodes import judge_nodes
from reconciler.plan.leftovers.registry import judge_registry
from reconciler.plan.leftovers.tokens import judge_tokens
from reconciler.plan.links import find_links
from reconciler.plan.marks import markings
from reconciler.plan.memory import remember
from reconciler.plan.result import Plan


def gather_evidence(
    observation: Observation, policy: Policy, mode: Mode = Mode(), timers: Timers | None = None
) -> list[Evidence]:
    links = find_links(observation)
    timers = timers or Timers(observation.memory.timers, observation.now, policy.grace)
    stopping = mode.host_stopping and policy.scope is Scope.NODE
    return [
        Evidence(observation, policy, node, links.get(node.name), timers, stopping, mode.before_nomad)
        for node in observation.nodes
    ]


def plan(observation: Observation, policy: Policy, mode: Mode = Mode()) -> Plan:
    timers = Timers(observation.memory.timers, observation.now, policy.grace)
    nodes = gather_evidence(observation, policy, mode, timers)
    fleet = count_fleet(observation, nodes)
    breaker = "" if mode.force else breaker_cause(observation, policy, fleet)
    findings = tuple(brake(f, observation, policy, breaker, node.link) for node in nodes for f in _findings(node))
    leftovers = tuple(brake(f, observation, policy, breaker, node.link) for node in nodes for f in judge_checks(node))
    memory = remember(observation, mode, nodes, timers)
    planned = Plan(findings, memory, breaker, timers.next_ends, fleet, leftovers=leftovers)
    planned = replace(planned, markings=markings(nodes, findings))
    planned = judge_registry(observation, policy, planned, mode)
    return judge_tokens(observation, policy, judge_nodes(observation, policy, nodes, planned))


def _findings(evidence: Evidence) -> Iterator[Finding]:
    for entry in evidence.node.entries:
        yield _judge(entry, evidence)
    if evidence.local and not evidence.host_stopping:
        for finding in (*allocations.missing(evidence), *declared_jobs.unregistered(evidence)):
            if evidence.policy.covers(finding.node, finding.service):
                yield finding


def _judge(entry: Entry, evidence: Evidence) -> Finding:
    if entry.owner is Owner.OTHER:
        # Consul's servers put their own `consul` entry straight into the catalog.
        ghost = evidence.node.agent_lacks(entry.id) and entry.id != "consul"
        detail = "only in the catalog; if it is stale, `remove` clears it" if ghost else "not registered by Nomad"
        return Finding.on(entry, Verdict.KEEP, Reason.NOT_OURS, detail)
    if not evidence.policy.covers(entry.node, entry.service, entry.parent_service or entry.service):
        return Finding.on(entry, Verdict.KEEP, Reason.EXCLUDED, "left out by the `include` or `exclude` setting")
    if entry.owner is Owner.NOMAD_AGENT:
        return nomad_agents.judge(entry, evidence)
    if entry.allocation:
        return allocations.judge(entry, entry.allocation, evidence)
    return declared_jobs.judge(entry, evidence)
