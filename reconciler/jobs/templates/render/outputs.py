"""Lists the files to render: one for each template of a host's task, or one for each Nomad allocation."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import ClientSetUp
from reconciler.host.child_processes import child_environment
from reconciler.jobs.drivers.driver import Driver
from reconciler.jobs.drivers.factory import driver_for
from reconciler.jobs.drivers.nomad import NomadDriver
from reconciler.jobs.templates.language.source import TemplateError
from reconciler.jobs.templates.render.destination import Destination
from reconciler.jobs.templates.render.sources import Environment, shared_source
from reconciler.jobs.templates.render.task_folder import TaskFolder, locate
from reconciler.jobs.templates.render.task_tokens import TaskTokens
from reconciler.model.allocation import NomadNode
from reconciler.model.jobs.declared_task import DeclaredTask, NomadConfig, Template
from reconciler.model.jobs.environment import interpolate, references
from reconciler.model.jobs.placed_allocation import PlacedAllocation
from reconciler.model.jobs.task_variables import TaskVariables, of_nomad_task, without_process_environment
from reconciler.model.read import Found, FoundOrUnknown, Unknown

_ALLOCATION_ID_VARIABLES = {"NOMAD_ALLOC_ID", "NOMAD_SHORT_ALLOC_ID"}
_FOLDER_VARIABLES = {"NOMAD_ALLOC_DIR", "NOMAD_TASK_DIR", "NOMAD_SECRETS_DIR"}


@dataclass(frozen=True)
class Target:
    """A running copy of a task. It reads the file, and is signalled when the file changes."""

    task: str
    driver: Driver
    variables: TaskVariables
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
    template: Template  # Already interpolated, and with the destination's path on the host.
    targets: tuple[Target, ...] = ()
    namespace: str = "default"
    owner: str = ""  # The file is removed when this allocation ends.
    problem: str = ""  # Why it cannot be rendered at all.
    task_folder: TaskFolder | None = None
    allocations_folder: str = ""  # The Nomad client's, if known.
    failed_read: Unknown | None = None  # If that is the problem.
    nomad_task: str = ""
    applied: bool = False  # It is a block of a job that was given to `apply`.
    tokens: TaskTokens | None = None  # None for the daemon's.

    @property
    def allocation(self) -> str:
        """The one that is the first to get a new text. Empty for a host's task."""
        return next((target.allocation for target in sorted(self.targets, key=lambda target: target.leaving)), "")

    @property
    def destination(self) -> Destination:
        return Destination(
            Path(self.template.destination), self.task_folder.allocation_folder if self.task_folder else ""
        )

    @property
    def conflict(self) -> str:
        return self.task_folder.conflict if self.task_folder else ""

    @property
    def key(self) -> tuple[str, str]:
        return self.task, self.template.destination

    def target(self, key: str) -> Target | None:
        return next((target for target in self.targets if target.key == key), None)

    @property
    def environments(self) -> list[Mapping[str, str]]:
        """Leaves out allocations that are stopping, unless there are no others."""
        return [Environment(t.variables) for t in [t for t in self.targets if not t.leaving] or self.targets]


def namespace_of(task: DeclaredTask) -> str:
    return task.config.namespace if isinstance(task.config, NomadConfig) else task.env.get("NOMAD_NAMESPACE", "default")


def on_host(task: DeclaredTask) -> list[OutputFile]:
    namespace, own = namespace_of(task), {**task.node_variables, **task.env}
    outputs = []
    for template in task.templates:
        shared = shared_source(template, namespace)
        known = without_process_environment(own) if shared else TaskVariables(child_environment(own))
        outputs.append(OutputFile(task.key, template, (Target(task.key, driver_for(task), known),), namespace))
    return outputs


def unplaced(task: DeclaredTask, problem: str = "") -> list[OutputFile]:
    """Returns placeholders, so that the status lists a Nomad task's templates while it has no allocation here."""
    return [OutputFile(task.key, template, problem=problem) for template in task.templates]


