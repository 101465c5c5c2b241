"""Which of this host's allocations may have ended. Nomad's event for a node says only that its client has reported."""

from collections.abc import Collection, Mapping

from reconciler.host.process_table import has_ended
from reconciler.model.allocation import Allocation
from reconciler.model.processes import ProcessTable, start_of


class TaskProcesses:
    """The first process of each task. An allocation is not finished while they all run."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, frozenset[str]]] = {}  # With the allocation's index when they were seen.

    def note(self, allocations: Mapping[str, Allocation], table: ProcessTable | None) -> None:
        """Until an allocation changes its processes stay as first seen, or an orphan could pass for its task."""
        before, self._known = self._known, {}
        for key, allocation in allocations.items():
            if key in before and before[key][0] == allocation.modify_index:
                self._known[key] = before[key]
            elif table and (tasks := table.tasks.get(key)) and _are_all_seen(allocation, tasks):
                self._known[key] = allocation.modify_index, frozenset(min(t, key=start_of) for t in tasks.values())

    def all_run(self, allocation: str) -> bool:
        return allocation in self._known and not any(map(has_ended, self._known[allocation][1]))


def _are_all_seen(allocation: Allocation, seen: Collection[str]) -> bool:
    """A task that has yet to start, or that shows no process, could end unnoticed."""
    states = allocation.task_states.items()
    return allocation.client_status == "running" and all(name in seen or task.state == "dead" for name, task in states)
