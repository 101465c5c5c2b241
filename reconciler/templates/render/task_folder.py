"""Places a file in the folder of a task that Nomad runs, and finds Nomad's own block for the same file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from reconciler.model.jobs.declared_task import Template
from reconciler.model.jobs.environment import interpolate
from reconciler.model.jobs.nomad_blocks import why_written_again
from reconciler.model.jobs.placed_allocation import PlacedAllocation, PlacedTask
from reconciler.templates.language.source import TemplateError

CURE = "add once = true to that block in the Nomad job (Nomad 1.10.2 and later), or remove the block"


@dataclass(frozen=True)
class TaskFolder:
    """What is known of one file in an allocation's folder."""

    allocation_folder: str
    # Until the task has started, Nomad is still mounting folders, moving data into them and rendering its own blocks.
    ready: bool
    has_nomad_block: bool = False
    conflict: str = ""  # Why Nomad writes the file again while the task runs, with the cure.


def locate(
    template: Template, allocation: PlacedAllocation, task: PlacedTask, folder: str, known: Mapping[str, str]
) -> tuple[str, TaskFolder]:
    """Returns the file's path on the host. `folder` is the allocation's. Raises TemplateError."""
    path = os.path.normpath(PurePosixPath(folder, task.name, template.destination))
    if not _in_reach(path, folder, task):
        fix = 'begin it with "local/", "secrets/" or "../alloc/"'
        raise TemplateError(f"{template.origin}: {template.destination} is not in the task's folders; {fix}")
    ready = allocation.has_started(task.name) and allocation.task_states[task.name].state != "dead"
    for owner in allocation.tasks.values():
        for block in owner.templates:
            if _nomads_path(block.dest_path, folder, owner, known) != path:
                continue
            on_restart = owner is task and task.restart_policy and task.restart_policy.render_templates
            if on_restart and template.change_mode == "restart":
                why = "Nomad writes its own version at each restart, so the task would restart for ever"
                fix = 'use change_mode = "signal", or remove render_templates from the Nomad job'
                raise TemplateError(f"{template.origin}: {why}; {fix}")
            why = why_written_again(block, owner.templates)
            what = f"Nomad writes its own {block.dest_path} again whenever its data changes, since {why}"
            return path, TaskFolder(folder, ready, has_nomad_block=True, conflict=why and f"{what}; {CURE}")
    return path, TaskFolder(folder, ready)


def _in_reach(path: str, folder: str, task: PlacedTask) -> bool:
    return path.startswith((f"{folder}/{task.name}/", f"{folder}/alloc/"))


def _nomads_path(written: str, folder: str, task: PlacedTask, known: Mapping[str, str]) -> str:
    own = f"{folder}/{task.name}"
    on_host = {"NOMAD_ALLOC_DIR": f"{folder}/alloc", "NOMAD_TASK_DIR": f"{own}/local"}
    path = interpolate(written, {**known, **on_host, "NOMAD_SECRETS_DIR": f"{own}/secrets"})
    # Nomad puts any other absolute path below the task's folder too.
    return os.path.normpath(path if _in_reach(path, folder, task) else f"{own}/{path}")
