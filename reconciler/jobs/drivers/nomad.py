"""The `nomad` driver, for one allocation. Signals and restarts use Nomad's API and create no job version."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from reconciler.clients.http.transport import TIMEOUT
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import act_on_task
from reconciler.host.child_processes import Exit
from reconciler.jobs.drivers.driver import RESTART_TIMEOUT
from reconciler.model.jobs.declared_task import NomadConfig
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Unknown

# Nomad's servers learn of a start late, so a task that looks pending may already have read the old file.
STARTING = Unknown(Fault.UNREACHABLE, "the task has not started yet", source="nomad")


@dataclass(frozen=True, slots=True)
class NomadDriver:
    nomad: Nomad = field(compare=False)
    config: NomadConfig
    allocation: str

    async def running(self) -> FoundOrUnknown[bool]:
        read = await self.nomad.allocation(self.allocation)
        if isinstance(read, Unknown):
            return read
        if isinstance(read, Absent):
            return Found(False)
        task = read.value.task_states.get(self.config.task)
        if task and task.state in {"running", "dead"}:
            return Found(task.state == "running")
        return Found(False) if read.value.ended else STARTING

    async def exec(self, argv: Sequence[str], timeout: float) -> FoundOrUnknown[Exit]:
        fix = 'use change_mode = "signal" or "restart"'
        return Unknown(Fault.LOCAL, "a script cannot be run in a task that Nomad runs", fix)

    async def signal(self, name: str) -> FoundOrUnknown[None]:
        return await self._post("signal", {"Task": self.config.task, "Signal": name}, TIMEOUT)

    async def restart(self) -> FoundOrUnknown[None]:
        return await self._post("restart", {"TaskName": self.config.task}, RESTART_TIMEOUT)

    async def _post(self, action: str, body: dict[str, str], timeout: float) -> FoundOrUnknown[None]:
        return await act_on_task(self.nomad, self.config.namespace, self.allocation, action, body, timeout)
