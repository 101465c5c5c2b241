"""Why an allocation's entry stays, when no proof holds. Nothing here can remove one."""

import shlex
from typing import Literal

from reconciler.model.allocation import Allocation, AllocationState
from reconciler.model.entry import Entry, Layer
from reconciler.model.finding import Reason, Verdict
from reconciler.model.read import Fault, Found, Unknown
from reconciler.plan.evidence import Evidence
from reconciler.plan.proofs import Fact, Facts

StayDecision = tuple[Literal[Verdict.MISSING, Verdict.HOLD, Verdict.KEEP], Reason, str]
_MAX_NOTE = 200  # Characters of an operator's reason. Each entry of the node repeats it.


def why_it_stays(entry: Entry, allocation: str, facts: Facts, waiting: str, evidence: Evidence) -> StayDecision:
    """`waiting` describes a proof that will hold once its grace period ends, if there is one."""
    nomad, node = evidence.observation.nomad, evidence.node
    read = nomad.allocation(allocation)
    if Fact.LIVE in facts.now:
        if waiting and Fact.NO_CLIENT in facts.now:
            return Verdict.HOLD, Reason.UNCONFIRMED, f"{nomad_says(allocation, evidence)}, but {waiting}"
        if unreachable := why_unreachable(entry, evidence):
            return unreachable
        note = "; the agent has not put it in the catalog" * (node.whole and Layer.CATALOG not in entry.layers)
        note = "; its job does not declare this service" if Fact.UNDECLARED in facts.now else note
        return Verdict.KEEP, Reason.ALLOCATION_LIVE, nomad_says(allocation, evidence) + note
    if failure := next((r for r in (read, nomad.index, nomad.nodes) if isinstance(r, Unknown)), None):
        hidden = failure is read and failure.fault is Fault.DENIED
        return Verdict.HOLD, Reason.ALLOCATION_HIDDEN if hidden else Reason.NOMAD_UNAVAILABLE, str(failure)
    said = nomad_says(allocation, evidence)
    if not node.whole:
        return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but this node's entries could not all be read"
    if Fact.GIVEN_UP not in facts.now:
        unlinked = f"{said}, and no client of this region runs on Consul node {node.name}"
        fix = "point the reconciler at this host's own Nomad cluster, or set own_all_nodes if there is only one"
        if evidence.local:
            return Verdict.HOLD, Reason.NODE_UNLINKED, f"{unlinked}; {fix}"
        return Verdict.KEEP, Reason.OTHER_CLUSTER, unlinked
    if waiting:
        return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, and {waiting}"
    has, sign = evidence.client_has(allocation), evidence.host.sign_of_life(allocation)
    if isinstance(sign, Found) and sign.value:
        return Verdict.HOLD, Reason.STILL_SERVING, f"{said}, but {sign.value}"
    if has == Found(True):
        return Verdict.HOLD, Reason.STILL_SERVING, f"{said}, but the Nomad client still has it"
    if evidence.dead_in is not None and evidence.client_answers:
        return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but its Nomad client answers, and may still run it"
    host = (evidence.observation.host.ports, evidence.host.processes.none_runs(allocation)) if evidence.local else ()
    doubt = next((str(r) for r in (sign, *host, has) if isinstance(r, Unknown)), None)
    hint = "" if evidence.local else "; node scope there can tell more"
    unseen = f"nothing shows that its tasks have stopped{hint}"
    return Verdict.HOLD, Reason.UNCONFIRMED, f"{said}, but {doubt or unseen}"


def why_unreachable(entry: Entry, evidence: Evidence) -> StayDecision | None:
    """Why a live service cannot be found or reached as its job says, with the cure. None if it can."""
    node, nomad = evidence.node, evidence.observation.nomad
    if difference := evidence.lasting.get(entry.id):
        missing = difference.reason is Reason.NOT_IN_CATALOG
        return Verdict.MISSING if missing else Verdict.KEEP, difference.reason, difference.detail
    if node.dead_since is not None and isinstance(read := nomad.allocation(entry.allocation or ""), Found):
        client = nomad.known_nodes.get(read.value.node_id)
        if client and client.status in {"down", "disconnected"}:
            cause = (
                f"its host is not alive in Consul and {client.status} in Nomad, "
                f"but Nomad has not given the allocation up: it is {read.value.client_status}"
            )
            cure = f"if the host is gone for good, run `nomad operator api -X PUT /v1/node/{client.id}/purge`"
            return Verdict.KEEP, Reason.HOST_LOST, f"{cause}; {cure}"
    for key, what, flag in (("", "its node", ""), (entry.id, "it", f" -service={shlex.quote(entry.id)}")):
        if (note := node.maintenance.get(key)) is not None:
            cause = f'{what} is in maintenance mode ("{note[:_MAX_NOTE]}"), so Consul sends it no traffic'
            cure = f"to end that, run `consul maint -disable{flag}` on {node.name}"
            return Verdict.KEEP, Reason.IN_MAINTENANCE, f"{cause}; {cure}"
    return None


def nomad_says(allocation: str, evidence: Evidence) -> str:
    nomad = evidence.observation.nomad
    read, state = nomad.allocation(allocation), nomad.state_of(allocation)
    if not isinstance(read, Found):
        return "Nomad does not know the allocation" if state is AllocationState.NOT_FOUND else ""
    if allocation in evidence.on_purged_nodes:
        return f"allocation {read.value.client_status}, on a node that Nomad no longer has"
    if state is AllocationState.LOST:
        untold = f"allocation {read.value.client_status}, though not told to stop"
        return untold if read.value.ended_by_itself else "allocation lost"
    return f"allocation {read.value.client_status}{_since(read.value) if state is AllocationState.FINISHED else ''}"


def _since(allocation: Allocation) -> str:
    last = max((task.finished_at or "" for task in allocation.task_states.values()), default="")
    return f" since {last[:19].replace('T', ' ')} UTC" if last.endswith("Z") and not last.startswith("0001") else ""
