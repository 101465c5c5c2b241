"""Reads a job's templates from Nomad."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from reconciler.clients.api import quoted, segment
from reconciler.clients.nomad import Nomad
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs.placed_allocation import NomadBlock
from reconciler.model.payload import Map, Payload, Slice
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


class NomadRestartPolicy(Payload):
    render_templates: bool = False


class NomadTask(Payload):
    name: str
    config: Map[Any] = Field(default_factory=dict)
    templates: Slice[NomadTemplate] = ()
    restart_policy: NomadRestartPolicy | None = None

    def mounted(self) -> Iterator[str]:
        """The sources of a container's bind mounts."""
        for volume in self.config.get("volumes") or ():
            yield str(volume).partition(":")[0]
        for mount in (*(self.config.get("mount") or ()), *(self.config.get("mounts") or ())):
            if isinstance(mount, dict):
                yield str(mount.get("source", ""))


class NomadGroup(Payload):
    name: str
    tasks: Slice[NomadTask] = ()


class NomadJob(Payload):
    id: str
    namespace: str
    task_groups: Slice[NomadGroup]
    periodic: dict[str, Any] | None = None
    parameterized_job: dict[str, Any] | None = None
    dispatched: bool = False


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
