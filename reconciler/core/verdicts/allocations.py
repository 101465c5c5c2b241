"""Rows 2 to 13: the entries of allocations. The first row that matches decides."""

from collections.abc import Iterator

from reconciler.core.allocation import Allocation, Standing
from reconciler.core.duration import format_duration
from reconciler.core.entry import Entry, Layer
from reconciler.core.finding import Finding, Reason, Verdict
from reconciler.core.read import Fault, Found, Unknown
from reconciler.core.verdicts.evidence import Evidence

Decision = tuple[Verdict, Reason, str]
VANISHED = "which vanished without ending, as after a restore"


def judge(entry: Entry, allocation_id: str, evidence: Evidence) -> Finding:
    return Finding.on(entry, *_decide(entry, allocation_id, evidence))


def _decide(entry: Entry, allocation_id: str, evidence: Evidence) -> Decision:
    nomad = evidence.observation.nomad
    read, standing = nomad.allocation(allocation_id), nomad.standing(allocation_id)
    if isinstance(read, Found) and standing is Standing.FINISHED:
        return Verdict.REMOVE, Reason.ALLOCATION_FINISHED, _finished(read.value)
    if evidence.local and _rebooted(allocation_id, evidence):
        return Verdict.REMOVE, Reason.HOST_REBOOTED, "from an earlier boot; Nomad has not run in this one"
    if isinstance(read, Unknown):
        reason = Reason.ALLOCATION_HIDDEN if read.fault is Fault.DENIED else Reason.NOMAD_UNAVAILABLE
        return Verdict.HOLD, reason, str(read)
    if isinstance(read, Found) and standing is Standing.LIVE:
        return _live(entry, read.value, evidence)
    return _one_witness(entry, allocation_id, read.value if isinstance(read, Found) else None, evidence)


def _finished(allocation: Allocation) -> str:
    last = max((task.finished_at or "" for task in allocation.task_states.values()), default="")
    since = f" since {last[:19].replace('T', ' ')} UTC" if last.endswith("Z") and not last.startswith("0001") else ""
    return f"allocation {allocation.client_status}{since}"


def _rebooted(allocation_id: str, evidence: Evidence) -> bool:
    serving = evidence.serving
    return (
        serving.from_earlier_boot(allocation_id)
        and serving.client_refuses
        and serving.serves(allocation_id) == Found(False)
    )


def _live(entry: Entry, allocation: Allocation, evidence: Evidence) -> Decision:
    detail = f"allocation {allocation.client_status}"
    if _stopped_unheard(entry, allocation, evidence):
        said = "told to stop, only in the catalog"
        return Verdict.REMOVE, Reason.ALLOCATION_QUIET, f"{said}, and its ports were quiet for the grace period"
    desired = evidence.desired.get(allocation.id)
    if desired and not desired.unresolved and not any(entry.id in r.names for r in desired.registrations):
        # The job changes before the client acts on it, so what the agent holds may be the only live registration.
        if evidence.node.agent_lacks(entry.id):
            return Verdict.REMOVE, Reason.SERVICE_UNDECLARED, "only in the catalog, and its job no longer declares it"
        detail += "; its job does not declare this service"
    elif evidence.node.whole and Layer.CATALOG not in entry.layers:
        detail += "; the agent has not put it in the catalog"
    return Verdict.KEEP, Reason.ALLOCATION_LIVE, detail


def _stopped_unheard(entry: Entry, allocation: Allocation, evidence: Evidence) -> bool:
    """A client reports an allocation's end once. Servers that are restored to before that wait for it for ever."""
    return (
        allocation.id in evidence.observation.memory.had_sockets
        and evidence.node.whole
        and isinstance(evidence.observation.nomad.index, Found)
        and evidence.serving.withdrawn(entry)
        and evidence.serving.serves(allocation.id) == Found(False)
        and not evidence.timers.left(f"quiet/{allocation.id}")
    )


def _one_witness(entry: Entry, allocation_id: str, lost: Allocation | None, evidence: Evidence) -> Decision:
    """Lost or not found. Its tasks may serve on after a partition or a restore, so a removal needs a second witness."""
    nomad, node = evidence.observation.nomad, evidence.node
    said = "allocation lost" if lost else "Nomad does not know the allocation"
    for read in (nomad.index, nomad.nodes):
        if isinstance(read, Unknown):
            return Verdict.HOLD, Reason.NOMAD_UNAVAILABLE, str(read)
    if not node.whole:
        return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but this node's entries could not all be read"
    if not lost and not evidence.linked:
        unlinked = f"{said}, and no client of this region runs on Consul node {node.name}"
        if evidence.local:
            fix = "point the reconciler at this host's own Nomad cluster, or set own_all_nodes if there is only one"
            return Verdict.HOLD, Reason.NODE_UNLINKED, f"{unlinked}; {fix}"
        return Verdict.KEEP, Reason.OTHER_CLUSTER, unlinked
    replaced = evidence.replaced(allocation_id)
    if evidence.local:
        return _seen_from_the_host(entry, allocation_id, said, replaced, evidence)
    return _seen_from_afar(allocation_id, said, replaced, evidence)


