"""A job that Nomad runs, with the further fields that templates need. Times are nanoseconds."""

import hashlib
import os
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from reconciler.model.duration import NANOSECONDS
from reconciler.model.jobs.declared_task import in_task_folder
from reconciler.model.jobs.job import Job, RestartPolicy, Task, TaskConfig, TaskGroup, TaskTemplate
from reconciler.model.payload import Payload, Slice


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:16]


class _Wait(Payload):
    min: int | None = None
    max: int | None = None


class NomadBlock(TaskTemplate):
    """A `template` block of the Nomad job itself."""

    dest_path: str = ""
    source_path: str = ""
    embedded_tmpl: str = ""
    left_delim: str = ""
    right_delim: str = ""
    once: bool = False
    change_mode: str = "restart"
    change_signal: str = ""
    splay: int = 0
    perms: str = ""
    uid: int | None = None
    gid: int | None = None
    wait: _Wait | None = None
    err_missing_key: bool = False

    @property
    def delimiters(self) -> tuple[str, str]:
        return self.left_delim or "{{", self.right_delim or "}}"

    @property
    def destination(self) -> str:
        """To Nomad, an absolute one is in the task's folder too."""
        return os.path.normpath(in_task_folder(self.dest_path).lstrip("/"))

    @property
    def text(self) -> str:
        """Nomad renders a byte order mark, which the daemon would take for an editor's and drop."""
        left, right = self.delimiters
        rest = self.embedded_tmpl.removeprefix("\ufeff")
        return rest if rest == self.embedded_tmpl else f'{left} "\\ufeff" {right}{rest}'

    @property
    def digest(self) -> str:
        return digest(self.embedded_tmpl, self.source_path, *self.delimiters)

    @property
    def mode(self) -> int:
        return int(self.perms or "644", 8) & 0o777

    @property
    def longest_wait(self) -> float:
        """In seconds."""
        return (self.wait.max or 4 * (self.wait.min or 0)) / NANOSECONDS if self.wait else 0.0


class _RestartPolicy(RestartPolicy):
    render_templates: bool = False


class _DriverConfig(TaskConfig):
    """Nomad stores a driver's settings without checking them."""

    volumes: Annotated[Any, Field(alias="volumes")] = None
    mount: Annotated[Any, Field(alias="mount")] = None
    mounts: Annotated[Any, Field(alias="mounts")] = None


class _Vault(Payload):
    namespace: str = ""


class _Identity(Payload):
    file: bool = False
    filepath: str = ""


class NomadTask(Task):
    user: str = ""
    config: _DriverConfig | None = None
    templates: Slice[NomadBlock] = ()
    restart_policy: _RestartPolicy | None = None
    vault: _Vault | None = None
    identity: _Identity | None = None

    @property
    def lasts(self) -> bool:
        return self.lifecycle is None or self.lifecycle.sidecar

    def mounted(self) -> set[str]:
        """The sources of a container's bind mounts."""
        lists = (self.config.volumes, self.config.mount, self.config.mounts) if self.config else ()
        mounts = [mount for each in lists if isinstance(each, list) for mount in each]
        sources = (str(mount.get("source") if isinstance(mount, dict) else mount).partition(":")[0] for mount in mounts)
        return {os.path.normpath(in_task_folder(source)) for source in sources}


class Update(Payload):
    """A group with no `update` block gets Nomad's defaults, also where Nomad would replace all at once."""

    max_parallel: int = 1
    health_check: str = "checks"
    min_healthy_time: int = 10 * NANOSECONDS
    healthy_deadline: int = 300 * NANOSECONDS


class NomadGroup(TaskGroup):
    count: int = 1
    tasks: Slice[NomadTask] = ()
    update: Update | None = None


class NomadJob(Job):
    task_groups: Slice[NomadGroup] = ()
    periodic: dict[str, Any] | None = None
    parameterized_job: dict[str, Any] | None = None
    dispatched: bool = False
    stop: bool = False
    version: int = 0
    create_index: int = 0
    job_modify_index: int = 0

    @property
    def only_starts_others(self) -> bool:
        return self.periodic is not None or (self.parameterized_job is not None and not self.dispatched)

    def blocks(self) -> Iterator[tuple[str, NomadTask, NomadBlock]]:
        """Each block with its name."""
        for group in self.task_groups:
            for task in group.tasks:
                for block in task.templates:
                    yield block_name(group.name, task.name, block.dest_path), task, block


def block_name(group: str, task: str, dest_path: str) -> str:
    return f"{group}/{task}/{NomadBlock(dest_path=dest_path).destination}"
