"""What two jobs may not both declare."""

from collections.abc import Iterable

from reconciler.jobs.files.parse.errors import quoted
from reconciler.model.errors import ConfigError
from reconciler.model.jobs.declared_job import DeclaredJob
from reconciler.model.jobs.declared_task import NomadConfig, Origin


class UniqueNames:
    """Refuses a job name, service ID or template destination that is declared twice."""

    def __init__(self) -> None:
        self._taken: dict[str, Origin] = {}

    def add(self, job: DeclaredJob) -> None:
        unique: dict[str, Origin] = {}
        for what, origin, fix in self._of(job):
            if first := self._taken.get(what) or unique.get(what):
                raise ConfigError(f"{origin}: duplicate {what}, first declared at {first}; {fix}")
            unique[what] = origin
        self._taken |= unique

    @staticmethod
    def _of(job: DeclaredJob) -> Iterable[tuple[str, Origin, str]]:
        yield f"job {quoted(job.name)}", job.origin, "rename one"
        for entry in job.entries:
            for entry_id, name in entry.names.items():
                yield f"service {quoted(name)} ({entry_id})", entry.origin, "give one another name or port"
        for task in job.tasks:
            for template in task.templates:
                its_own = f" of {task.key}" if "${" in template.destination else ""
                if template.in_task_folder and isinstance(config := task.config, NomadConfig):
                    its_own = f" of {'/'.join(filter(None, [config.namespace, config.job, config.group, config.task]))}"
                yield f"destination {template.destination}{its_own}", template.origin, "render each file once"
