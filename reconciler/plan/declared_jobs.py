"""Judges the entries of declared jobs, which the reconciler registers and removes as a Nomad client would."""

from collections.abc import Iterator

from reconciler.model.entry import SIDECAR_SUFFIX, Entry
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.read import Unknown
from reconciler.plan.evidence import Evidence
from reconciler.plan.holds import why_unreachable


def judge(entry: Entry, evidence: Evidence) -> Finding:
    declared = evidence.observation.declared
    if evidence.host_stopping:
        return Finding.on(entry, Verdict.REMOVE, Reason.HOST_STOPPING, "the host is going down")
    if declared is None:
        return Finding.on(entry, Verdict.KEEP, Reason.DECLARED_JOB, "a declared job's entry; this pass has no --jobs")
    service = declared.services.get(entry.id)
    if service is None:
        if declared.whole:
            return Finding.on(entry, Verdict.REMOVE, Reason.SERVICE_UNDECLARED, "no job file declares it")
        return Finding.on(entry, Verdict.HOLD, Reason.UNCONFIRMED, "the job files could not all be read")
    if isinstance(service.running, Unknown):
        return Finding.on(entry, Verdict.HOLD, Reason.TASK_UNKNOWN, str(service.running))
    if service.running.value:
        if evidence.node.agent_lacks(entry.id):
            return Finding.on(entry, Verdict.REGISTER, Reason.NOT_REGISTERED, "its task runs, and the agent lacks it")
        if service.change:
            return Finding.on(entry, Verdict.REGISTER, Reason.SERVICE_CHANGED, service.change)
        if unreachable := why_unreachable(entry, evidence):
            return Finding.on(entry, *unreachable)
        return Finding.on(entry, Verdict.KEEP, Reason.TASK_RUNNING, "its task runs")
    # A sidecar stays for as long as its parent does.
    together = {entry.id, entry.id.removesuffix(SIDECAR_SUFFIX)} if entry.parent_service is not None else {entry.id}
    serves = evidence.host.serves_at(other.address for other in evidence.node.entries if other.id in together)
    if isinstance(serves, Unknown):
        return Finding.on(entry, Verdict.HOLD, Reason.UNCONFIRMED, f"its task is stopped, but {serves}")
    if serves.value:
        return Finding.on(entry, Verdict.HOLD, Reason.STILL_SERVING, "its task is stopped, but its port still serves")
    return Finding.on(entry, Verdict.REMOVE, Reason.TASK_STOPPED, "its task is stopped")


def unregistered(evidence: Evidence) -> Iterator[Finding]:
    node, declared = evidence.node, evidence.observation.declared
    present = {entry.id for entry in node.entries}
    for entry_id, service in declared.services.items() if declared else ():
        if entry_id in present or not node.agent_lacks(entry_id):
            continue
        if isinstance(service.running, Unknown):
            detail = str(service.running)
            yield Finding(node.name, entry_id, service.name, None, Verdict.HOLD, Reason.TASK_UNKNOWN, detail)
        elif service.running.value:
            detail = "its task runs, and the agent lacks it"
            yield Finding(node.name, entry_id, service.name, None, Verdict.REGISTER, Reason.NOT_REGISTERED, detail)
