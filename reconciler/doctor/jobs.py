"""Checks the declared jobs: their files, what their templates read and signal, and their Connect services' tokens."""

from pathlib import Path

from pydantic import SecretStr

from reconciler.clients.agents import Agents
from reconciler.clients.api import OR_INVALID
from reconciler.clients.consul import Consul
from reconciler.clients.consul_identities import ServiceToken
from reconciler.clients.diagnosis import own_token, separate_client
from reconciler.config.credentials import Credentials
from reconciler.config.settings import ConsulSettings, Settings
from reconciler.doctor.check import CheckResult, fault, ok, skipped, warning
from reconciler.doctor.edits import check_edits
from reconciler.doctor.host.systemd import Units
from reconciler.doctor.signals import check_signals
from reconciler.jobs.services.declared_jobs import read_jobs
from reconciler.jobs.services.identities import declared_identities, stored_secret, token_file
from reconciler.jobs.templates.once import RenderResult, render_once
from reconciler.model.allocation import NomadNode
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs.declared_task import NomadConfig
from reconciler.model.plural import plural
from reconciler.model.read import Fault, Found, Unknown
from reconciler.state.database import Database

_RUN_IDENTITIES = 'run `consul-reconciler identities` with a token that has acl = "write"'
_MEANWHILE = "the file stays as it is meanwhile"


async def check_jobs(
    settings: Settings, agents: Agents, database: Database, node: NomadNode | None, units: Units | None, *, acls: bool
) -> list[CheckResult]:
    """`node` is this host's Nomad client. `acls` says whether Consul's ACLs are on."""
    if not settings.jobs:
        return await check_edits(settings, agents, node, units)
    try:
        snapshot = await read_jobs(settings, agents.consul, database)
    except ReconcilerError as error:
        return [skipped("job files", str(error))]
    checks = [fault("job files", error, "`consul-reconciler validate` checks them") for error in snapshot.errors]
    checks = checks or [ok("job files", f"{plural(len(snapshot.jobs), 'job')} in {settings.jobs}")]
    # What a template reads depends on its data, so each is rendered in memory.
    results = await render_once(snapshot.tasks, settings, agents, database, dry_run=True, validates=False)
    checks += _templates(results, any(each.validate for task in snapshot.tasks for each in task.templates))
    checks += await check_signals(snapshot.tasks, [result.output for result in results], agents.nomad)
    if settings.templates or any(isinstance(task.config, NomadConfig) and task.templates for task in snapshot.tasks):
        checks += await check_edits(settings, agents, node, units)
    if agents.consul and acls:
        for key, service in declared_identities(snapshot).items():
            checks.append(await _identity(agents.consul, settings.consul, service, token_file(database, key)))
    return checks


def _templates(results: list[RenderResult], has_validate: bool) -> list[CheckResult]:
    name, checks = "templates", []
    for result in results:
        problem = f"{result.output.template.destination}: {result.problem}"
        if (read := result.failed_read) and read.needs:
            # The check of the token says whether it is valid.
            checks.append(fault(name, problem.removesuffix(f"; {read.fix}").removesuffix(OR_INVALID), read.fix))
        elif result.problem:  # Such as a key that is yet to be written.
            detail, _, fix = problem.partition("; ")
            checks.append(warning(name, detail, f"{fix or 'correct the template or its data'}; {_MEANWHILE}"))
    if results and not checks:
        not_run = "; `validate` was not run, as it is by `render --dry-run`" if has_validate else ""
        checks.append(ok(name, _summary(results) + not_run))
    for text in dict.fromkeys(result.warning for result in results if result.warning):
        detail, _, fix = text.partition("; ")
        checks.append(warning(name, detail, fix) if fix else skipped(name, detail))
    return checks


def _summary(results: list[RenderResult]) -> str:
    reasons = {"unplaced": "have no allocation on this node", "waiting": "wait for their text"}
    others = [reasons[result.outcome] for result in results if result.outcome in reasons]
    why = f"; the others {' or '.join(sorted(set(others)))}" if others else ""
    return f"{len(results) - len(others)} of {len(results)} can be rendered{why}"


async def _identity(consul: Consul, settings: ConsulSettings, service: str, file: Path) -> CheckResult:
    """Reads the token with its own secret, which needs no ACL rule."""
    name = f"identity of {service}"
    try:
        secret, private = stored_secret(file)
    except FileNotFoundError:
        secret, private = "", True
    except OSError as error:
        return skipped(name, f"{file} cannot be read: {error.strerror}; run doctor as the user who ran `identities`")
    if not secret:
        return fault(name, f"its token is missing from {file}", _RUN_IDENTITIES)
    credentials = Credentials("consul", settings.model_copy(update={"token": SecretStr(secret), "token_file": None}))
    async with separate_client(consul, settings.endpoints, credentials) as as_service:
        token = await own_token(as_service, ServiceToken)
    if isinstance(token, Unknown) and token.fault is not Fault.TOKEN:
        return skipped(name, f"Consul could not check the token: {token.cause}")
    if not isinstance(token, Found):
        return fault(name, f"the token in {file} is revoked, or was never Consul's", _RUN_IDENTITIES)
    if not token.value.is_only(service):
        return fault(name, f"the token in {file} is not the identity of {service} alone", _RUN_IDENTITIES)
    return ok(name, str(file)) if private else fault(name, f"the mode of {file} is not 0600", _RUN_IDENTITIES)