def in_nomad(
    task: DeclaredTask,
    nomad: Nomad,
    node: NomadNode,
    allocations: Iterable[PlacedAllocation],
    client: FoundOrUnknown[ClientSetUp],
    *,
    trusted: bool,
) -> list[OutputFile]:
    """`allocations` are those of the task's job on this node. A `trusted` job's templates get the daemon's tokens."""
    config = task.config
    assert isinstance(config, NomadConfig)
    set_up = client.value if isinstance(client, Found) else None
    top = set_up.allocations_folder if set_up else ""
    outputs: dict[tuple[int, str], OutputFile] = {}
    for allocation in sorted(allocations, key=lambda allocation: allocation.create_index):
        running = allocation.tasks.get(config.task)
        if running is None or config.group not in {"", allocation.task_group}:
            continue
        folder = top and f"{top}/{allocation.id}"
        known = of_nomad_task(allocation, node, running, folder, task.env)
        target = Target(task.key, NomadDriver(nomad, config, allocation.id), known, allocation.id, allocation.leaving)
        for number, template in enumerate(task.templates):
            try:
                filled = _interpolated(template, known.values)
                output = OutputFile(task.key, filled, (), config.namespace, allocations_folder=top)
                needs_folder = template.in_task_folder or _may_be_in_folder_of(allocation, filled)
                if needs_folder and isinstance(client, Unknown):
                    raise TemplateError(f"the task's folder was not found: {client}", client)
                if template.in_task_folder or (top and filled.destination.startswith(f"{top}/")):
                    located, place = locate(filled, allocation, running, folder, known.values)
                    output = replace(output, template=located, task_folder=place)
                elif _ALLOCATION_ID_VARIABLES.intersection(references(template.destination)):
                    output = replace(output, owner=allocation.id)
                # A text that root has put on this host, for a file that is not the job's, is root's own choice.
                is_the_jobs = shared_source(filled, config.namespace) or (
                    output.task_folder and output.task_folder.block
                )
                if is_the_jobs and not trusted:
                    output = replace(output, tokens=TaskTokens.of(allocation, running, set_up))
            except TemplateError as error:
                output = OutputFile(task.key, template, problem=str(error), failed_read=error.read)
            key = number, output.template.destination
            targets = (*outputs.get(key, output).targets, target)
            outputs[key] = replace(output, targets=targets, nomad_task=config.task, applied=task.applied)
    return list(outputs.values())


def _may_be_in_folder_of(allocation: PlacedAllocation, template: Template) -> bool:
    """A task could put a symlink there, so such a path must not pass for a host's file while the folder is unknown."""
    own = [f"/{allocation.id}/{name}/" for name in ("alloc", *allocation.tasks)]
    return any(part in path for path in (template.destination, template.source or "") for part in own)


def each_file_once(outputs: Iterable[OutputFile]) -> Iterator[OutputFile]:
    """Fails a template whose file an earlier one has. Only an allocation shows that, so job files cannot be checked."""
    writers: dict[str, OutputFile] = {}
    for output in outputs:
        path, origin = output.template.destination, output.template.origin
        first = writers.setdefault(path, output) if output.targets and not output.problem else output
        problem = f"{origin}: the template at {first.template.origin} writes {path} too; render each file once"
        yield output if first is output else replace(output, problem=problem)


def _interpolated(template: Template, known: Mapping[str, str]) -> Template:
    def path(text: str) -> str:
        if unknown := [name for name in references(text) if name not in known]:
            raise TemplateError(f"{template.origin}: the allocation has no variable {unknown[0]}, which {text} names")
        if folders := _FOLDER_VARIABLES.intersection(references(text)):
            raise TemplateError(f"{template.origin}: {min(folders)} can only begin a destination, unlike in {text}")
        result = interpolate(text, known)
        # Whoever may submit the Nomad job chooses these values, and must not choose where this process writes.
        if result != text and (_steps_up(result) > _steps_up(text) or "\0" in result):
            raise TemplateError(f"{template.origin}: the allocation's variables lead {text} out of its folder")
        return result

    return replace(
        template,
        destination=path(template.destination),
        source=template.source and path(template.source),
        validate=tuple(interpolate(word, known) for word in template.validate),
    )


def _steps_up(path: str) -> int:
    return PurePosixPath(path).parts.count("..")
