"""Says why a service has no instance at all: its job cannot be placed, or its allocation has failed."""

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_drain import evaluations
from reconciler.clients.nomad_tasks import detailed_allocation, find_job, job_allocations
from reconciler.model.jobs.job import Job, TaskGroup
from reconciler.model.payload import FastPayload
from reconciler.model.read import Found
from reconciler.plan.traffic.results import alloc_command, one_line

_MOST_JOBS = 200
_NOT_REPLACED = 'ClientStatus == "failed" and DesiredStatus == "run" and NextAllocation == ""'
_FAILURES = {
    "Terminated",
    "Driver Failure",
    "Setup Failure",
    "Failed Validation",
    "Failed Artifact Download",
    "Killing",
}


class _OfJob(FastPayload):
    namespace: str
    job_id: str


class _Job(Job):
    stop: bool = False


async def why_nothing_runs(nomad: Nomad, service: str) -> list[str]:
    """A line for each group that is seen to declare the service, and to have no allocation.

    The shipped policy may not list jobs, so it finds them by their failures.
    """
    failed = await nomad.allocations(list[_OfJob], filter=_NOT_REPLACED, task_states="false")
    reads = (failed, await nomad.blocked_evaluations(list[_OfJob]))
    jobs = {(each.namespace, each.job_id) for read in reads if isinstance(read, Found) for each in read.value}
    lines = []
    for namespace, job_id in sorted(jobs)[:_MOST_JOBS]:
        if not isinstance(job := await find_job(nomad, job_id, namespace, _Job), Found) or job.value.stop:
            continue
        for group in (group for group in job.value.task_groups if _declares(group, service)):
            if cause := await _cause(nomad, job.value, group.name):
                lines.append(f"the group {group.name} of the job {job_id} {cause}")
    return lines


def _declares(group: TaskGroup, service: str) -> bool:
    of_tasks = (each for task in group.tasks for each in task.services)
    return any(each.name == service for each in (*group.services, *of_tasks))


async def _cause(nomad: Nomad, job: Job, group: str) -> str:
    past = await job_allocations(nomad, job.id, job.namespace, ended=True)
    own = [each for each in past.value if each.task_group == group] if isinstance(past, Found) else None
    if own is None or any(each.meant_to_run for each in own):
        return ""
    listed = await evaluations(nomad, job.id, job.namespace)
    tried = sorted(listed.value, key=lambda each: each.modify_index) if isinstance(listed, Found) else []
    failures = [each.failed[group] for each in tried if group in each.failed]
    if failures and any(each.status == "blocked" for each in tried):
        return (
            f"cannot be placed: {failures[-1].cause or 'no node is eligible'}; add a node that fits, or change the job"
        )
    last = max(own, key=lambda each: each.create_index, default=None)
    read = await detailed_allocation(nomad, last.id) if last and last.client_status == "failed" else None
    if not isinstance(read, Found):
        return "has no allocation that runs; see `nomad job status`"
    events = [event for task in read.value.tasks for event in read.value.events_of(task) if event.type in _FAILURES]
    cause = min(events, key=lambda event: (event.type == "Killing", -event.time), default=None)
    said = f', and Nomad said "{one_line(cause.display_message)}"' if cause else ""
    return f"has failed and is not replaced yet{said}; see {alloc_command('status', read.value)}"
