"""Runs the template engine, and looks for allocations that no daemon follows. Cluster scope only looks."""

import asyncio
import logging
import time
from dataclasses import dataclass

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_variables import list_variables
from reconciler.daemon.context import DaemonContext
from reconciler.jobs.services.declared_jobs import Jobs
from reconciler.jobs.templates.engine import TemplateEngine
from reconciler.jobs.templates.rollout import store
from reconciler.jobs.templates.rollout.unfollowed import allocations_and_clients, follows
from reconciler.model.jobs.edits import Edit
from reconciler.model.policy import Scope
from reconciler.model.read import Found, Unknown
from reconciler.model.report import TemplateState

log = logging.getLogger(__name__)

_ALLOCATIONS_PER_INTERVAL = 10  # Every daemon of a job looks, so for a large job each looks less often.
_FIX = "run `setup --templates` on that client, or give its daemon the job's file"


@dataclass(frozen=True)
class _Job:
    namespace: str
    id: str
    groups: frozenset[str]
    applied: bool


@dataclass
class _Look:
    again_at: float = 0.0
    suspects: frozenset[str] = frozenset()  # A daemon takes a moment to report a new allocation.
    unfollowed: tuple[str, ...] = ()


async def serve(context: DaemonContext) -> None:
    status = context.status

    def publish(states: tuple[TemplateState, ...], problems: tuple[str, ...]) -> None:
        status.templates, status.part_problems["templates"] = states, problems

    try:
        async with asyncio.TaskGroup() as tasks:
            engine = None
            if context.settings.scope is Scope.NODE:
                engine = TemplateEngine(context.settings, context.agents, context.database, context.watches, publish)
                tasks.create_task(engine.run(), name="templates")
                if isinstance(context.declared, Jobs):
                    tasks.create_task(_hand_over(context.declared, engine), name="template-jobs")
            if context.agents.nomad:
                await _look_for_unfollowed(context, context.agents.nomad, engine)
    finally:  # The status outlives a reload.
        status.templates = ()
        for part in ("edits", "unfollowed"):
            status.part_problems.pop(part, None)


async def _hand_over(jobs: Jobs, engine: TemplateEngine) -> None:
    changed = asyncio.Event()
    jobs.subscribe(changed)
    while True:
        changed.clear()
        if jobs.snapshot:
            engine.update(jobs.snapshot)
        await changed.wait()


async def _look_for_unfollowed(context: DaemonContext, nomad: Nomad, engine: TemplateEngine | None) -> None:
    looks: dict[_Job, _Look] = {}
    while True:
        await asyncio.sleep(context.settings.interval)
        jobs = _jobs_here(engine) if engine else await _every_job(context, nomad)
        if isinstance(jobs, Unknown):
            context.status.part_problems["edits"] = (f"edits cannot be read: {jobs}",)
            continue
        context.status.part_problems.pop("edits", None)
        looks = {job: looks.get(job) or _Look() for job in jobs}
        for job, look in looks.items():
            if time.monotonic() >= look.again_at:
                await _look(job, look, nomad, context.settings.interval if engine else 0.0)
        causes = tuple(cause for look in looks.values() for cause in look.unfollowed)
        for cause in set(causes).difference(context.status.part_problems.get("unfollowed", ())):
            log.warning("an allocation has no daemon", extra={"cause": cause})
        context.status.part_problems["unfollowed"] = causes


async def _look(job: _Job, look: _Look, nomad: Nomad, interval: float) -> None:
    read = await allocations_and_clients(nomad, job.namespace, job.id, job.groups)
    if isinstance(read, Found):
        running = [(each, client) for each, client in read.value if each.client_status == "running"]
        alone = [each for each, client in running if not follows(client, each.id, applied=job.applied)]
        look.unfollowed = tuple(
            f"no daemon follows the templates of {each.name} ({each.id[:8]}) on {each.node_name}; {_FIX}"
            for each in alone
            if each.id in look.suspects
        )
        look.suspects = frozenset(each.id for each in alone)
        look.again_at = time.monotonic() + interval * (len(read.value) // _ALLOCATIONS_PER_INTERVAL)


def _jobs_here(engine: TemplateEngine) -> set[_Job]:
    jobs = set()
    for rollout in engine.rollouts.of.values():
        records, edit = rollout.records, rollout.records.edit
        groups = frozenset(edit.groups if edit else [rollout.allocation.task_group])
        jobs.add(_Job(records.namespace, records.job, groups, applied=edit is not None))
    return jobs


async def _every_job(context: DaemonContext, nomad: Nomad) -> set[_Job] | Unknown:
    if context.status.standby:
        return set()
    jobs = set()
    if isinstance(places := await list_variables(nomad, store.EDITS), Unknown):
        return places
    # ACLs empty a list silently, but refuse a single record.
    for place in places.value or [store.edit_place("default", "any")]:
        if isinstance(edit := await store.read(nomad, place, Edit), Unknown):
            return edit
        if edit.value:
            jobs.add(_Job(place.namespace, edit.value.job, frozenset(edit.value.groups), applied=True))
    return jobs
