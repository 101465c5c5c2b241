"""Whether the tasks behind an instance run. If not, Nomad's own events say what they wait for, or why they ended."""

import re
from collections.abc import Sequence

from reconciler.model.address import Dial
from reconciler.model.allocation import Allocation
from reconciler.model.duration import NANOSECONDS, format_duration
from reconciler.model.finding import Reason
from reconciler.model.jobs.detailed_allocation import DetailedAllocation
from reconciler.model.jobs.nomad_job import Update
from reconciler.model.jobs.placed_allocation import TaskEvent
from reconciler.model.network import Network
from reconciler.model.read import Found
from reconciler.model.traffic import TASK_WAS_DOWN, Instance, Result, State
from reconciler.plan.traffic.results import alloc_command, changing, moment, not_checked, ok, one_line

START_TIME = 20.0  # What a task gets to start and to listen, before that counts as a fault.
_LOOP_TIME = 1800.0  # Restarts that are further apart are no loop. Nomad's default `restart` interval.
_SIDECAR_TASK = "connect-proxy-"
_BY_CHECK = re.compile(r'check "(.*)" unhealthy', re.DOTALL)
_READS_CONSUL = re.compile(r"Missing: .*\b(kv|health|catalog)\.")
_ADD_A_CHECK = "add a check to the service in the job, or run the daemon with `readiness_checks = true`"


def task_step(instance: Instance) -> Result:
    allocation, client = instance.allocation, instance.client
    if allocation is None:
        return not_checked("Nomad's allocation was not read" if instance.finding.allocation else "it is not Nomad's")
    if not allocation.meant_to_run:
        return changing(f"its allocation is {allocation.client_status}, and desired to {allocation.desired_status}")
    if client is None or client.status != "ready" or allocation.client_status == "unknown":
        return not_checked("its Nomad client is not ready, so what Nomad says of its tasks is old")
    names, states = tasks_behind(instance), allocation.task_states
    down = [name for name in names if name not in states or states[name].state != "running"]
    unwell = down or _looks_ill(instance) or _between_runs(instance)
    if isinstance(allocation, DetailedAllocation) and unwell and not _serves(instance):
        looping = next((name for name in names if _loops(allocation.events_of(name), instance.clock)), None)
        if looping:
            return _unless_offered(instance, _restarts(instance, allocation, looping)._replace(certain=True), down)
    if not names:
        return ok("its allocation runs") if allocation.client_status == "running" else changing("no task has started")
    if not down:
        return ok(f"{', '.join(names)} {'runs' if len(names) == 1 else 'run'}")
    if len(down) < len(names) and (_serves(instance) or not _looks_ill(instance)):
        return ok(f"{', '.join(name for name in names if name not in down)} runs, though {down[0]} does not")
    if not isinstance(allocation, DetailedAllocation):
        return changing(f"task {down[0]} is not running")
    return _unless_offered(instance, _why_down(instance, allocation, down[0]), down)


def tasks_behind(instance: Instance) -> list[str]:
    """Those that may serve it. Only a detailed allocation tells which tasks are not meant to last."""
    allocation, declared, entry = instance.allocation, instance.declared, instance.finding.entry
    if allocation is None:
        return []
    names = [task.name for task in allocation.group.tasks] if allocation.group else sorted(allocation.task_states)
    if entry and entry.parent_service:
        return [name for name in names if name == _SIDECAR_TASK + entry.parent_service]
    if declared and (own := declared.task or declared.service.task_name) in names:
        return [own]
    if isinstance(allocation, DetailedAllocation):
        names = [name for name in names if allocation.tasks[name].lasts] or names
        names.sort(key=lambda name: allocation.tasks[name].lifecycle is not None)
    return [name for name in names if not name.startswith(_SIDECAR_TASK)] or names


def started_at(instance: Instance) -> float:
    """When the last of its tasks started, or else when its allocation was placed. 0 if that was not read."""
    allocation = instance.allocation
    if not isinstance(allocation, DetailedAllocation):
        return 0.0
    starts = (e.time for name in tasks_behind(instance) for e in allocation.events_of(name) if e.type == "Started")
    return max(starts, default=allocation.create_time) / NANOSECONDS


