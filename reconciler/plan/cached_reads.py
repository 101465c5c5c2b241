"""The rule for cached reads: a plan that they led to anything but `keep` is made again without them."""

from dataclasses import replace

from reconciler.model.finding import Kind, Reason, Verdict
from reconciler.model.mode import Focus
from reconciler.model.observation import Observation
from reconciler.model.policy import Scope
from reconciler.plan.result import Plan


def needs_fresh_reads(focus: Focus, observation: Observation, planned: Plan, scope: Scope) -> Focus | None:
    """Returns the focus without the cached reads that the plan may rest on, or None if it rests on none."""
    if observation.without_nomad:
        return None
    # A finished allocation is never cached, and nor is its node where the proof needs that.
    findings = [
        finding
        for finding in planned.findings
        if finding.verdict is not Verdict.KEEP
        and finding.kind is Kind.SERVICE
        and finding.reason is not Reason.ALLOCATION_FINISHED
        and finding.id.startswith("_nomad-")
    ]
    doubted = {finding.allocation for finding in findings if finding.allocation}
    # The node's other allocations count too: a port that one of them has is no sign of life.
    nodes = {finding.node for finding in findings if finding.verdict is not Verdict.MISSING}
    if nodes and scope is Scope.NODE:
        doubted.update(observation.nomad.allocations)
    doubted.update(key for node in observation.nodes if node.name in nodes for key in node.allocations)
    cached = focus.cached(doubted)
    # Only a list of all Nomad's nodes shows that a host has no other client. That is worth it only for a removal.
    dead = [finding for finding in planned.findings if finding.kind is Kind.NODE]
    clients = None if any(finding.verdict is Verdict.REMOVE for finding in (*findings, *dead)) else focus.clients
    if not cached and clients is focus.clients:
        return None
    return replace(focus, outdated=focus.outdated.union(cached), clients=clients)
