"""Places a file in the folder of a task that Nomad runs, and finds Nomad's own block for the same file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from reconciler.jobs.templates.language.source import TemplateError
from reconciler.model.jobs.declared_task import Template
from reconciler.model.jobs.environment import interpolate
from reconciler.model.jobs.nomad_blocks import (
    ADD_ONCE,
    validate_command,
    validate_key,
    why_written_again,
    with_settings_of,
)
from reconciler.model.jobs.nomad_job import NomadBlock, NomadTask, block_name
from reconciler.model.jobs.placed_allocation import PlacedAllocation


@dataclass(frozen=True)
class TaskFolder:
    """What is known of one file in an allocation's folder."""

    allocation_folder: str
    task: str
    # Until the task has started, Nomad is still mounting folders, moving data into them and rendering its own blocks.
    ready: bool
    runs: bool  # False between two restarts.
    isolated: bool  # The task has a root folder of its own, with /local, /secrets and /alloc.
    user: str
    name: str  # Of Nomad's block for the file, whether or not there is one.
    block: NomadBlock | None = None
    validate: tuple[str, ...] = ()  # From the Nomad job, so it runs only inside the task.
    conflict: str = ""  # Why Nomad writes the file again while the task runs, with the cure.

    @property
    def path(self) -> str:
        return f"{self.allocation_folder}/{self.task}"


def locate(
    template: Template, allocation: PlacedAllocation, task: NomadTask, folder: str, known: Mapping[str, str]
) -> tuple[Template, TaskFolder]:
    """Returns the template with the file's path on the host, and with the settings of Nomad's block.

    `folder` is the allocation's. Raises TemplateError.
    """
    path = os.path.normpath(PurePosixPath(folder, task.name, template.destination))
    if not _in_reach(path, folder, task):
        fix = 'begin it with "local/", "secrets/" or "../alloc/"'
        raise TemplateError(f"{template.origin}: {template.destination} is not in the task's folders; {fix}")
    ready = allocation.has_started(task.name) and allocation.task_states[task.name].state != "dead"
    name = block_name(allocation.task_group, task.name, template.destination)
    runs = ready and allocation.task_states[task.name].state == "running"
    place = TaskFolder(folder, task.name, ready, runs, task.driver != "raw_exec", task.user, name)
    template = replace(template, destination=path)
    for owner in allocation.tasks.values():
        for block in owner.templates:
            if _nomads_path(block.dest_path, folder, owner, known) == path:
                place = replace(place, name=block_name(allocation.task_group, owner.name, block.dest_path), block=block)
                return _beside_block(with_settings_of(block, template), place, task, owner, known)
    return template, place


def _beside_block(
    template: Template, place: TaskFolder, task: NomadTask, owner: NomadTask, known: Mapping[str, str]
) -> tuple[Template, TaskFolder]:
    block = place.block
    assert block
    on_restart = owner is task and task.restart_policy and task.restart_policy.render_templates
    if on_restart and template.change_mode == "restart":
        why = "Nomad writes its own version at each restart, so the task would restart for ever"
        fix = 'use change_mode = "signal", or remove render_templates from the Nomad job'
        raise TemplateError(f"{template.origin}: {why}; {fix}")
    try:
        validate = tuple(interpolate(word, known) for word in validate_command(task, block))
    except ValueError:
        raise TemplateError(f"the task's meta {validate_key(block)} has an unclosed quote; correct it") from None
    why = why_written_again(block, owner.templates)
    what = f"Nomad writes its own {block.dest_path} again whenever its data changes, since {why}"
    return template, replace(place, validate=validate, conflict=why and f"{what}; {ADD_ONCE}")


def _in_reach(path: str, folder: str, task: NomadTask) -> bool:
    return path.startswith((f"{folder}/{task.name}/", f"{folder}/alloc/"))


def _nomads_path(written: str, folder: str, task: NomadTask, known: Mapping[str, str]) -> str:
    own = f"{folder}/{task.name}"
    on_host = {"NOMAD_ALLOC_DIR": f"{folder}/alloc", "NOMAD_TASK_DIR": f"{own}/local"}
    path = interpolate(written, {**known, **on_host, "NOMAD_SECRETS_DIR": f"{own}/secrets"})
    # Nomad puts any other absolute path below the task's folder too.
    return os.path.normpath(path if _in_reach(path, folder, task) else f"{own}/{path}")
