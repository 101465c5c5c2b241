"""Finds the allocations whose templates no daemon follows. Their files have neither the edit nor current data."""

import time
from collections.abc import Collection

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import ListedAllocation, job_allocations
from reconciler.jobs.templates.rollout import store
from reconciler.model.jobs.edits import ClientStatus
from reconciler.model.read import Found, FoundOrUnknown, Unknown


def follows(client: ClientStatus | None, allocation: str, *, applied: bool) -> bool:
    """`applied` is false for a job that is only declared in a jobs folder."""
    if client is None or not client.is_alive(time.time()):
        return False
    return client.follows_edits if applied else allocation in client.allocations


async def allocations_and_clients(
    nomad: Nomad, namespace: str, job: str, groups: Collection[str]
) -> FoundOrUnknown[list[tuple[ListedAllocation, ClientStatus | None]]]:
    """The groups' allocations, each with the status of its client's daemon."""
    if isinstance(listed := await job_allocations(nomad, job, namespace), Unknown):
        return listed
    allocations = sorted((each for each in listed.value if each.task_group in groups), key=lambda each: each.name)
    clients, found = await store.read_clients(nomad, (each.node_id for each in allocations)), []
    for allocation in allocations:
        if isinstance(client := clients[allocation.node_id], Unknown):
            return client
        found.append((allocation, client.value))
    return Found(found)
