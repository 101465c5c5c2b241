"""The part of Nomad's API that templates use: jobs, where a task's files are, and how to signal or restart it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import Field

from reconciler.clients.api import quoted, segment
from reconciler.clients.diagnosis import NOMAD_AGENT_READ
from reconciler.clients.http.transport import Response
from reconciler.clients.nomad import READ_JOB, Nomad
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.jobs.detailed_allocation import DetailedAllocation
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.payload import Map, Payload
from reconciler.model.read import Fault, Found, FoundOrUnknown, Read, Unknown

NO_CLIENT = Unknown(
    Fault.UNREACHABLE,
    "this host's Nomad client was not found",
    "check that it runs, and that NOMAD_ADDR or the first of nomad.addresses is its address",
    "nomad",
)
T = TypeVar("T")


class _Client(Payload):
    alloc_dir: str = ""
    state_dir: str = ""


class _Acl(Payload):
    enabled: bool = True


class _Config(Payload):
    client: _Client | None = None
    data_dir: str = ""
    acl: _Acl | None = None


class _Agent(Payload):
    config: Annotated[_Config, Field(alias="config")]
    stats: Annotated[Map[Map[str]], Field(alias="stats")] = Field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ClientSetUp:
    allocations_folder: str
    state_file: str
    acls: bool


class ListedAllocation(Allocation, kw_only=True):
    node_name: str = ""
    job_version: int = 0


class Deployment(Payload):
    id: str
    status: str
    job_version: int

    @property
    def has_ended(self) -> bool:
        return self.status in {"successful", "failed", "cancelled"}


class NomadCheck(Payload):
    status: str
    check: str
    id: str = ""
    service: str = ""
    output: str = ""  # It may hold secrets.
    status_code: int = 0


async def client_set_up(nomad: Nomad, node: NomadNode) -> FoundOrUnknown[ClientSetUp]:
    agent = await nomad.get("/v1/agent/self", _Agent, needs=NOMAD_AGENT_READ)
    if isinstance(agent, Unknown):
        return agent
    if agent.value.stats.get("client", {}).get("node_id") != node.id:
        return NO_CLIENT
    config = agent.value.config
    client, acl = config.client or _Client(), config.acl or _Acl()
    if folder := client.alloc_dir or (config.data_dir and f"{config.data_dir}/alloc"):
        state = client.state_dir or f"{config.data_dir}/client"
        return Found(ClientSetUp(os.path.normpath(folder), f"{state}/state.db", acl.enabled))
    return Unknown(Fault.LOCAL, "the Nomad client has no data_dir, as under -dev", "start it with -data-dir", "nomad")


async def placed_allocation(nomad: Nomad, allocation: str) -> FoundOrUnknown[PlacedAllocation]:
    return await nomad.get(f"/v1/allocation/{segment(allocation)}", PlacedAllocation, needs=READ_JOB)


async def detailed_allocation(nomad: Nomad, allocation: str) -> Read[DetailedAllocation]:
    path = f"/v1/allocation/{segment(allocation)}"
    return await nomad.find(path, DetailedAllocation, needs=READ_JOB, absent=lambda a: a.text == "alloc not found")


async def nomad_checks(nomad: Nomad, allocation: str) -> FoundOrUnknown[list[NomadCheck]]:
    """The checks of the allocation's services in Nomad's own registry."""
    path = f"/v1/client/allocation/{segment(allocation)}/checks"
    answer = await nomad.send("GET", path)
    if isinstance(answer, Response) and answer.status == 404 and "No path to node" in answer.text:
        return Unknown(Fault.UNREACHABLE, "Nomad's servers cannot reach its client", "check that it runs", "nomad")
    read = nomad.decode(answer, path, dict[str, NomadCheck], READ_JOB)
    return Found(list(read.value.values())) if isinstance(read, Found) else read


async def job_allocations(
    nomad: Nomad, job_id: str, namespace: str, *, ended: bool = False
) -> FoundOrUnknown[list[ListedAllocation]]:
    """Those that run or are about to, and with `ended` the others too."""
    path, query = f"/v1/job/{segment(job_id)}/allocations", {"namespace": namespace}
    read = await nomad.get(path, list[ListedAllocation], needs=_read_job(namespace), query=query)
    return Found([each for each in read.value if ended or each.meant_to_run]) if isinstance(read, Found) else read


async def job_deployments(nomad: Nomad, job_id: str, namespace: str) -> FoundOrUnknown[list[Deployment]]:
    path, query = f"/v1/job/{segment(job_id)}/deployments", {"namespace": namespace}
    return await nomad.get(path, list[Deployment], needs=_read_job(namespace), query=query)


async def plan_job(nomad: Nomad, job: Mapping[str, Any], shape: type[T]) -> FoundOrUnknown[T]:
    """What `nomad job plan` asks. It changes nothing."""
    path, namespace = f"/v1/job/{segment(job['ID'])}/plan", job["Namespace"]
    answer = await nomad.send("POST", path, {"namespace": namespace}, {"Job": job, "Diff": True})
    if isinstance(answer, Response) and answer.status in {400, 500} and not answer.outage:
        return Unknown(Fault.BAD_ANSWER, f"Nomad refuses the job: {answer.text}", source="nomad")
    return nomad.decode(answer, path, shape, f'namespace {quoted(namespace)} {{ capabilities = ["submit-job"] }}')


def _read_job(namespace: str) -> str:
    return f'namespace {quoted(namespace)} {{ capabilities = ["read-job"] }}'


async def act_on_task(
    nomad: Nomad, namespace: str, allocation: str, action: str, body: dict[str, str], timeout: float
) -> FoundOrUnknown[None]:
    """`action` is "signal" or "restart"."""
    path = f"/v1/client/allocation/{segment(allocation)}/{action}"
    answer = await nomad.send("POST", path, {"namespace": namespace}, body, timeout)
    if isinstance(answer, Response) and answer.status == 200:
        return Found(None)
    needs = f'namespace {quoted(namespace)} {{ capabilities = ["read-job", "alloc-lifecycle"] }}'
    failure = nomad.failure(answer, path, needs)
    # The token is valid: it has just been used to ask whether the task runs.
    return nomad.denied(needs, f"may not {action} the task") if failure.fault is Fault.DENIED else failure


async def find_job(nomad: Nomad, job_id: str, namespace: str, shape: type[T]) -> Read[T]:
    return await nomad.find(
        f"/v1/job/{segment(job_id)}",
        shape,
        needs=_read_job(namespace),
        absent=lambda answer: answer.text == "job not found",
        query={"namespace": namespace},
    )
