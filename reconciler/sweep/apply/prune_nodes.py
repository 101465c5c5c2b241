"""Takes dead nodes out of the catalog and the member list, and verifies that they are gone."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from reconciler.clients.api import segment
from reconciler.clients.consul import NODE_WRITE, OPERATOR_WRITE, Consul
from reconciler.clients.http.transport import Response
from reconciler.model.finding import Finding
from reconciler.model.mode import HeldLock
from reconciler.model.read import Absent, Fault, Found, Read, Unknown
from reconciler.plan.result import Removal
from reconciler.state.journal import Journal
from reconciler.sweep.apply.outcomes import finish
from reconciler.sweep.apply.transactions import lock_guard
from reconciler.sweep.progress import Progress

_CHANGED = Unknown(Fault.BAD_ANSWER, "the node has changed meanwhile", "the next pass checks it again")
_STILL_THERE = Unknown(Fault.BAD_ANSWER, "the catalog still has it", "the next pass checks it again")


async def prune_nodes(
    consul: Consul, journal: Journal, removals: Sequence[Removal], held_lock: HeldLock | None, progress: Progress
) -> list[Finding]:
    """Returns the findings with their outcomes."""
    dead = {removal.finding.node: removal for removal in removals}
    journal.begin([removal.finding for removal in removals])
    ends = await progress.for_each("Pruning nodes", dead, lambda name: _prune(consul, dead[name], held_lock))
    tried = ((dead[name].finding, end) if isinstance(end, Unknown) else (end, None) for name, end in ends.items())
    return finish(journal, tried, "node pruned")


async def _prune(consul: Consul, removal: Removal, held_lock: HeldLock | None) -> Finding | Unknown:
    name = removal.finding.node
    # Asked first: no pass would see a member again that has left only the catalog.
    rights = await consul.allowed([("node", name, "write"), ("operator", "", "write")])
    if rights != Found([True, True]):
        return rights if isinstance(rights, Unknown) else consul.denied(f"{NODE_WRITE} {OPERATOR_WRITE}")
    # A transaction cannot test that a node has no service.
    node = await consul.catalog_node(name)
    if not isinstance(node, Found) or node.value.services or node.filtered:
        return node if isinstance(node, Unknown) else _CHANGED
    if failure := await _delete(consul, removal, held_lock):
        return failure
    if isinstance(member := await _force_leave(consul, name), Unknown):
        return member
    if not isinstance(after := await consul.catalog_node(name), Absent):
        return after if isinstance(after, Unknown) else _STILL_THERE
    if isinstance(member, Found):
        return removal.finding
    # An agent forgets the failed members when it restarts, and then cannot tell the others to drop one.
    cure = f"if another does, run `consul force-leave -prune {shlex.quote(name)}` there"
    return replace(removal.finding, detail=f"{removal.finding.detail}; this agent does not list it as a member; {cure}")


async def _delete(consul: Consul, removal: Removal, held_lock: HeldLock | None) -> Unknown | None:
    """Fails if the host has been back: `cas` needs the check's index, or with 0 its absence. It goes with its node."""
    name, index = removal.finding.node, (removal.finding.record or {})["DeadSince"]
    check = {"Node": name, "CheckID": "serfHealth", "Status": "critical", "ModifyIndex": index}
    operations = [{"Check": {"Verb": "cas", "Check": check}}, {"Node": {"Verb": "delete", "Node": {"Node": name}}}]
    answer = await consul.send("PUT", "/v1/txn", body=[*lock_guard(held_lock), *operations])
    if isinstance(answer, Response) and answer.status == 200:
        return None
    stale = isinstance(answer, Response) and "index is stale" in answer.text
    return _CHANGED if stale else consul.failure(answer, "/v1/txn", NODE_WRITE)


async def _force_leave(consul: Consul, name: str) -> Read[None]:
    answer = await consul.send("PUT", path := f"/v1/agent/force-leave/{segment(name)}", {"prune": "1"})
    if isinstance(answer, Response) and answer.status == 200:
        return Found(None)
    if isinstance(answer, Response) and "No node found with name" in answer.text:
        return Absent()
    failure = consul.failure(answer, path, OPERATOR_WRITE)
    cause = f"it has left the catalog, but not the member list: {failure.cause}"
    return Unknown(failure.fault, cause, "run `consul force-leave -prune` with its name", failure.source)