def _seen_from_the_host(entry: Entry, allocation_id: str, said: str, replaced: bool, evidence: Evidence) -> Decision:
    if evidence.node.agent_lacks(entry.id):
        return Verdict.REMOVE, Reason.CATALOG_GHOST, f"{said}, and the entry is only in the catalog"
    serves = evidence.serving.serves(allocation_id)
    if isinstance(serves, Unknown):
        return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but {serves}"
    if serves.value:
        return Verdict.HOLD, Reason.STILL_SERVING, f"{said}, but one of its ports still serves"
    memory, vanished = evidence.observation.memory, allocation_id in evidence.vanished
    if replaced and evidence.serving.client_address:
        # After a restore the client runs what its servers forgot, and UDP behind a NAT rule shows no socket.
        runs = evidence.observation.host.client_runs.get(allocation_id)
        if not isinstance(runs, Found):
            return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but its client did not confirm that: {runs}"
        if runs.value:
            return Verdict.HOLD, Reason.STILL_SERVING, f"{said}, but the Nomad client still has it"
        # A client may disown such an allocation and still restart its tasks, so one quiet moment proves nothing.
        if not (vanished or allocation_id in memory.survivors):
            return Verdict.REMOVE, Reason.ALLOCATION_FORGOTTEN, f"{said}, and a ready client runs here without it"
    if allocation_id in memory.had_sockets:
        if left := evidence.timers.left(f"quiet/{allocation_id}"):
            return _in_grace(f"{said}, and its ports went quiet", left)
        return Verdict.REMOVE, Reason.ALLOCATION_QUIET, f"{said}, and its ports were quiet for the grace period"
    if vanished:
        return Verdict.HOLD, Reason.BREAKER, f"{said}, {VANISHED}; {evidence.policy.how_to_force}"
    return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but nothing here shows that its tasks have stopped"


def _seen_from_afar(allocation_id: str, said: str, replaced: bool, evidence: Evidence) -> Decision:
    left = None
    vanished = allocation_id in evidence.vanished
    if replaced and not vanished and (evidence.policy.force or not _may_serve(allocation_id, evidence)):
        left = evidence.timers.left(f"forgotten/{evidence.node.name}/{allocation_id}")
        if not left:
            return Verdict.REMOVE, Reason.ALLOCATION_FORGOTTEN, f"{said}, and a ready client runs there"
    if evidence.dead_in == 0:
        return Verdict.REMOVE, Reason.HOST_DEAD, f"{said}, and serfHealth was critical for the grace period"
    if evidence.dead_in is not None:
        return _in_grace(f"{said}, and serfHealth is critical", evidence.dead_in)
    if left:
        return _in_grace(f"{said}, and a ready client runs there", left)
    if replaced:
        fix = f"run node scope on that host or, {evidence.policy.how_to_force}"
        if vanished:
            return Verdict.HOLD, Reason.BREAKER, f"{said}, {VANISHED}; {fix}"
        return (
            Verdict.HOLD,
            Reason.UNCONFIRMED,
            f"{said}, but it may serve on after a restore or a partition; {fix}",
        )
    return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but its host is alive; node scope there can tell more"


def _may_serve(allocation_id: str, evidence: Evidence) -> bool:
    nomad, passing = evidence.observation.nomad, evidence.node.passing
    entries = evidence.by_allocation[allocation_id]
    # A client that returns stops what was lost and collected two at a time, and may die again before it is done.
    survived = allocation_id in evidence.observation.memory.survivors
    if survived and nomad.standing(allocation_id) is Standing.NOT_FOUND:
        return True
    # A client runs what restored servers forgot until they give it newer work. From afar only a check shows that.
    if passing is not None and not any(entry.id in passing for entry in entries):
        return False
    registered = max(entry.create_index for entry in entries)
    return not any(
        isinstance(read := nomad.allocation(other), Found)
        and read.value.node_id in evidence.ready_clients
        and all(entry.create_index > registered for entry in theirs)
        for other, theirs in evidence.by_allocation.items()
    )


def _in_grace(evidence: str, left: float) -> Decision:
    return Verdict.HOLD, Reason.UNCONFIRMED, f"{evidence}; {format_duration(left)} of grace left"


def expected(evidence: Evidence) -> Iterator[tuple[str, str, Allocation]]:
    """ID, name and allocation of each service that Nomad should have registered by now, and that no list shows."""
    present = {entry.id for entry in evidence.node.entries if Layer.AGENT in entry.layers}
    for allocation_id, desired in evidence.desired.items():
        read = evidence.observation.nomad.allocation(allocation_id)
        if not isinstance(read, Found) or read.value.node_id not in evidence.ready_clients:
            continue
        allocation = read.value
        # Nomad deregisters first and then waits out `shutdown_delay`.
        if (allocation.desired_status, allocation.client_status) != ("run", "running"):
            continue
        running = {name for name, task in allocation.task_states.items() if task.state == "running"}
        for registration in desired.registrations:
            if registration.task is None or registration.task in running:
                yield from ((key, name, allocation) for key, name in registration.names.items() if key not in present)


def missing(evidence: Evidence) -> Iterator[Finding]:
    node = evidence.node
    in_catalog = {entry.id for entry in node.entries}
    for entry_id, name, allocation in expected(evidence):
        if node.whole and node.agent_lacks(entry_id) and entry_id not in in_catalog:
            detail = f"job {allocation.job_id} declares it and runs, but Nomad has not registered it; run `doctor`"
            yield Finding(node.name, entry_id, name, allocation.id, Verdict.MISSING, Reason.NOT_REGISTERED, detail)
