"""What to remember of a pass. A failed read leaves the memory that depends on it as it was."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import replace

from reconciler.core.allocation import IN_DOUBT, Standing
from reconciler.core.brakes import CIRCUMSTANTIAL, WINDOW, index_behind
from reconciler.core.finding import Finding, Outcome
from reconciler.core.memory import Memory, Timers
from reconciler.core.observation import Observation
from reconciler.core.policy import Policy, Scope
from reconciler.core.read import Found
from reconciler.core.verdicts.evidence import Evidence

_NEWEST = 1000  # A restore that loses more allocations than this trips the breaker by its count of nodes.


def vanished_allocations(observation: Observation, policy: Policy) -> frozenset[str]:
    """Those that a restore may have taken. The index alone shows one only until Nomad's next write."""
    if policy.force:
        return frozenset()
    memory, nomad = observation.memory, observation.nomad
    behind = index_behind(observation) is not None
    lately_live = _lately_live(observation, policy)
    vanished = {
        key
        for key in nomad.unsettled
        if nomad.standing(key) is Standing.NOT_FOUND and (behind or key in lately_live or key in memory.vanished)
    }
    if not all(node.whole for node in observation.nodes):
        return memory.vanished | vanished
    present = {entry.allocation for node in observation.nodes for entry in node.entries} if memory.vanished else set()
    return frozenset(vanished | {k for k in memory.vanished if k in present and nomad.standing(k) is Standing.UNKNOWN})


def _lately_live(observation: Observation, policy: Policy) -> set[str | None]:
    """Live in a daemon's last pass, or begun since: either way too young for garbage collection."""
    memory = observation.memory
    if policy.scope is Scope.NODE:  # The host has witnesses of its own, so only what this daemon saw itself counts.
        return set(memory.newest_live) if policy.continuous else set()
    if not memory.newest_live_at or observation.now - memory.newest_live_at >= WINDOW:
        return set()
    begun = (e.allocation for node in observation.nodes for e in node.entries if e.create_index > memory.newest_entry)
    return {*memory.newest_live, *begun}


def remember(observation: Observation, policy: Policy, nodes: Sequence[Evidence], timers: Timers) -> Memory:
    memory, nomad, now = observation.memory, observation.nomad, observation.now
    live = {entry.key for e in nodes if memory.removals for entry in e.node.entries if _is_live(entry.allocation, e)}
    memory = replace(
        memory,
        timers=timers.running,
        vanished=nodes[0].vanished if nodes else memory.vanished,
        cleaned={node: at for node, at in memory.cleaned.items() if now - at < WINDOW and not policy.force},
        removals={
            key: recent
            for key, times in memory.removals.items()
            if key not in live and (recent := tuple(at for at in times if now - at < WINDOW))
        },
    )
    if isinstance(nomad.index, Found):
        highest = nomad.index.value if policy.force else max(nomad.index.value, memory.highest_index)
        memory = replace(memory, highest_index=highest)
    if isinstance(nomad.nodes, Found) and nodes:
        links = {e.node.name: e.link.addresses for e in nodes if e.link}
        # A node without entries contradicts nothing: it may have just left, or the token may be blind to them.
        kept = {e.node.name for e in nodes if not e.node.whole or not e.node.entries}
        memory = replace(memory, links={name: a for name, a in memory.links.items() if name in kept} | links)
    if policy.continuous and isinstance(nomad.index, Found):
        memory = _newest_live(memory, observation, policy)
    if policy.scope is Scope.NODE:
        return _of_the_host(memory, nodes[0]) if nodes else memory
    return replace(memory, survivors=_lost_on_live_hosts(observation))


def _is_live(allocation: str | None, evidence: Evidence) -> bool:
    return allocation is not None and evidence.observation.nomad.standing(allocation) is Standing.LIVE


def _of_the_host(memory: Memory, evidence: Evidence) -> Memory:
    node, serving = evidence.node, evidence.serving
    if memory.client_boot and (serving.any_client_up or serving.registered_again):
        memory = replace(memory, client_boot=memory.boot)
    if serving.client_refuses:  # Without its client an allocation is lost and collected unseen.
        memory = replace(memory, newest_live=frozenset())
    if not node.whole:
        return memory
    allocations = frozenset(entry.allocation for entry in node.entries if entry.allocation)
    had_sockets = frozenset(a for a in allocations if a in memory.had_sockets or serving.has_socket(a))
    given_up = {a for a in allocations if evidence.observation.nomad.standing(a) in IN_DOUBT}
    survivors = (memory.survivors & allocations) | frozenset(filter(serving.has_socket, given_up))
    memory = replace(memory, had_sockets=had_sockets, survivors=survivors)
    if address := serving.client_address:
        return replace(memory, client_boot=memory.boot, client_address=str(address), recorded=allocations)
    return memory


def _lost_on_live_hosts(observation: Observation) -> frozenset[str]:
    """Their client was cut off or killed, which stops no task. Each stays for as long as it has an entry there."""
    nomad, known = observation.nomad, observation.memory.survivors
    lost = known | {key for key in nomad.unsettled if nomad.standing(key) is Standing.LOST}
    alive = [node for node in observation.nodes if lost and node.dead_since is None]
    seen = frozenset(entry.allocation for node in alive for entry in node.entries if entry.allocation in lost)
    return seen if observation.nodes and all(node.whole for node in observation.nodes) else seen | known


def _newest_live(memory: Memory, observation: Observation, policy: Policy) -> Memory:
    nomad = observation.nomad
    wanted = (
        (read.value.create_index, key)
        for key, read in nomad.allocations.items()
        if isinstance(read, Found) and read.value.desired_status == "run" and nomad.standing(key) is Standing.LIVE
    )
    watched = _lately_live(observation, policy)
    newest = frozenset(key for _, key in heapq.nlargest(_NEWEST, wanted))
    if policy.scope is Scope.NODE:
        # One that vanishes while it is pending has no entry yet, and its client may start it all the same.
        unaccounted = {key for key in watched if key and not isinstance(nomad.allocation(key), Found)}
        return replace(memory, newest_live=newest | unaccounted)
    newest |= {key for key in nomad.allocations if key in watched and nomad.standing(key) is Standing.UNKNOWN}
    entries = [entry for node in observation.nodes for entry in node.entries]
    whole = all(node.whole for node in observation.nodes)
    newest_entry = max((e.create_index for e in entries if whole), default=memory.newest_entry)
    return replace(memory, newest_live=newest, newest_live_at=observation.now, newest_entry=newest_entry)


def remember_removals(memory: Memory, findings: Iterable[Finding], policy: Policy, now: float) -> Memory:
    removals, cleaned = dict(memory.removals), dict(memory.cleaned)
    for finding in findings:
        if finding.outcome is Outcome.REMOVED and finding.entry:
            if finding.allocation or finding.id.startswith("_nomad-"):  # A declared task stops and starts at will.
                removals[finding.entry.key] = (*removals.get(finding.entry.key, ()), now)
            if finding.reason in CIRCUMSTANTIAL and not policy.force:
                cleaned[finding.node] = now
    return replace(memory, removals=removals, cleaned=cleaned)


def keep_a_reset(memory: Memory, before: Memory, latest: Memory) -> Memory:
    """`sync --force` wakes the daemon, whose pass must not save the breaker as it was before."""
    names = ("highest_index", "cleaned", "vanished")
    emptied = (before.cleaned and not latest.cleaned) or (before.vanished and not latest.vanished)
    if latest.highest_index and (emptied or latest.highest_index < before.highest_index):
        return replace(memory, **{name: getattr(latest, name) for name in names})
    return memory
