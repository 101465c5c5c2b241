"""A job file, interpolated and checked: the tasks that it names, and the entries that they should have in Consul."""

from dataclasses import dataclass
from typing import Any

from reconciler.model.jobs.declared_task import DeclaredTask, Origin
from reconciler.model.jobs.job import Check, Service


@dataclass(frozen=True, slots=True)
class DeclaredCheck:
    id: str  # A hash of what Consul is told, so that a changed check is another check.
    service: str
    check: Check
    runs_in: DeclaredTask | None  # For a script.
    restarts: tuple[DeclaredTask, ...]


@dataclass(frozen=True, slots=True)
class DeclaredEntry:
    id: str
    service: Service
    tasks: tuple[DeclaredTask, ...]  # It is registered while any of them runs.
    checks: tuple[DeclaredCheck, ...]
    request: dict[str, Any]  # For /v1/agent/service/register.
    identity: str  # Names its token and the token's file. Empty without `connect`.
    origin: Origin

    @property
    def names(self) -> dict[str, str]:
        return self.service.names(self.id)


@dataclass(frozen=True, slots=True)
class DeclaredJob:
    name: str
    origin: Origin
    tasks: tuple[DeclaredTask, ...]
    entries: tuple[DeclaredEntry, ...]
    no_effect: tuple[tuple[Origin, str], ...]
    warnings: tuple[str, ...] = ()  # Each with file, line and fix.
    turned_off: tuple[DeclaredEntry, ...] = ()  # Of groups with count = 0. They are not declared.
    has_errors: bool = False  # It is a last good version that would not be accepted now.


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The folder of job files at one moment. A broken file is replaced by its last good version."""

    jobs: tuple[DeclaredJob, ...] = ()
    errors: tuple[str, ...] = ()  # Each with file, line and fix.
    whole: bool = False  # Every file is accounted for, so what these jobs lack is undeclared.
    folder_warnings: tuple[str, ...] = ()
    foreign: frozenset[str] = frozenset()  # The declared entries in Consul that this folder did not register.
    waits: bool = False  # Something is missing from a folder that has only just changed.
    foreign_jobs: tuple[DeclaredJob, ...] = ()  # Left out because of `foreign` or count = 0. Their scripts still run.

    @property
    def tasks(self) -> tuple[DeclaredTask, ...]:
        return tuple(task for job in self.jobs for task in job.tasks)

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*self.folder_warnings, *(warning for job in self.jobs for warning in job.warnings))

    @property
    def entries(self) -> tuple[DeclaredEntry, ...]:
        return tuple(entry for job in self.jobs for entry in job.entries)
