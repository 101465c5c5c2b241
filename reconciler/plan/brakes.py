"""What stops a removal that has a proof: the pause key, the breaker, and an entry that keeps returning."""

from collections.abc import Sequence
from dataclasses import replace

from reconciler.model.allocation import AllocationState
from reconciler.model.finding import PUT_BACK_BY_AGENTS, Finding, Outcome, Reason, Verdict
from reconciler.model.mode import FleetCount
from reconciler.model.observation import PAUSE_KEY, Observation
from reconciler.model.policy import Policy, Scope
from reconciler.model.read import Absent, Fault, Found, Unknown
from reconciler.plan.evidence import Evidence, Pass

WINDOW = 600.0  # How long a removal counts towards `returned` and the breaker.
TRIES = 3
_TEARDOWN_TIME = 60.0  # A client that has just started registers entries again while it ends their allocations.
# These reasons apply only because Nomad reports the allocation as lost, or does not know it.
HELD_BY_BREAKER = {
    Reason.CATALOG_GHOST,
    Reason.ALLOCATION_FORGOTTEN,
    Reason.ALLOCATION_QUIET,
    Reason.HOST_DEAD,
    Reason.NODE_DEAD,
}


def brake(finding: Finding, this: Pass, breaker: str) -> Finding:
    observation, policy, link = this.observation, this.policy, this.links.get(finding.node)
    if finding.wants_mark and (cause := breaker or _paused(observation)):
        return replace(finding, wants_mark=False, detail=f"{finding.detail}; nothing is marked now: {cause}")
    if finding.verdict is not Verdict.REMOVE:
        return finding
    # At boot and at shutdown Consul's servers are often out of reach, and the host's own evidence is enough.
    hook = finding.reason in {Reason.HOST_STOPPING, Reason.HOST_REBOOTED}
    if (cause := _paused(observation)) and not (hook and isinstance(observation.pause, Unknown)):
        return finding.held(Reason.PAUSED, cause)
    if breaker and finding.reason in HELD_BY_BREAKER:
        return finding.held(Reason.BREAKER, breaker)
    if finding.kind not in PUT_BACK_BY_AGENTS:
        return finding
    uptimes = [observation.clock - client.status_updated_at - _TEARDOWN_TIME for client in (link.ready if link else ())]
    removed = observation.memory.removals.get(finding.key, ())
    tries = sum(observation.now - at < min([WINDOW, *uptimes]) for at in removed)
    if tries >= TRIES and finding.reason is not Reason.HOST_STOPPING:
        return finding.ended(Outcome.RETURNED, f"it came back {tries} times; {_likely_cause(finding, policy)}")
    lasts = finding.reason in {Reason.HOST_DEAD, Reason.ALLOCATION_FORGOTTEN}
    if finding.entry and policy.scope is Scope.CLUSTER and not lasts:
        # With no mark, cluster scope cannot tell a ghost from an entry that its agent will put back.
        caveat = f"its removal may not last: if the Consul agent on {finding.node} holds it, run node scope there"
        return Finding.on(finding.entry, finding.verdict, finding.reason, f"{finding.detail}; {caveat}")
    return finding


def _paused(observation: Observation) -> str:
    if isinstance(pause := observation.pause, Found):
        return f"delete the key {PAUSE_KEY} to resume"
    unread = isinstance(pause, Unknown) and pause.fault is not Fault.DENIED
    return f"the key {PAUSE_KEY} could not be read" if unread else ""


def _likely_cause(finding: Finding, policy: Policy) -> str:
    if policy.scope is Scope.CLUSTER:
        return f"the Consul agent on {finding.node} still holds it: run node scope there"
    if finding.allocation:
        return f"the Nomad client on {finding.node} probably registers it again: restart that Nomad client"
    return f"something on {finding.node} registers it again: find and stop it"


def index_behind(observation: Observation) -> int | None:
    """Returns Nomad's index if it is below the highest one seen, as after a restore."""
    nomad = observation.nomad
    if not isinstance(nomad.index, Found):
        return None
    reads = map(nomad.allocation, nomad.uncertain)
    lowest = min([nomad.index.value, *(read.index for read in reads if isinstance(read, Absent))])
    return lowest if lowest < observation.memory.highest_index else None


def count_fleet(observation: Observation, nodes: Sequence[Evidence]) -> FleetCount:
    """Counts the nodes of this pass, and the others as they were last judged."""
    others = observation.others or FleetCount()
    return FleetCount(
        others.nodes.union(evidence.node.name for evidence in nodes),
        others.linked.union(e.node.name for e in nodes if e.linked and e.node.whole),
        others.stale.union(e.node.name for e in nodes if not e.local and _looks_stale(e)),
    )


def breaker_cause(observation: Observation, policy: Policy, fleet: FleetCount) -> str:
    """Returns why the breaker is open, or "" if it is closed."""
    fix = policy.how_to_force
    if (index := index_behind(observation)) is not None:
        return f"Nomad's index went back from {observation.memory.highest_index} to {index}, as after a restore; {fix}"
    if policy.scope is Scope.NODE:
        return ""
    # Hosts that fail together are noticed one by one, so those still in grace and those just cleaned count too.
    cleaned = {node for node, at in observation.memory.cleaned.items() if observation.now - at < WINDOW}
    # A cleaned node that has since left the catalog, as by pruning, still counts on both sides.
    return too_many_stale(len(fleet.stale | cleaned), len(fleet.linked) + len(cleaned - fleet.nodes), "nodes", policy)


def too_many_stale(stale: int, total: int, what: str, policy: Policy) -> str:
    if stale > policy.breaker_nodes and stale * 100 > policy.breaker_percent * total:
        return f"{stale} of {total} {what} look stale at once, as in a partition; {policy.how_to_force}"
    return ""


def _looks_stale(evidence: Evidence) -> bool:
    """Whether the node counts towards the breaker. An unread node counts, so that a failed read cannot close it."""
    node, nomad = evidence.node, evidence.observation.nomad
    if not node.whole:
        return True
    # A hidden allocation may be a lost one, and that is removed only where an earlier client has been replaced.
    replaced = evidence.link is not None and len(evidence.link.ready) < len(evidence.link.clients)
    dead = evidence.dead_in is not None
    for entry in node.entries:
        counts = dead and entry.id.startswith("_nomad-")
        if entry.allocation in nomad.uncertain and evidence.ready_clients:
            read = nomad.allocation(entry.allocation)
            hidden = isinstance(read, Unknown) and read.fault is Fault.DENIED
            counts = counts or replaced or not (hidden or nomad.state_of(entry.allocation) is AllocationState.LOST)
        if counts and evidence.policy.covers(node.name, entry.service):
            return True
    return False
