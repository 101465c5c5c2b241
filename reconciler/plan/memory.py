"""What to remember of a pass. A failed read leaves the memory that depends on it as it was."""

from collections.abc import Sequence, Set
from dataclasses import replace

from reconciler.model.allocation import AllocationState
from reconciler.model.finding import PUT_BACK_BY_AGENTS, Finding, Kind, Outcome
from reconciler.model.memory import Memory, place_of
from reconciler.model.mode import Mode
from reconciler.model.read import Found
from reconciler.plan.brakes import HELD_BY_BREAKER, WINDOW
from reconciler.plan.evidence import Evidence, Pass
from reconciler.plan.kinds.tokens import hosts_of_logins
from reconciler.plan.links import own_servers


def remember(this: Pass, skipped: Set[Kind]) -> Memory:
    observation, mode, nodes = this.observation, this.mode, this.nodes
    memory, nomad, now = observation.memory, observation.nomad, observation.now
    entries = (entry for evidence in nodes if memory.removals for entry in evidence.node.entries)
    live = {e.key for e in entries if e.allocation and nomad.state_of(e.allocation) is AllocationState.LIVE}
    recent = {key: tuple(at for at in times if now - at < WINDOW) for key, times in memory.removals.items()}
    # What a pass did not judge stays as it was.
    unjudged = observation.others.nodes if observation.others else frozenset()
    places = {key: place_of(key) for key in memory.timers}
    untouched = {key: memory.timers[key] for key, (kind, node) in places.items() if kind in skipped or node in unjudged}
    memory = replace(
        memory,
        timers=untouched | this.timers.running,
        cleaned={node: at for node, at in memory.cleaned.items() if now - at < WINDOW and not mode.force},
        removals={key: times for key, times in recent.items() if times and key not in live},
    )
    if observation.tokens:
        memory = replace(memory, token_nodes=hosts_of_logins(observation))
    if isinstance(nomad.index, Found):
        highest = nomad.index.value if mode.force else max(nomad.index.value, memory.highest_index)
        memory = replace(memory, highest_index=highest)
    if isinstance(nomad.nodes, Found) and nodes:
        links = {e.node.name: e.link.addresses for e in nodes if e.link}
        servers = {e.node.name: own for e in nodes if (own := own_servers(observation, e.node))}
        # A node without entries contradicts nothing: it may have just left, or ACLs may hide them from the token.
        kept = {e.node.name for e in nodes if not e.node.whole or not e.node.entries} | unjudged
        links = {name: known for name, known in memory.links.items() if name in kept} | links
        servers |= {name: known for name, known in memory.servers.items() if name in kept}
        memory = replace(memory, links=links, servers=servers)
    return _remember_host(memory, nodes[0]) if nodes and nodes[0].local else memory


def _remember_host(memory: Memory, evidence: Evidence) -> Memory:
    node, host, processes = evidence.node, evidence.host, evidence.host.processes
    listens = host.serves_at(host.clients) == Found(True)
    if memory.client_boot and listens:
        memory = replace(memory, client_boot=memory.boot)
    allocations = frozenset(node.allocations if node.whole else node.allocations | memory.placed.keys())
    seen = {key: memory.processes[key] for key in allocations & memory.processes.keys()}
    seen |= {key: processes.first_of_each_task(key) for key in allocations if processes.all_seen(key)}
    placed = {key: known for key in allocations if (known := processes.placed(key))}
    memory = replace(memory, placed=placed, processes=seen)
    if listens and processes.table:
        memory = replace(memory, client_commands=processes.client_commands(allocations))
    if not node.whole:
        return memory
    if isinstance(clients := evidence.observation.nomad.nodes, Found):
        memory = replace(memory, nomad_nodes=frozenset(clients.value))
    if client := next(filter(host.runs, evidence.ready_clients.values()), None):
        return replace(memory, client_boot=memory.boot, client_address=client.http_addr, recorded=allocations)
    return memory


def remember_removals(memory: Memory, findings: Sequence[Finding], mode: Mode, now: float) -> Memory:
    removals, cleaned = dict(memory.removals), dict(memory.cleaned)
    for finding in findings:
        if finding.outcome is Outcome.REMOVED and finding.kind in PUT_BACK_BY_AGENTS:
            if finding.allocation or finding.id.startswith("_nomad-"):  # A declared task stops and starts at will.
                removals[finding.key] = (*removals.get(finding.key, ()), now)
            if finding.reason in HELD_BY_BREAKER and not mode.force:
                cleaned[finding.node] = now
    # An entry that is back after its removal was registered in this boot.
    failed = {f.allocation for f in findings if f.outcome is Outcome.FAILED and f.kind in PUT_BACK_BY_AGENTS}
    gone = {f.allocation for f in findings if f.outcome is Outcome.REMOVED and f.entry} - failed
    return replace(memory, removals=removals, cleaned=cleaned, recorded=memory.recorded - gone)


def keep_breaker_reset(memory: Memory, before: Memory, latest: Memory) -> Memory:
    """Keeps a reset that `sync --force` saved during this pass. It wakes the daemon, which must not undo it."""
    was_reset = (before.cleaned and not latest.cleaned) or latest.highest_index < before.highest_index
    if latest.highest_index and was_reset:
        return replace(memory, highest_index=latest.highest_index, cleaned=latest.cleaned)
    return memory
