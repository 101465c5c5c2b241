"""Whether an allocation is healthy, by the rules of a Nomad deployment."""

from collections.abc import Collection, Iterator

from reconciler.clients.agents import Agents
from reconciler.clients.consul_agent import checks_of_allocation
from reconciler.clients.nomad_tasks import nomad_checks
from reconciler.model.duration import NANOSECONDS
from reconciler.model.jobs.job import Check
from reconciler.model.jobs.nomad_job import Update
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.read import Found, FoundOrUnknown, Unknown

_LEAST_TIME = 1.0  # Nomad's servers learn of a task's end a little late.
_STOPPING = {"Restart Signaled", "Killing", "Terminated", "Restarting"}
_HAS_READ_ITS_FILES = {"Started", "Signaling"}


def update_of(allocation: PlacedAllocation) -> Update:
    return (allocation.group and allocation.group.update) or Update()


def healthy_time(allocation: PlacedAllocation) -> float:
    """Seconds. A check still shows its result from before the change, so each must have the time to run again."""
    runs = (check.interval + check.timeout for _, check in _checks(allocation))
    return max(_LEAST_TIME, max(update_of(allocation).min_healthy_time, *runs, 0) / NANOSECONDS)


def has_read_files(allocation: PlacedAllocation, task: str, since: float, until: float) -> bool:
    events = allocation.events_of(task)
    return any(event.type in _HAS_READ_ITS_FILES and since < event.time / NANOSECONDS < until for event in events)


def crash(allocation: PlacedAllocation, since: float) -> str:
    """Says which task has ended by itself, after it was started or signalled at that Unix time or later."""
    for name in (name for name, task in allocation.tasks.items() if task.lasts):
        for event in allocation.events_of(name):
            ended = event.type == "Not Restarting" or (event.type == "Restarting" and event.restart_reason)
            if ended and has_read_files(allocation, name, since, event.time / NANOSECONDS):
                return f"the task {name} exited"
    return "the allocation failed" if allocation.client_status == "failed" else ""


async def why_unhealthy(agents: Agents, allocation: PlacedAllocation) -> FoundOrUnknown[str]:
    """Empty if it is healthy."""
    for name in (name for name, task in allocation.tasks.items() if task.lasts):
        state, events = allocation.task_states.get(name), allocation.events_of(name)
        if state is None or state.state != "running" or (events and events[-1].type in _STOPPING):
            return Found(f"the task {name} is not running")
    for in_nomad in (True, False):
        if wanted := [check for provider, check in _checks(allocation) if (provider == "nomad") == in_nomad]:
            results = await _results(agents, allocation.id, in_nomad=in_nomad)
            if isinstance(results, Unknown):
                return results
            if why := "" if results is None else _failing(wanted, results.value):
                return Found(why)
    return Found("")


async def _results(agents: Agents, allocation: str, *, in_nomad: bool) -> FoundOrUnknown[list[tuple[str, str]]] | None:
    """Each check's name and status. None with --no-consul."""
    if in_nomad and agents.nomad:
        own = await nomad_checks(agents.nomad, allocation)
        return Found([(check.check, check.status) for check in own.value]) if isinstance(own, Found) else own
    if agents.consul is None:
        return None
    read = await checks_of_allocation(agents.consul, allocation)
    if isinstance(read, Unknown):
        return read
    return Found([(check.name, check.status) for check in read.value.values() if not check.is_maintenance])


def _failing(wanted: Collection[Check], results: Collection[tuple[str, str]]) -> str:
    on_update = {check.name: check.on_update for check in wanted}
    for name, status in results:
        excused = on_update.get(name) == "ignore" or (on_update.get(name), status) == ("ignore_warnings", "warning")
        if status not in {"passing", "success"} and not excused:
            return f"the check {name!r} has the status {status}"
    return "not all of its checks are registered" if len(results) < len(wanted) else ""


def _checks(allocation: PlacedAllocation) -> Iterator[tuple[str, Check]]:
    """Those that count, each with its service's provider."""
    if (group := allocation.group) and update_of(allocation).health_check != "task_states":
        of_tasks = (service for task in group.tasks if task.lasts for service in task.services)
        for service in (*group.services, *of_tasks):
            yield from ((service.provider, check) for check in service.checks)
