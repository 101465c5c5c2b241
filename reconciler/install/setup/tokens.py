"""Plans the policies and the token that this host needs of one agent."""

import asyncio
import grp
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from reconciler.clients.agents import Agents, connect
from reconciler.clients.api import Api
from reconciler.clients.diagnosis import own_token, separate_client
from reconciler.clients.host_acls import Acls, ConsulAcls, Json, NomadAcls
from reconciler.config.credentials import Credentials
from reconciler.config.files import stamp
from reconciler.config.settings import AgentSettings, Settings
from reconciler.config.shipped import policy_rules
from reconciler.host.atomic_write import replace_file
from reconciler.install import units
from reconciler.install.setup.config_file import keep_old
from reconciler.install.steps import InstallStep
from reconciler.model.errors import ConfigError, ReconcilerError
from reconciler.model.policy import Scope
from reconciler.model.read import Absent, Fault, Found, Read, Unknown

T = TypeVar("T")
HOST_ID = units.CONFIG.parent / "host-id"
ACLS: dict[str, type[Acls]] = {"consul": ConsulAcls, "nomad": NomadAcls}


def token_path(source: str) -> Path:
    return units.CONFIG.parent / f"{source}.token"


def read_host_id() -> uuid.UUID:
    try:
        return uuid.UUID(HOST_ID.read_text().strip())
    except FileNotFoundError:
        return uuid.uuid4()
    except ValueError:
        raise ConfigError(f"{HOST_ID} is damaged; put back the ID in this host's tokens' names, or delete it") from None


class TokenPlanner:
    """`operator` has the shell's tokens."""

    def __init__(self, source: str, operator: Settings, host_id: uuid.UUID, *, drains: bool) -> None:
        self._source, self._operator, self._host_id = source, operator, host_id
        self._path, self._drains = token_path(source), drains
        self.steps: list[InstallStep] = []
        self.notes: list[str] = []

    async def plan(self, agents: Agents) -> bool:
        """Returns whether the host needs a token. One that works is left alone, and takes no token in the shell."""
        acls = self._acls(agents)
        if await acls_are_off(acls.api):
            return False
        held = await token_in_file(acls.api, getattr(self._operator, self._source))
        token = acls.as_host_token(held) if held else None
        if held and not token:
            self._open_to_units()
            return True
        wanted = self._policies()
        if token and token.policies >= wanted.keys():
            self._open_to_units()
            with suppress(ReconcilerError):  # The shell may have no token. If a rule is missing, doctor says so.
                await self._plan_policies(acls, wanted)
            return True

        await self._plan_policies(acls, wanted)
        exists = bool(await acls.tokens())
        if not HOST_ID.exists():  # Before the token, so that the next run finds it whatever happens to this one.
            self.steps.append(
                InstallStep(f"write {HOST_ID}", lambda: replace_file(HOST_ID, f"{self._host_id}\n".encode(), 0o644))
            )
        if self._path.exists() and not held:
            self.steps += keep_old(self._path)
        what = f"{'give' if exists else 'create'} this host's {acls.api.name} token{'' if exists else ' with'}"
        where = "" if held else f", and write it to {self._path} (root:{units.USER}, 0640)"
        self.steps.append(
            InstallStep(
                f"{what} {' and '.join(wanted)}{where}",
                lambda: self._ask(lambda acls: self._ensure(acls, list(wanted))),
            )
        )
        if held:
            self._open_to_units()
        return True

    async def _ensure(self, acls: Acls, policies: list[str]) -> None:
        """A rotation may replace the file at any time. The token in it gets the policies, and is never replaced."""
        before = stamp(self._path)
        held = await token_in_file(acls.api, getattr(self._operator, self._source))
        token = acls.as_host_token(held) if held else None
        secret = await acls.ensure_token(policies, token) if token or not held else None
        if secret is None or stamp(self._path) != before:
            raise ReconcilerError(f"{self._path} has changed since setup read it")
        if not held:
            self._write(f"{secret}\n".encode())

    def _policies(self) -> dict[str, str]:
        """By their names in the cluster, the names under which they are shipped."""
        settings, cluster = self._operator, self._operator.scope is Scope.CLUSTER
        if self._source == "nomad":
            uses = ["drain" if settings.restore_eligibility or self._drains else "read"]
            if cluster and settings.sweep_nomad_registry:
                uses.append("registry")
        elif settings.no_nomad:
            raise ConfigError(
                "without Nomad, the Consul policy names this host's own services; start from "
                "`consul-reconciler policy consul-declared`, and name its token with --consul-token-file"
            )
        else:
            switches = {"revoke-tokens": settings.revoke_tokens, "prune-nodes": settings.prune_nodes}
            uses = [settings.scope.value, *(use for use, on in switches.items() if cluster and on)]
        if settings.templates and self._source == "nomad":
            uses.append("edits")
        return {f"consul-reconciler-{use}": f"{self._source}-{use}" for use in uses}

    async def _plan_policies(self, acls: Acls, wanted: dict[str, str]) -> None:
        for name, shipped in wanted.items():
            self._plan_policy(name, shipped, await acls.rules(name))

    def _plan_policy(self, name: str, shipped: str, current: str | None) -> None:
        rules, what = policy_rules(shipped), f"the {self._source.capitalize()} policy {name}"
        if current is None:
            self.steps.append(
                InstallStep(
                    f"create {what}", lambda: self._ask(lambda acls: acls.ensure_policy(name, rules)), _bare(rules)
                )
            )
        elif _bare(current).split() != _bare(rules).split():  # Other hosts use it, and somebody may have narrowed it.
            self.notes.append(f"{what} differs from `consul-reconciler policy {shipped}`, and stays as it is")

    def _open_to_units(self) -> None:
        if not units.user_can_read(self._path):
            description = f"let the units read {self._path} (root:{units.USER}, 0640)"
            self.steps.append(InstallStep(description, lambda: self._write(self._path.read_bytes())))

    def _write(self, content: bytes) -> None:
        replace_file(self._path, content, 0o640, (0, grp.getgrnam(units.USER).gr_gid))

    def _acls(self, agents: Agents) -> Acls:
        return ACLS[self._source](getattr(agents, self._source), self._host_id)

    def _ask(self, work: Callable[[Acls], Awaitable[T]]) -> T:
        async def connected() -> T:
            async with connect(self._operator) as agents:
                return await work(self._acls(agents))

        return asyncio.run(connected())


async def acls_are_off(api: Api) -> bool:
    return isinstance(await _own_token(api), Absent)


async def token_in_file(api: Api, agent: AgentSettings) -> Json | None:
    """Returns the token in the host's file, if the agent accepts it."""
    credentials = Credentials(
        api.source, agent.model_copy(update={"token": None, "token_file": token_path(api.source)})
    )
    async with separate_client(api, api.transport.endpoints, credentials) as host:
        read = await _own_token(host)
    return read.value if isinstance(read, Found) else None


async def _own_token(api: Api) -> Read[Json]:
    """Absent with ACLs off, and Unknown only if the agent refuses the token."""
    read = await own_token(api, Json)
    if isinstance(read, Unknown) and read.fault not in {Fault.TOKEN, Fault.DENIED}:
        anonymous = api.transport.credentials.token() == Found("")
        if not (anonymous and read.fault is Fault.BAD_ANSWER):  # Releases differ in what they say to no token.
            raise ReconcilerError(str(read))
    return read


def _bare(rules: str) -> str:
    return "".join(f"{line}\n" for line in rules.splitlines() if line.strip() and not line.lstrip().startswith("#"))
