"""Makes the tasks of a job that was given to `apply` look like declared ones, so that one engine serves both."""

from collections.abc import Iterator

from reconciler.model.jobs.declared_task import DeclaredTask, NomadConfig, Origin, Template
from reconciler.model.jobs.edits import Edit
from reconciler.model.jobs.nomad_blocks import why_left_to_nomad, why_written_again
from reconciler.model.jobs.nomad_job import block_name
from reconciler.model.jobs.placed_allocation import PlacedAllocation


def applied_tasks(allocation: PlacedAllocation, edit: Edit) -> Iterator[DeclaredTask]:
    """The blocks are the allocation's own. An edit can only replace the text of one."""
    job, group, namespace = allocation.submitted_job, allocation.task_group, allocation.namespace
    for task in allocation.tasks.values():
        templates = tuple(
            Template(block.destination, source=block.source_path or None, origin=Origin(name, 0))
            for block in task.templates
            if (name := block_name(group, task.name, block.dest_path)) not in edit.left_to_nomad
            if not (why_left_to_nomad(task, block) or why_written_again(block, task.templates))
        )
        if templates:
            config = NomadConfig(job, task.name, namespace, group)
            yield DeclaredTask(f"{job}@{namespace}", group, task.name, config, templates=templates, applied=True)
