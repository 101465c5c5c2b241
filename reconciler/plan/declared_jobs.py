"""Judges the entries of declared jobs, which the reconciler registers and removes as a Nomad client would."""

import math
from collections.abc import Iterator
from urllib.parse import quote

from reconciler.model.duration import format_duration
from reconciler.model.entry import SIDECAR_SUFFIX, Entry, Layer
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.observation import Declared
from reconciler.model.read import Found, Unknown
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
        return _undeclared(entry, declared, evidence)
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
    together = {entry.id, _parent_id(entry)}
    serves = evidence.host.serves_at(other.address for other in evidence.node.entries if other.id in together)
    if isinstance(serves, Unknown):
        return Finding.on(entry, Verdict.HOLD, Reason.UNCONFIRMED, f"its task is stopped, but {serves}")
    if serves.value:
        return Finding.on(entry, Verdict.HOLD, Reason.STILL_SERVING, "its task is stopped, but its port still serves")
    return Finding.on(entry, Verdict.REMOVE, Reason.TASK_STOPPED, "its task is stopped")


def _undeclared(entry: Entry, declared: Declared, evidence: Evidence) -> Finding:
    if entry.id in declared.foreign:
        return Finding.on(entry, Verdict.HOLD, Reason.UNCONFIRMED, "this jobs folder did not register it")
    if declared.errors and not declared.whole:
        return Finding.on(entry, Verdict.HOLD, Reason.UNCONFIRMED, "the job files could not all be read")
    # Consul removes a sidecar with its parent, so the two share a verdict.
    parent = _parent_id(entry)
    family = [other for other in evidence.node.entries if _parent_id(other) == parent]
    addresses = [other.address for other in family if other.id not in declared.services]
    left = evidence.timers.left(f"undeclared/{entry.node}/{quote(entry.id, safe='')}")
    if not declared.whole:
        return Finding.on(entry, Verdict.HOLD, Reason.UNCONFIRMED, "the jobs folder has only just changed")
    serves, reachable = evidence.host.serves_at(addresses), evidence.observation.host.reachable
    closed = serves == Found(False) and all(address.port and address.host in reachable for address in addresses)
    if closed or not left or (len(family) == 1 and _has_successor(entry, declared, evidence)):
        return Finding.on(entry, Verdict.REMOVE, Reason.SERVICE_UNDECLARED, "no job file declares it")
    goes = f"it goes in {format_duration(math.ceil(left))}"
    if serves == Found(True):
        detail = f"no job file declares it, but its port still serves; {goes}"
        return Finding.on(entry, Verdict.HOLD, Reason.STILL_SERVING, detail)
    return Finding.on(entry, Verdict.HOLD, Reason.UNCONFIRMED, f"no job file declares it, but it may serve; {goes}")


def _has_successor(entry: Entry, declared: Declared, evidence: Evidence) -> bool:
    """Whether a healthy declared entry answers every look-up that this one does, as after its job was renamed."""
    failing = evidence.node.failing
    return failing is not None and any(
        (other.service, other.address) == (entry.service, entry.address)
        and other.id in declared.services
        and declared.services[other.id].running == Found(True)
        and other.id not in failing
        and set(other.layers) == set(Layer)
        and _tags(entry) <= _tags(other)
        for other in evidence.node.entries
    )


def _tags(entry: Entry) -> set[str]:
    return set(entry.registration.whole.get("Tags") or ())


def _parent_id(entry: Entry) -> str:
    """Its own ID, unless it is a sidecar."""
    return entry.id if entry.parent_service is None else entry.id.removesuffix(SIDECAR_SUFFIX)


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
