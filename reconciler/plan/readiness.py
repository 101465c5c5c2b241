"""Which services need a readiness check, as far as that can be told without trying their ports."""

from collections.abc import Iterable, Sequence

from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.entry import SIDECAR_SUFFIX, Entry, HealthCheck
from reconciler.model.observation import Observation
from reconciler.model.policy import Policy
from reconciler.model.processes import ProcessTable, Shown, how_shown
from reconciler.model.read import Found
from reconciler.plan.processes import tasks_behind


def without_checks(entries: Sequence[Entry], checks: Iterable[HealthCheck], policy: Policy) -> list[Entry]:
    """The allocations' entries that have none of `checks`, and whose port a TCP check could speak for."""
    checked = {check.service_id for check in checks if not check.is_maintenance}
    ids = {entry.id for entry in entries}
    return [
        entry
        for entry in entries
        if entry.allocation and entry.address.port and entry.id not in checked and policy.covers_entry(entry)
        # The mesh reaches a service through its sidecar, so the port that it advertises may never open.
        if not entry.registration.kind and entry.id + SIDECAR_SUFFIX not in ids
    ]


def waits_for_task(entry: Entry, table: ProcessTable | None, last_pass: Observation | None) -> bool:
    """Whether a task behind the entry is yet to start. A process outranks Nomad, whose word is stale after a boot."""
    key = entry.allocation or ""
    running = table.tasks.get(key, {}).keys() if table else set[str]()
    read = last_pass.nomad.allocation(key) if last_pass else None
    if last_pass and isinstance(read, Found) and read.value.group:
        if "" in running:  # It could be any of the tasks.
            return False
        node = last_pass.nomad.known_nodes.get(read.value.node_id)
        return bool(_not_started(entry, read.value, node, table) - running)
    placed = last_pass.memory.placed.get(key) if last_pass else None
    shown = placed.tasks.values() if placed else [Shown.ALWAYS]
    return table is not None and not running and all(_would_show(table, each) for each in shown)


def _not_started(entry: Entry, allocation: Allocation, node: NomadNode | None, table: ProcessTable | None) -> set[str]:
    """The tasks that are not running, unless the table shows them."""
    tasks = {task.name: task for task in allocation.group.tasks} if allocation.group else {}
    names = set()
    for task in (tasks[name] for name in tasks_behind(entry, tasks) if tasks[name].lifecycle is None):
        reported = allocation.task_states.get(task.name)
        state = reported.state if reported else "pending"
        visible = table is not None and _would_show(table, how_shown(task, node, seen=False))
        if state == "pending" or (state == "running" and visible):
            names.add(task.name)
    return names


def _would_show(table: ProcessTable, shown: Shown) -> bool:
    if shown is Shown.AS_CONTAINER:
        return table.has_containers and not table.chrooted
    return shown is Shown.ALWAYS or (shown is not Shown.NOT_SURELY and not table.orphans)
