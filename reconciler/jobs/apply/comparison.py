"""Sets a job file against the running job: the text of each block, and whatever else differs."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import plan_job
from reconciler.model.jobs.nomad_job import NomadJob, block_name
from reconciler.model.payload import Payload, Slice
from reconciler.model.read import require

_Json = dict[str, Any]


class _Difference(Payload):
    """Its values are left out: they may be secrets."""

    type: str = "None"
    name: str = ""
    own_fields: Slice["_Difference"] = Field((), alias="Fields")
    objects: Slice["_Difference"] = ()
    task_groups: Slice["_Difference"] = ()
    tasks: Slice["_Difference"] = ()

    def paths(self) -> list[str]:
        """A group also counts as edited if the scheduler merely has work for it, so only what is below it counts."""
        if self.type != "Edited":
            return [] if self.type == "None" else [self.name]
        below = [field.name for field in self.own_fields if field.type != "None"]
        below += [path for part in (*self.objects, *self.task_groups, *self.tasks) for path in part.paths()]
        return [f"{self.name}/{path}".removeprefix("/") for path in below]


class _Plan(Payload):
    diff: _Difference


def texts_in(file: Mapping[str, Any]) -> dict[str, str]:
    """By block."""
    return {name: block.get("EmbeddedTmpl") or "" for name, block in _blocks(file)}


async def other_differences(nomad: Nomad, file: _Json, running: NomadJob, *, preserve_counts: bool) -> list[str]:
    """Asks Nomad's planner about the file with the running job's texts, since only Nomad knows its own defaults."""
    job, running_blocks = copy.deepcopy(file), [(name, block) for name, _, block in running.blocks()]
    for name, block in _blocks(job):
        same = [each for other, each in running_blocks if other == name]
        if len(same) == 1 and same[0].embedded_tmpl and block.get("EmbeddedTmpl"):
            block["EmbeddedTmpl"] = same[0].embedded_tmpl
    counts = {group.name: group.count for group in running.task_groups} if preserve_counts else {}
    for group in job.get("TaskGroups") or ():
        group["Count"] = counts.get(group["Name"], group.get("Count"))
    return require(await plan_job(nomad, job, _Plan)).diff.paths()


def _blocks(file: Mapping[str, Any]) -> Iterator[tuple[str, _Json]]:
    for group in file.get("TaskGroups") or ():
        for task in group.get("Tasks") or ():
            for block in task.get("Templates") or ():
                yield block_name(group["Name"], task["Name"], block.get("DestPath") or ""), block
