"""Reads a job's templates from Nomad."""

import json
import os
from typing import Annotated, Any

from pydantic import Field

from reconciler.clients.api import quoted, segment
from reconciler.clients.nomad import Nomad
from reconciler.declared.host_node import host_node
from reconciler.declared.parse.tasks import in_task_folder
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs.job import Job, TaskConfig, TaskGroup
from reconciler.model.jobs.placed_allocation import NomadBlock, PlacedAllocation, PlacedTask
from reconciler.model.jobs.task_variables import TaskVariables, of_nomad_task
from reconciler.model.payload import Payload, Slice, decoder
from reconciler.model.read import Absent, require


class NomadWait(Payload):
    min: int | None = None
    max: int | None = None


class NomadTemplate(NomadBlock):
    """Times are nanoseconds."""

    change_mode: str = "restart"
    change_signal: str = ""
    splay: int = 0
    perms: str = ""
    uid: int | None = None
    gid: int | None = None
    wait: NomadWait | None = None
    err_missing_key: bool = False

    @property
    def delimiters(self) -> tuple[str, str]:
        return self.left_delim or "{{", self.right_delim or "}}"

    @property
    def destination(self) -> str:
        """To Nomad, an absolute one is in the task's folder too."""
        return os.path.normpath(in_task_folder(self.dest_path).lstrip("/"))

    @property
    def text(self) -> str:
        """Nomad renders a byte order mark, which the daemon would take for an editor's and drop."""
        left, right = self.delimiters
        rest = self.embedded_tmpl.removeprefix("\ufeff")
        return rest if rest == self.embedded_tmpl else f'{left} "\\ufeff" {right}{rest}'


class NomadLifecycle(Payload):
    hook: str = ""
    sidecar: bool = False


class NomadDriverConfig(TaskConfig):
    """Nomad stores a driver's settings without checking them."""

    volumes: Annotated[Any, Field(alias="volumes")] = None
    mount: Annotated[Any, Field(alias="mount")] = None
    mounts: Annotated[Any, Field(alias="mounts")] = None


class NomadTask(PlacedTask):
    config: NomadDriverConfig | None = None
    templates: Slice[NomadTemplate] = ()
    lifecycle: NomadLifecycle | None = None

    def mounted(self) -> set[str]:
        """The sources of a container's bind mounts."""
        lists = (self.config.volumes, self.config.mount, self.config.mounts) if self.config else ()
        mounts = [mount for each in lists if isinstance(each, list) for mount in each]
        sources = (str(mount.get("source") if isinstance(mount, dict) else mount).partition(":")[0] for mount in mounts)
        return {os.path.normpath(in_task_folder(source)) for source in sources}


class NomadGroup(TaskGroup):
    tasks: Slice[NomadTask] = ()


class NomadJob(Job):
    task_groups: Slice[NomadGroup] = ()
    periodic: dict[str, Any] | None = None
    parameterized_job: dict[str, Any] | None = None
    dispatched: bool = False

    def variables_of(self, group: NomadGroup, task: NomadTask) -> TaskVariables:
        """Tells which names `env` will know in a running allocation. The values are stand-ins."""
        fields = dict.fromkeys(["ID", "Name", "ClientStatus", "DesiredStatus"], "any")
        started = {"TaskGroup": group.name, "TaskStates": {task.name: {"State": "running", "StartedAt": "now"}}}
        job = self.model_dump(mode="json", by_alias=True)
        allocation = decoder(PlacedAllocation)(json.dumps({**fields, **started, "Job": job}))
        return of_nomad_task(allocation, host_node(), task, "/any", {})


async def read_job(nomad: Nomad, job_id: str, namespace: str) -> NomadJob:
    read = await nomad.find(
        f"/v1/job/{segment(job_id)}",
        NomadJob,
        needs=f'namespace {quoted(namespace)} {{ capabilities = ["read-job"] }}',
        absent=lambda answer: answer.text == "job not found",
        query={"namespace": namespace},
    )
    if isinstance(read, Absent):
        fix = "give its whole ID, as `nomad job status` lists it, and its --namespace"
        raise ReconcilerError(f"Nomad has no job {quoted(job_id)} in the namespace {quoted(namespace)}; {fix}")
    job = require(read)
    if job.periodic is not None or (job.parameterized_job is not None and not job.dispatched):
        raise ReconcilerError(f"{quoted(job_id)} only starts other jobs, so it has no running task to adopt")
    return job