def start_time_left(instance: Instance, more: float = 0.0) -> float:
    """Seconds for which it may yet be starting. What has passed its checks since has started."""
    began = started_at(instance)
    return 0.0 if instance.passed_at > began else max(0.0, began + _start_time(instance) + more - instance.clock)


def _start_time(instance: Instance) -> float:
    """A job may say that it needs longer. Only a replacement gets Nomad's deadline, since its service had others."""
    allocation, checks = instance.allocation, instance.declared.service.checks if instance.declared else ()
    allowed = [check.check_restart.grace for check in checks if check.check_restart]
    if isinstance(allocation, DetailedAllocation) and allocation.group and allocation.is_an_unproven_replacement:
        allowed.append((allocation.group.update or Update()).healthy_deadline)
    return max([START_TIME, *(each / NANOSECONDS for each in allowed)])


def tasks_run(instance: Instance) -> bool:
    names, states = tasks_behind(instance), instance.allocation.task_states if instance.allocation else {}
    return bool(names) and all(name in states and states[name].state == "running" for name in names)


def _statuses(instance: Instance) -> set[str]:
    checks = instance.agent_checks if isinstance(instance.agent_checks, Found) else instance.checks
    return {check.status for check in checks.value if check.service_id} if isinstance(checks, Found) else set()


def _serves(instance: Instance) -> bool:
    """A port of Docker's proxy accepts for as long as its container runs, so the checks come first."""
    return "critical" not in _statuses(instance) and instance.answers


def _looks_ill(instance: Instance) -> bool:
    """A port that refuses TCP may be UDP, which only its tasks' sockets show."""
    network = instance.network.value if isinstance(instance.network, Found) else Network()
    closed = bool(network.tasks) and network.dial in {Dial.REFUSED, Dial.FAILED} and not instance.answers
    return not instance.listed or "critical" in _statuses(instance) or closed


def _between_runs(instance: Instance) -> bool:
    """Reads are moments apart: a task that now runs was down when its port was due, or has lost its checks since."""
    statuses = _statuses(instance)
    if "passing" in statuses or instance.clock - started_at(instance) >= START_TIME:
        return False
    has_checks = instance.declared is not None and bool(instance.declared.service.checks)
    dropped = has_checks and isinstance(instance.agent_checks, Found) and not statuses
    return dropped or instance.network is TASK_WAS_DOWN


def _failures(events: Sequence[TaskEvent]) -> list[float]:
    """The times of the restarts that nobody asked for."""
    return [event.time / NANOSECONDS for event in events if event.type == "Restarting" and event.restart_reason]


def _loops(events: Sequence[TaskEvent], clock: float) -> bool:
    """It was restarted twice, and has not yet outlived its last run by much."""
    *_, before, last = 0.0, 0.0, *_failures(events)
    return last - before < _LOOP_TIME and clock - last < 2 * (last - before) + START_TIME


def _why_down(instance: Instance, allocation: DetailedAllocation, name: str) -> Result:
    state, events = allocation.task_states.get(name), allocation.events_of(name)
    if state and state.state == "dead":
        return changing(f"task {name} has ended")
    since_start = events[max((at for at, event in enumerate(events) if event.type == "Started"), default=0) :]
    if _failures(since_start) and since_start[-1].type == "Restarting":
        return _restarts(instance, allocation, name)
    # The tasks that run first hold up the others.
    first = (key for key, task in allocation.tasks.items() if task.lifecycle and task.lifecycle.hook == "prestart")
    for other in () if allocation.has_started(name) else first:
        done = "running" if allocation.tasks[other].lasts else "dead"
        if other != name and other in allocation.task_states and allocation.task_states[other].state != done:
            return _waits(instance, allocation, other, f"task {name} waits for the prestart task {other}")
    return _waits(instance, allocation, name, f"task {name} has not started")


