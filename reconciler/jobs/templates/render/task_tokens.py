"""Reads the tokens that Nomad has put in a task's folder."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from os.path import normpath
from pathlib import Path

from reconciler.clients.nomad_tasks import ClientSetUp
from reconciler.jobs.templates.data.rights import JOB_VARIABLES, TaskRights
from reconciler.jobs.templates.render.destination import Destination
from reconciler.model.jobs.nomad_job import NomadTask
from reconciler.model.jobs.placed_allocation import PlacedAllocation


@dataclass(frozen=True)
class TaskTokens:
    allocation_folder: str  # Empty if it is not known.
    task: str
    namespace: str
    variables: tuple[str, ...]
    nomad_file: str
    nomad_acls: bool
    vault_namespace: str

    @classmethod
    def of(cls, allocation: PlacedAllocation, task: NomadTask, client: ClientSetUp | None) -> "TaskTokens":
        job = allocation.submitted_job
        return cls(
            f"{client.allocations_folder}/{allocation.id}" if client else "",
            task.name,
            allocation.namespace,
            tuple(accumulate([JOB_VARIABLES, job, allocation.task_group, task.name], "{}/{}".format)),
            (task.identity.filepath or "secrets/nomad_token") if task.identity and task.identity.file else "",
            client is None or client.acls,
            task.vault.namespace if task.vault else "",
        )

    def read(self) -> TaskRights:
        return TaskRights(
            self.namespace,
            self.variables,
            consul=self._token("secrets/consul_token"),
            nomad=(self._token(self.nomad_file) or None) if self.nomad_acls else "",
            vault=self._token("private/vault_token") or self._token("secrets/vault_token"),
            vault_namespace=self.vault_namespace,
        )

    def _token(self, name: str) -> str:
        """The task controls these files, so one that is a link, perhaps to another's token, is not read."""
        own = f"{self.allocation_folder}/{self.task}/"
        if self.allocation_folder and (path := normpath(own + name)).startswith(own):
            with suppress(OSError):
                found = Destination(Path(path), self.allocation_folder).read()
                if found and (match := re.fullmatch(rb"\s*([!-~]{1,8192})\s*", found.content or b"")):
                    return match[1].decode()
        return ""
