"""An allocation with the further fields that say why its services get no traffic. It is read only in doubt."""

from reconciler.model.allocation import DeploymentStatus
from reconciler.model.jobs.job import Check, Identity, Service
from reconciler.model.jobs.nomad_job import NomadGroup, NomadJob, NomadTask
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.payload import Slice


class AddressedCheck(Check):
    address_mode: str = ""


class _Service(Service):
    checks: Slice[AddressedCheck] = ()


class DetailedTask(NomadTask):
    services: Slice[_Service] = ()
    identities: Slice[Identity] = ()


class _Group(NomadGroup):
    services: Slice[_Service] = ()
    tasks: Slice[DetailedTask] = ()


class _Job(NomadJob):
    task_groups: Slice[_Group] = ()


class DetailedAllocation(PlacedAllocation, kw_only=True):
    job: _Job | None = None
    previous_allocation: str = ""

    @property
    def is_an_unproven_replacement(self) -> bool:
        """In a deployment or a drain, or after a failure, until Nomad has judged its health."""
        status = self.deployment_status or DeploymentStatus()
        return status.healthy is None and bool(self.previous_allocation or status.canary)

    def task(self, name: str) -> DetailedTask | None:
        task = self.tasks.get(name)
        return task if isinstance(task, DetailedTask) else None
