"""The `command` driver: reaches a task through the job file's own commands, such as Docker's or Podman's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reconciler.host.child_processes import Exit, User, run
from reconciler.jobs.drivers.driver import QUERY_TIMEOUT, RESTART_TIMEOUT, succeeded
from reconciler.jobs.drivers.users import find_user
from reconciler.model.jobs.declared_task import CommandConfig
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown


@dataclass(frozen=True, slots=True)
class CommandDriver:
    config: CommandConfig
    env: Mapping[str, str]
    user: str = ""

    async def running(self) -> FoundOrUnknown[bool]:
        result = await run(self.config.running, QUERY_TIMEOUT, self.env)
        if isinstance(result, Unknown):
            return result
        if result.value.code in {0, 1} and result.value.timed_out_after is None:
            return Found(result.value.ok)
        fix = "make it exit with 0 while the task runs and with 1 when it is stopped"
        return Unknown(Fault.LOCAL, f"the `running` command {result.value}", fix)

    async def exec(self, argv: Sequence[str], timeout: float) -> FoundOrUnknown[Exit]:
        if isinstance(user := await find_user(self.user), Unknown):
            return user
        return await self._run("exec", self.config.exec, argv, timeout, user.value)

    async def signal(self, name: str) -> FoundOrUnknown[None]:
        return succeeded("the `signal` command", await self._run("signal", self.config.signal, [name], QUERY_TIMEOUT))

    async def restart(self) -> FoundOrUnknown[None]:
        return succeeded("the `restart` command", await self._run("restart", self.config.restart, [], RESTART_TIMEOUT))

    async def _run(
        self, name: str, command: Sequence[str], more: Sequence[str], timeout: float, user: User | None = None
    ) -> FoundOrUnknown[Exit]:
        if not command:
            return Unknown(Fault.LOCAL, f"the task has no `{name}` command", "add one to its `config` block")
        return await run([*command, *more], timeout, {**user.env, **self.env} if user else self.env, user=user)
