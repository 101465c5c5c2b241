"""Plans the steps of `setup --remove`, by reading alone.

The units go first, since their hooks need the tokens and the configuration when they stop. The files go last, and only
if no token is left, since the next run needs them to find it.
"""

import asyncio
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import SecretStr

from reconciler.clients.agents import connect
from reconciler.clients.consul import SERVICE_READ
from reconciler.clients.host_acls import Acls, HostToken, OperatorTokenError
from reconciler.clients.readiness_checks import checks_on_agent, clear_readiness_checks, is_readiness
from reconciler.config.settings import Settings
from reconciler.install import credentials, units
from reconciler.install.setup.operator_settings import OperatorSettings
from reconciler.install.setup.plan import SetupPlan
from reconciler.install.setup.tokens import ACLS, HOST_ID, acls_are_off, read_host_id, token_in_file, token_path
from reconciler.install.steps import InstallStep, delete
from reconciler.model.entry import DECLARED_PREFIX
from reconciler.model.errors import ReconcilerError
from reconciler.model.plural import few_of
from reconciler.model.read import Found, FoundOrUnknown, Unknown, require
from reconciler.state.database import Database
from reconciler.state.journal import Journal

_VARIABLES = {"consul": "CONSUL_HTTP_TOKEN", "nomad": "NOMAD_TOKEN"}
_JOBS_DROP_IN = Path(f"/etc/systemd/system/{units.DAEMON}.d/jobs.conf")


@dataclass(slots=True)
class RemovalPlan(SetupPlan):
    left: list[str] = field(default_factory=list)  # Why a token cannot be revoked now.


async def plan_removal() -> RemovalPlan:
    planner = _Planner()
    plan = planner.plan
    await planner.refuse_if_declared()
    plan.steps += units.uninstall_steps()[0]
    await planner.plan_readiness_checks()
    files = await planner.plan_tokens() if HOST_ID.exists() else []
    files += [HOST_ID, *_with_old_copies(units.CONFIG), credentials.COPIES, credentials.ORIGINALS]
    if not plan.left and (steps := [_delete(path) for path in files if os.path.lexists(path)]):
        rest = f"delete {units.CONFIG.parent}/, {units.STATE}/ and the user {units.USER}, unless files remain there"
        plan.steps = list(dict.fromkeys([*plan.steps, *steps, InstallStep(rest, _uninstall_the_rest)]))
    return plan


