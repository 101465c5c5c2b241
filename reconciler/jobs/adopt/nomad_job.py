"""Reads a job's templates from Nomad, and what has been published for them."""

import json

from reconciler.clients.agents import Agents
from reconciler.clients.api import quoted
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import find_job
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.templates.data.cache import QueryCache
from reconciler.jobs.templates.render.sources import source_query, text_from
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs.declared_task import Template
from reconciler.model.jobs.nomad_job import NomadGroup, NomadJob, NomadTask
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.jobs.task_variables import TaskVariables, of_nomad_task
from reconciler.model.payload import decoder
from reconciler.model.read import Absent, Unknown, require


def variables_of(job: NomadJob, group: NomadGroup, task: NomadTask) -> TaskVariables:
    """Tells which names `env` will know in a running allocation. The values are stand-ins."""
    fields = dict.fromkeys(["ID", "Name", "ClientStatus", "DesiredStatus"], "any")
    started = {"TaskGroup": group.name, "TaskStates": {task.name: {"State": "running", "StartedAt": "now"}}}
    whole = {**fields, **started, "Job": job.model_dump(mode="json", by_alias=True)}
    return of_nomad_task(decoder(PlacedAllocation)(json.dumps(whole)), host_node(), task, "/any", {})


async def read_job(nomad: Nomad, job_id: str, namespace: str) -> NomadJob:
    read = await find_job(nomad, job_id, namespace, NomadJob)
    if isinstance(read, Absent):
        fix = "give its whole ID, as `nomad job status` lists it, and its --namespace"
        raise ReconcilerError(f"Nomad has no job {quoted(job_id)} in the namespace {quoted(namespace)}; {fix}")
    job = require(read)
    if job.only_starts_others:
        raise ReconcilerError(f"{quoted(job_id)} only starts other jobs, so it has no running task to adopt")
    return job


async def published_text(agents: Agents, template: Template, namespace: str) -> str | Unknown | None:
    """What its key or variable holds. None if there is none."""
    if not (template.source_key or template.source_variable) or not (query := source_query(template, namespace)):
        return None
    answer = (await QueryCache(agents).get(lambda: None, [query]))[query]
    if isinstance(answer, Unknown):
        return answer
    return text.source.text if (text := text_from(template, answer)) else None
