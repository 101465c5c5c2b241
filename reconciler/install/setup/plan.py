"""Plans the steps of `setup`, by reading alone. A setting that the file has stays; the shell fills in the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reconciler.clients.agents import connect
from reconciler.config.credentials import Credentials
from reconciler.config.loading import load_settings
from reconciler.config.settings import AgentSettings, Settings
from reconciler.install import credentials, units
from reconciler.install.setup import drain_unit
from reconciler.install.setup.addresses import client_and_servers, require_access, require_local_agent
from reconciler.install.setup.config_file import config_steps
from reconciler.install.setup.operator_settings import OperatorSettings
from reconciler.install.setup.tokens import TokenPlanner, read_host_id, token_path
from reconciler.install.steps import InstallStep
from reconciler.model.errors import ConfigError, ReconcilerError
from reconciler.model.policy import Scope
from reconciler.model.read import Found

_TLS_FILES = {"ca_file": "ca.pem", "cert_file": "cert.pem", "key_file": "key.pem"}


@dataclass(frozen=True, slots=True)
class Request:
    scope: str | None
    token_files: Mapping[str, Path]  # By agent, tokens that are made elsewhere.
    with_units: bool
    drain: bool = False
    templates: bool = False
    readiness_checks: bool = False


@dataclass(slots=True)
class SetupPlan:
    steps: list[InstallStep] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


async def plan_setup(request: Request) -> SetupPlan:
    program = units.own_program()
    if cause := units.why_not_runnable(program):
        raise ReconcilerError(f"{cause}; install the package, or the wheel in /opt/consul-reconciler")
    planner = _Planner(request)
    if request.drain:
        planner.plan_drain()
    if request.templates:
        planner.plan_templates()
    if request.readiness_checks:
        planner.plan_readiness_checks()
    await planner.find_addresses()
    await planner.plan_tokens()
    planner.plan_files()
    steps = [
        *units.account_steps(systemd=request.with_units),
        *planner.plan.steps,
        *config_steps(planner.changes),
        *(drain_unit.enable_steps() if request.drain else ()),
    ]
    if request.with_units:
        steps += units.unit_steps(program, templates=planner.follows_templates, readiness=planner.checks_readiness)
    return SetupPlan(list(dict.fromkeys(steps)), list(dict.fromkeys(planner.plan.notes)))


class _Planner:
    def __init__(self, request: Request) -> None:
        self._request, self.plan = request, SetupPlan()
        self._merged = OperatorSettings(request.scope)
        self._file, self._sources = self._merged.file, self._merged.sources
        self._old_scope = load_settings(None, {}, {}).scope
        if self._old_scope is not self._file.scope and units.is_enabled(units.DAEMON):
            self.plan.notes.append(f"the units run one daemon, so this host's {self._old_scope} scope ends")
        self.changes: dict[str, Any] = {"scope": request.scope} if request.scope else {}
        self.changes |= {source: {} for source in self._sources}

    def plan_drain(self) -> None:
        if self._file.scope is not Scope.NODE or self._file.no_nomad or not self._request.with_units:
            raise ConfigError("--drain needs the units, node scope and Nomad; drop it, or what turns those off")
        if self._file.restore_eligibility is False:
            self.plan.notes.append(f"restore_eligibility is false in {units.CONFIG}, and stays so")

    def plan_templates(self) -> None:
        if self._file.no_nomad:
            raise ConfigError(f"--templates is for Nomad's jobs; drop it, or no_nomad from {units.CONFIG}")
        self._file, self.changes["templates"] = self._file.model_copy(update={"templates": True}), True

    def plan_readiness_checks(self) -> None:
        self._file, self.changes["readiness_checks"] = self._file.model_copy(update={"readiness_checks": True}), True
        if not self.checks_readiness:
            raise ConfigError("--readiness-checks needs node scope, Consul and Nomad; drop it, or what turns those off")

    @property
    def checks_readiness(self) -> bool:
        file = self._file
        return file.readiness_checks and file.scope is Scope.NODE and not (file.no_consul or file.no_nomad)

    @property
    def follows_templates(self) -> bool:
        """Cluster scope only reports on them, and needs no root for that."""
        return self._file.templates and self._file.scope is Scope.NODE

    async def find_addresses(self) -> None:
        local = self._file.scope is Scope.NODE
        async with connect(self._settings(or_host_token=True)) as agents:
            consul, has_address = agents.consul, self._merged.has("consul", "address")
            if consul and local and not (has_address and self._old_scope is Scope.NODE):
                await require_local_agent(consul)
            if consul and not has_address:
                [endpoint] = consul.transport.endpoints
                self.changes["consul"]["address"] = endpoint.url
                if endpoint.tls_server_name:
                    self.changes["consul"]["tls_server_name"] = endpoint.tls_server_name
            if (nomad := agents.nomad) and not self._merged.has("nomad", "addresses"):
                endpoints = await client_and_servers(consul, nomad) if local else nomad.transport.endpoints
                self.changes["nomad"]["addresses"] = [e.model_dump(exclude_defaults=True) for e in endpoints]
                # The token is valid in one region, and a server's address may lead to another.
                self._merged.region = self.changes["nomad"]["region"] = require_access(await nomad.region()).name
        for source in self._sources:
            if self.changes[source] and self._merged.agent(source).tls_skip_verify:
                self.changes[source]["tls_skip_verify"] = True

    async def plan_tokens(self) -> None:
        operator, host_id = self._settings(), read_host_id()
        async with connect(operator) as agents:
            for source in self._sources:
                configured: AgentSettings = getattr(self._file, source)
                given = self._request.token_files.get(source)
                path = given or configured.token_file or token_path(source)
                if given or not units.user_can_read(path):
                    self._refuse_operators_token(source, path)
                if given:
                    self._copy(source, "token_file", f"{source}.token", given)
                elif configured.token_file == token_path(source) or not (configured.token_file or configured.token):
                    tokens = TokenPlanner(source, operator, host_id, drains=self._request.drain or drain_unit.is_on())
                    if await tokens.plan(agents):
                        self.changes[source]["token_file"] = str(token_path(source))
                    self.plan.steps += tokens.steps
                    self.plan.notes += tokens.notes
                elif configured.token_file:
                    self._copy_if_closed(source, "token_file", f"{source}.token", configured.token_file)

    def plan_files(self) -> None:
        for source in self._sources:
            agent, configured = self._merged.agent(source), getattr(self._file, source)
            for key, name in _TLS_FILES.items():
                if path := getattr(configured, key):
                    self._copy_if_closed(source, key, f"{source}-{name}", path)
                elif path := getattr(agent, key) or (key == "ca_file" and not configured.ca_path and agent.ca_path):
                    self._copy(source, key, f"{source}-{name}", path)
            if configured.ca_path and not units.user_can_read(configured.ca_path):
                self.plan.notes.append(
                    f"the units cannot read {configured.ca_path}; delete {source}.ca_path, and rerun"
                )
            if agent.http_auth and not configured.http_auth:
                self.plan.notes.append(f"{source.upper()}_HTTP_AUTH is not stored; set {source}.http_auth if needed")

    def _copy(self, source: str, key: str, name: str, path: Path) -> None:
        original = path.absolute()  # Not resolved: rotation may point a link elsewhere.
        self.changes[source][key] = str(credentials.COPIES / name)
        self.plan.steps += credentials.copy_steps(name, original)
        if credentials.is_temporary(original):
            self.plan.notes.append(f"{original} is in a temporary folder, so its copy will not follow a rotation")
        elif not self._request.with_units:
            self.plan.notes.append("with no units, run `consul-reconciler copy-credentials` after each rotation")

    def _copy_if_closed(self, source: str, key: str, name: str, path: Path) -> None:
        if path.parent != credentials.COPIES:
            if path.exists() and not units.user_can_read(path):
                self._copy(source, key, name, path)
        elif original := credentials.originals().get(path.name):  # It may have changed while no unit ran.
            self.plan.steps += credentials.copy_steps(path.name, original)

    def _refuse_operators_token(self, source: str, path: Path) -> None:
        shell = Credentials(source, getattr(self._merged.shell, source)).token()
        if isinstance(shell, Found) and shell == Credentials(source, AgentSettings(token_file=path)).token():
            raise ConfigError(
                f"{path} holds this shell's own {source.capitalize()} token, which setup never stores; name a token "
                "that was made for this host, or if this one was, unset the shell's"
            )

    def _settings(self, *, or_host_token: bool = False) -> Settings:
        agents = {source: self._merged.agent(source) for source in self._sources}
        for source, agent in agents.items():
            if or_host_token and not (agent.token or agent.token_file):
                configured: AgentSettings = getattr(self._file, source)
                path = self._request.token_files.get(source) or configured.token_file
                path = path or (token_path(source) if token_path(source).exists() else None)
                agents[source] = agent.model_copy(update={"token": configured.token, "token_file": path})
        return self._file.model_copy(update=agents)