class _Planner:
    def __init__(self) -> None:
        self._merged, self.plan = OperatorSettings(), RemovalPlan()
        agents = {source: self._merged.agent(source) for source in self._merged.sources}
        self._operator = self._merged.file.model_copy(update=agents)
        if self._operator.jobs or self._operator.templates or _JOBS_DROP_IN.exists():
            self.plan.notes.append(
                "the files that the daemon renders stay, and stop following Consul and Vault; "
                "for an edited job, run `apply --remove` first"
            )

    async def refuse_if_declared(self) -> None:
        """Without the daemon, their script checks would fail and their templates go stale."""
        if self._operator.no_consul or not (units.is_enabled(units.DAEMON) or units.is_active(units.DAEMON)):
            return
        own = self._merged.file.consul
        held = await _services(self._with_consul_token(own.token, own.token_file))
        known = held.value if isinstance(held, Found) else self._registered()
        if declared := [entry_id for entry_id in known if entry_id.startswith(DECLARED_PREFIX)]:
            unsure = f" (by the journal, since {held.cause})" if isinstance(held, Unknown) else ""
            raise ReconcilerError(
                f"nothing was changed: the daemon looks after the declared services {few_of(declared)}{unsure}; "
                "remove those jobs first, and wait until their services are gone"
            )

    async def plan_readiness_checks(self) -> None:
        """A daemon that was killed leaves them, and once its token is revoked the catalog would never see one pass."""
        if self._operator.no_consul:
            return
        own = self._merged.file.consul
        settings = self._with_consul_token(own.token, own.token_file)
        async with connect(settings) as agents:
            assert agents.consul is not None
            read = await checks_on_agent(agents.consul)
        if isinstance(read, Found) and (left := next(filter(is_readiness, read.value), None)):
            step = InstallStep("remove the readiness checks", lambda: asyncio.run(_clear_checks(settings, left.node)))
            self.plan.steps.append(step)

    async def plan_tokens(self) -> list[Path]:
        """Returns the token files to delete."""
        files = []
        async with connect(self._operator) as agents:
            for source, kind in ACLS.items():
                if api := getattr(agents, source):
                    files += await self._plan_agent(kind(api, read_host_id()))
                elif token_path(source).exists():
                    self.plan.left.append(f"no_{source} is set, so {token_path(source)} cannot be checked; unset it")
        return files

    async def _plan_agent(self, acls: Acls) -> list[Path]:
        source, name = acls.api.source, acls.api.name
        path = token_path(source)
        files, may_be_valid = _with_old_copies(path), path.exists()
        try:
            if await acls_are_off(acls.api):
                return files
            held = await token_in_file(acls.api, getattr(self._operator, source))
            may_be_valid = bool(held and acls.as_host_token(held))
            if held and not may_be_valid:
                self.plan.notes.append(f"setup did not make the token in {path}, so it and that file stay")
                files.remove(path)
            for token in await acls.tokens():
                await self._plan_token(acls, token)
        except ReconcilerError as error:
            denied = isinstance(error, OperatorTokenError)
            cause = f"that takes {acls.needs} in {_VARIABLES[source]}" if denied else str(error)
            if may_be_valid:
                self.plan.left.append(f"this host's {name} token ({acls.host_id}) cannot be revoked: {cause}")
            else:
                self.plan.notes.append(f"cannot look for {name} tokens with {acls.host_id} in their name: {cause}")
        return files

    async def _plan_token(self, acls: Acls, token: HostToken) -> None:
        source, what = acls.api.source, f"the {acls.api.name} token {token.accessor}"
        if token.name != acls.token_name:  # A clone has the original's ID and tokens.
            self.plan.notes.append(f"{what} is {token.name!r}, so it stays; revoke it if no other host uses it")
        elif cause := await self._why_in_use(acls, token):
            self.plan.left.append(f"{what} cannot be revoked: {cause}")
        else:
            self.plan.steps.append(InstallStep(f"revoke {what}", lambda: asyncio.run(self._revoke(source, token))))

    async def _revoke(self, source: str, token: HostToken) -> None:
        async with connect(self._operator) as agents:
            acls = ACLS[source](getattr(agents, source), read_host_id())
            if cause := await self._why_in_use(acls, token):  # The daemon ran until a moment ago.
                raise ReconcilerError(cause)
            await acls.revoke(token)

    async def _why_in_use(self, acls: Acls, token: HostToken) -> str:
        """Consul's agent syncs a service and its checks with the token that registered it, and does not show which."""
        if acls.api.source != "consul":
            return ""
        # The token itself sees whatever it could have registered. The operator's may not.
        held = await _services(self._with_consul_token(SecretStr(acls.secret(token)), None))
        if isinstance(held, Unknown):
            return f"it may have registered services, and {held.cause}"
        registered = self._registered()
        own = [entry_id for entry_id in held.value if entry_id in registered or entry_id.startswith(DECLARED_PREFIX)]
        return f"it may have registered {few_of(own)}, whose health would then stop updating" if own else ""

    def _registered(self) -> set[str]:
        """The IDs that were declared or restored on this host, and not removed since."""
        records = require(Journal(Database(self._merged.file.state_dir)).records())
        latest = {record.id: record for record in reversed(records)}
        return {entry_id for entry_id, record in latest.items() if not record.is_removal}

    def _with_consul_token(self, token: SecretStr | None, token_file: Path | None) -> Settings:
        consul = self._operator.consul.model_copy(update={"token": token, "token_file": token_file})
        return self._operator.model_copy(update={"consul": consul})


async def _services(settings: Settings) -> FoundOrUnknown[set[str]]:
    async with connect(settings) as agents:
        assert agents.consul is not None
        read, allowed = await agents.consul.agent_services(), await agents.consul.allowed([("service", "", "read")])
        if isinstance(read, Found) and (read.filtered or (isinstance(allowed, Found) and not all(allowed.value))):
            return agents.consul.denied(SERVICE_READ, "cannot see every service")
    return read if isinstance(read, Unknown) else Found(set(read.value))


async def _clear_checks(settings: Settings, node: str) -> None:
    async with connect(settings) as agents:
        assert agents.consul is not None
        if failure := await clear_readiness_checks(agents.consul, node):
            raise ReconcilerError(str(failure))


def _with_old_copies(path: Path) -> list[Path]:
    copies = path.parent.glob(f"{path.name}.old*")
    return [*sorted(copy for copy in copies if copy.suffix.removeprefix(".old").isdigit()), path]


def _delete(path: Path) -> InstallStep:
    if path.is_dir() and not path.is_symlink():
        return InstallStep(f"delete {path}/", lambda: shutil.rmtree(path))
    return delete(path)


def _uninstall_the_rest() -> None:
    for step in units.uninstall_steps()[0]:
        step.apply()
