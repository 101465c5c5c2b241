"""Lists the files to render: one for each template of a host's task, or one for each Nomad allocation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from reconciler.clients.nomad import Nomad
from reconciler.drivers.driver import Driver
from reconciler.drivers.factory import driver_for
from reconciler.drivers.nomad import NomadDriver
from reconciler.host.child_processes import child_environment
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.jobs.declared_task import DeclaredTask, NomadConfig, Template
from reconciler.model.jobs.environment import interpolate, references, variables
from reconciler.templates.language.source import TemplateError

_ALLOCATION_ID_VARIABLES = {"NOMAD_ALLOC_ID", "NOMAD_SHORT_ALLOC_ID"}


@dataclass(frozen=True)
class Target:
    """A running copy of a task. It reads the file, and is signalled when the file changes."""

    task: str
    driver: Driver
    environment: Mapping[str, str]
    allocation: str = ""
    leaving: bool = False

    @property
    def key(self) -> str:
        return f"{self.task}@{self.allocation}"


def task_and_allocation(target_key: str) -> tuple[str, str]:
    task, _, allocation = target_key.rpartition("@")
    return task, allocation


@dataclass(frozen=True)
class OutputFile:
    task: str
    template: Template  # Already interpolated.
    targets: tuple[Target, ...] = ()
    namespace: str = "default"
    owner: str = ""  # The file is removed when this allocation ends.
    problem: str = ""  # Why it cannot be rendered at all.

    @property
    def key(self) -> tuple[str, str]:
        return self.task, self.template.destination

    def target(self, key: str) -> Target | None:
        return next((target for target in self.targets if target.key == key), None)

    @property
    def environments(self) -> list[Mapping[str, str]]:
        """Leaves out allocations that are stopping, unless there are no others."""
        return [t.environment for t in self.targets if not t.leaving] or [t.environment for t in self.targets]


def on_host(task: DeclaredTask) -> list[OutputFile]:
    namespace = task.env.get("NOMAD_NAMESPACE", "default")
    target = Target(task.key, driver_for(task), child_environment({**task.node_variables, **task.env}))
    return [OutputFile(task.key, template, (target,), namespace) for template in task.templates]


def unplaced(task: DeclaredTask, problem: str = "") -> list[OutputFile]:
    """Returns placeholders, so that the status lists a Nomad task's templates while it has no allocation here."""
    return [OutputFile(task.key, template, problem=problem) for template in task.templates]


def in_nomad(task: DeclaredTask, nomad: Nomad, node: NomadNode, allocations: Iterable[Allocation]) -> list[OutputFile]:
    """`allocations` are those of the task's job on this node."""
    config = task.config
    assert isinstance(config, NomadConfig)
    outputs: dict[str, OutputFile] = {}
    for allocation in sorted(allocations, key=lambda allocation: allocation.create_index):
        running = next((t for t in allocation.group.tasks if t.name == config.task), None) if allocation.group else None
        if running is None:
            continue
        known = variables(allocation, node, running)
        known |= {name: interpolate(value, known) for name, value in task.env.items()}
        leaving = allocation.desired_status != "run" or allocation.ended
        target = Target(task.key, NomadDriver(nomad, config, allocation.id), known, allocation.id, leaving)
        for template in task.templates:
            owner = allocation.id if _ALLOCATION_ID_VARIABLES.intersection(references(template.destination)) else ""
            try:
                output = OutputFile(task.key, _interpolated(template, known), (), config.namespace, owner)
            except TemplateError as error:
                output = OutputFile(task.key, template, problem=str(error))
            earlier = outputs.get(output.template.destination, output)
            outputs[output.template.destination] = replace(output, targets=(*earlier.targets, target))
    return list(outputs.values())


def _interpolated(template: Template, known: Mapping[str, str]) -> Template:
    def path(text: str) -> str:
        if unknown := [name for name in references(text) if name not in known]:
            raise TemplateError(f"{template.origin}: the allocation has no variable {unknown[0]}, which {text} names")
        result = interpolate(text, known)
        # Whoever may submit the Nomad job chooses these values, and must not choose where this process writes.
        if result != text and (".." in PurePosixPath(result).parts or "\0" in result):
            raise TemplateError(f"{template.origin}: the allocation's variables lead {text} out of its folder")
        return result

    return replace(
        template,
        destination=path(template.destination),
        source=template.source and path(template.source),
        validate=tuple(interpolate(word, known) for word in template.validate),
    )