def _waits(instance: Instance, allocation: DetailedAllocation, name: str, what: str) -> Result:
    # That event says only that a deployment's time is up.
    last = next((event for event in reversed(allocation.events_of(name)) if event.type != "Alloc Unhealthy"), None)
    said = f'Nomad said "{one_line(last.display_message)}" at {moment(last.time / NANOSECONDS)}' if last else ""
    cause = f"{what}: {said or 'its client has reported nothing'}"
    lacks_data = last is not None and last.display_message.startswith("Missing: ")  # Time alone does not mend that.
    if instance.clock - started_at(instance) < START_TIME if lacks_data else start_time_left(instance):
        return changing(cause)
    cure = f"see {alloc_command('status', allocation)}"
    if lacks_data:
        cure = "create what its template lacks, or let the task's token read it"
    if last and _READS_CONSUL.match(last.display_message) and _reads_as_anonymous(instance, allocation, name):
        cause += ", and with no `consul` block its templates read Consul as anonymous, so what exists looks missing"
        cure = "add `consul {}` to the task or its group, and run the job again"
    return Result(State.FAILS, cause, Reason.TASK_WAITING, cure)


def _reads_as_anonymous(instance: Instance, allocation: DetailedAllocation, name: str) -> bool:
    """From 1.10, Nomad no longer lends its own token to a template."""
    task, attributes = allocation.task(name), instance.client.attributes if instance.client else {}
    release = tuple(map(int, re.findall("[0-9]{1,9}", attributes.get("nomad.version", ""))[:2]))
    logs_in = task is None or any(identity.name.startswith("consul_") for identity in task.identities)
    return instance.agent.acls and release >= (1, 10) and not logs_in


def _restarts(instance: Instance, allocation: DetailedAllocation, name: str) -> Result:
    events = allocation.events_of(name)
    restarts = _failures(events)
    end = max(at for at, event in enumerate(events) if event.type == "Restarting" and event.restart_reason)
    begin = max((at + 1 for at, event in enumerate(events[:end]) if event.type in {"Started", "Restarting"}), default=0)
    run = events[begin:end]
    what = "keeps restarting" if len(restarts) > 1 else "is restarting"
    cause = f"task {name} {what}, last at {moment(restarts[-1])}"
    if by_check := next(filter(None, (_BY_CHECK.search(event.display_message) for event in run)), None):
        grace = _grace_of(by_check[1], allocation)
        cause += f': check_restart kills it when check "{one_line(by_check[1])}" fails after a grace of {grace}'
        cure = (
            "raise `grace` in check_restart above the time that the task takes to start, or mend what the check tests"
        )
    else:
        cause += f': Nomad said "{one_line(run[-1].display_message)}"' if run else ""
        cure = f"see {alloc_command('logs -stderr', allocation, name)}"
    return Result(State.FAILS, cause, Reason.TASK_RESTARTING, cure)


def _grace_of(check_name: str, allocation: Allocation) -> str:
    group = allocation.group
    services = (*group.services, *(service for task in group.tasks for service in task.services)) if group else ()
    checks = [check for service in services for check in service.checks]
    rules = [check.check_restart for check in sorted(checks, key=lambda check: check.name != check_name)]
    return next((format_duration(rule.grace / NANOSECONDS) for rule in rules if rule), "unknown length")


def _unless_offered(instance: Instance, result: Result, down: Sequence[str]) -> Result:
    """With no check to hide it, requests go to a task that is not there."""
    if not (down and instance.in_consul and instance.listed and isinstance(instance.checks, Found)):
        return result
    checks = instance.checks.value
    if any(check.service_id or check.status == "critical" for check in checks):
        return result
    text = f"Consul offers it with no check, but {result.text}"
    if result.state is not State.FAILS:
        return result._replace(text=text)
    return result._replace(text=text, reason=Reason.OFFERED_WITHOUT_TASK, cure=f"{result.cure}, and {_ADD_A_CHECK}")
