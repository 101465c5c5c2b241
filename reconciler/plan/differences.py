"""Compares a node's entries with their jobs, and its agent with the catalog. What a job leaves open never differs."""

import shlex
from collections.abc import Iterator, Sequence

from reconciler.model.allocation import Allocation
from reconciler.model.entry import ALLOCATION_PREFIX, Entry, Layer
from reconciler.model.finding import Reason, Verdict
from reconciler.model.jobs.desired import Registration, may_be
from reconciler.model.observation import Difference
from reconciler.model.read import Found
from reconciler.plan.evidence import Evidence
from reconciler.plan.judge import Stay
from reconciler.plan.kinds.checks import as_difference, only_in_catalog
from reconciler.plan.processes import tasks_behind

_WITHOUT_OWN_ADDRESS = {"raw_exec", "exec", "java"}  # Any other driver may advertise its container's.
_MAX_PORT_DIGITS = 5
_MAX_NOTE = 200  # Characters of an operator's reason. Each entry of the node repeats it.


def find_differences(evidence: Evidence) -> Iterator[Difference]:
    node, policy = evidence.node, evidence.policy
    if not node.whole:
        return
    yield from map(as_difference, only_in_catalog(node))
    present = {entry.id for entry in node.entries}
    for entry_id, name, owner in expected(evidence):
        if entry_id not in present and policy.covers(node.name, name):
            yield Difference(entry_id, owner.id, Reason.NOT_REGISTERED)
    for entry in node.entries:
        allocation = evidence.running(entry.allocation) if entry.allocation and policy.covers_entry(entry) else None
        if allocation and Layer.AGENT in entry.layers and (difference := _difference(entry, allocation, evidence)):
            yield difference


def expected(evidence: Evidence) -> Iterator[tuple[str, str, Allocation]]:
    """Yields ID, name and allocation of each service that should be registered by now, but is not on the agent."""
    if evidence.host.no_client or evidence.host.client_refuses:
        return  # What the servers call running is only the client's last word.
    present = evidence.on_agent
    for allocation_id, desired in evidence.desired.items():
        if (allocation := evidence.running(allocation_id)) is None:
            continue
        prefix = ALLOCATION_PREFIX + allocation_id
        running = {name for name, task in allocation.task_states.items() if task.state == "running"}
        for registration in desired.registrations:
            if registration.task is not None and registration.task not in running:
                continue
            # It keeps the name that it got when its task started.
            others = present - registration.names.keys() if registration.pattern != registration.id else ()
            if not any(key.startswith(prefix) and registration in desired.declaring(key) for key in others):
                yield from ((key, name, allocation) for key, name in registration.names.items() if key not in present)


def why_unreachable(entry: Entry, evidence: Evidence) -> Stay | None:
    """Why a live service cannot be found or reached as its job says, with the cure. None if it can."""
    node, nomad = evidence.node, evidence.observation.nomad
    if difference := evidence.lasting.get(entry.id):
        missing = difference.reason is Reason.NOT_IN_CATALOG
        return Stay(Verdict.MISSING if missing else Verdict.KEEP, difference.reason, difference.detail)
    if node.dead_since is not None and isinstance(read := nomad.allocation(entry.allocation or ""), Found):
        client = nomad.known_nodes.get(read.value.node_id)
        if client and client.status in {"down", "disconnected"}:
            cause = (
                f"its host is not alive in Consul and {client.status} in Nomad, "
                f"but Nomad has not given the allocation up: it is {read.value.client_status}"
            )
            cure = f"if the host is gone for good, run `nomad operator api -X PUT /v1/node/{client.id}/purge`"
            return Stay(Verdict.KEEP, Reason.HOST_LOST, f"{cause}; {cure}")
    for key, what, flag in (("", "its node", ""), (entry.id, "it", f" -service={shlex.quote(entry.id)}")):
        if (note := node.maintenance.get(key)) is not None:
            cause = f'{what} is in maintenance mode ("{note[:_MAX_NOTE]}"), so Consul sends it no traffic'
            cure = f"to end that, run `consul maint -disable{flag}` on {node.name}"
            return Stay(Verdict.KEEP, Reason.IN_MAINTENANCE, f"{cause}; {cure}")
    return None


