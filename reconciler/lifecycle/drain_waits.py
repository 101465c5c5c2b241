"""What a drain waits for, by group. Nomad's own output says only that it goes on."""

from collections.abc import Iterable

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_drain import DrainAllocation, Evaluation, evaluations
from reconciler.model.read import Found

_MOST_JOBS = 20


async def read_waits(nomad: Nomad, running: Iterable[DrainAllocation]) -> dict[str, str]:
    """Returns the cause by job and group."""
    groups = {(a.namespace, a.job_id, a.task_group): a for a in sorted(running, key=lambda a: not a.told_to_leave)}
    read: dict[tuple[str, str], list[Evaluation]] = {}
    waits = {}
    for (namespace, job, group), allocation in sorted(groups.items()):
        if (namespace, job) not in read and len(read) < _MOST_JOBS and _kind(allocation) == "service":
            listed = await evaluations(nomad, job, namespace)
            read[namespace, job] = listed.value if isinstance(listed, Found) else []
        waits[f"{job}.{group}"] = why_it_waits(allocation, read.get((namespace, job), []))
    return waits


def why_it_waits(allocation: DrainAllocation, of_job: list[Evaluation]) -> str:
    if allocation.desired_status != "run":
        return "its tasks are stopping, which takes up to their shutdown_delay and kill_timeout"
    if _kind(allocation) == "system":
        return "a system job is stopped last"
    if _kind(allocation) != "service":
        return "a batch job may run until the drain's deadline"
    failures = [
        e.failed[allocation.task_group]
        for e in sorted(of_job, key=lambda e: e.modify_index)
        if allocation.task_group in e.failed
    ]
    if failures and any(evaluation.status == "blocked" for evaluation in of_job):
        cure = "add a node that fits, or wait for the drain's deadline"
        return f"a replacement cannot be placed: {failures[-1].cause or 'no other node is eligible'}; {cure}"
    return "Nomad moves `migrate.max_parallel` at a time, and waits until the others are healthy"


def _kind(allocation: DrainAllocation) -> str:
    return allocation.job.type if allocation.job else "service"