def _difference(entry: Entry, allocation: Allocation, evidence: Evidence) -> Difference | None:
    job, index = allocation.job_id, allocation.alloc_modify_index
    stop = f"run `nomad alloc stop -namespace {shlex.quote(allocation.namespace)} {allocation.id}` to replace it"
    acls = evidence.observation.agent.acls
    token = "Nomad's Consul token and " if acls else ""
    if _stuck(entry, allocation, evidence):
        cause = "its task is dead, but its Nomad client calls it running, and would register the service again"
        cure = f"restart that client if it hangs, or {stop}"
        return Difference(entry.id, allocation.id, Reason.ALLOCATION_STUCK, f"{cause}; {cure}", allocation.modify_index)
    if evidence.undeclared(entry.id, allocation.id):
        cause = f"job {job} no longer declares it, but Nomad has not taken it off the agent"
        cure = f"check {token}Nomad's log, or clear the entry with `remove --force ID`"
        return Difference(entry.id, allocation.id, Reason.SERVICE_UNDECLARED, f"{cause}; {cure}", index)
    if Layer.CATALOG not in entry.layers:
        cause = "the agent has it, but the catalog does not, so nobody finds it"
        cure = f"if it stays so for minutes, the token that registered it is gone: repair Nomad's, and {stop}"
        if not acls:
            cure = "if it stays so for minutes, see in the Consul agent's log why it cannot reach its servers"
        return Difference(entry.id, allocation.id, Reason.NOT_IN_CATALOG, f"{cause}; {cure}")
    declaring = evidence.desired[allocation.id].declaring(entry.id)
    if len(declaring) != 1 or entry.parent_service is not None:
        return None
    if unlike := list(_unlike(entry, declaring[0], allocation)):
        cause = f"it is not as job {job} says: {', and '.join(unlike)}"
        cure = f"if it stays so for a minute, check {token}what else registers this ID, or {stop}"
        return Difference(entry.id, allocation.id, Reason.SERVICE_DIFFERS, f"{cause}; {cure}", index)
    return None


def _stuck(entry: Entry, allocation: Allocation, evidence: Evidence) -> bool:
    if evidence.host.no_client or not evidence.host.is_dead(entry):
        return False
    states = allocation.task_states
    return any(states[task].state == "running" for task in tasks_behind(entry, states))


def _unlike(entry: Entry, registration: Registration, allocation: Allocation) -> Iterator[str]:
    host, port = _address(entry, registration, allocation)
    if host and not may_be(host, entry.registration.address):
        yield f"its address is {entry.host} instead of {host}"
    if port and entry.address.port != port:
        yield f"its port is {entry.address.port} instead of {port}"
    # A variable in a tag may have had any value when the task started.
    tags, wanted = entry.registration.tags, registration.written.tags
    same = tuple(tags) == registration.service.tags or _same_tags(wanted, tags)
    if not registration.written.enable_tag_override and not same:
        yield f"its tags are [{', '.join(tags)}] instead of [{', '.join(wanted)}]"


def _same_tags(wanted: Sequence[str], tags: Sequence[str]) -> bool:
    none_lacking = all(any(may_be(written, tag) for tag in tags) for written in set(wanted).difference(tags))
    return none_lacking and all(any(may_be(written, tag) for written in wanted) for tag in set(tags).difference(wanted))


def _address(entry: Entry, registration: Registration, allocation: Allocation) -> tuple[str, int]:
    """The address and port that Nomad registers, or "" and 0 where its API does not tell."""
    service = registration.written
    label, mode = service.port_label, service.address_mode or "auto"
    port = next((port for port in allocation.ports if port.label == label), None)
    number = int(label) if label.isascii() and label.isdigit() and len(label) <= _MAX_PORT_DIGITS else 0
    if mode == "alloc":
        address = allocation.network_status.address if allocation.network_status else ""
        return address, (port.to if port.to > 0 else port.value) if port else number
    if mode == "auto" and service.address:
        # A variable that was empty leaves the choice to Nomad.
        return ("", 0) if "${" in service.address else (service.address, port.value if port else number)
    if port is None or mode not in {"auto", "host"}:
        return "", 0
    tasks = allocation.group.tasks if allocation.group else ()
    by_driver = any(task.name == registration.task and task.driver not in _WITHOUT_OWN_ADDRESS for task in tasks)
    if mode == "auto" and by_driver and entry.registration.address != port.host_ip:
        return "", 0
    return port.host_ip, port.value
