"""Runs all of `doctor`'s checks, with a read-only pass. A check that cannot run is reported as skipped."""

import asyncio
from dataclasses import dataclass

from reconciler.clients.agents import Agents
from reconciler.clients.api import Api
from reconciler.clients.diagnosis import OwnToken, consul_agent
from reconciler.clients.nomad import Nomad
from reconciler.config.settings import ConsulSettings, NomadSettings, Settings
from reconciler.doctor.access.addresses import check_reach
from reconciler.doctor.access.connections import check_connections
from reconciler.doctor.access.consul_rights import check_consul_rights
from reconciler.doctor.access.nomad_rights import check_nomad_rights
from reconciler.doctor.access.tokens import check_token
from reconciler.doctor.access.versions import check_consul_version, check_nomad_versions
from reconciler.doctor.check import CheckResult, Severity, failed, skipped
from reconciler.doctor.entries import check_entries, confirmed_disagreements
from reconciler.doctor.host.drain import check_drain, check_return
from reconciler.doctor.host.state import check_state
from reconciler.doctor.host.systemd import Units, read_units
from reconciler.doctor.host.units import check_units
from reconciler.doctor.host.visibility import check_clients_answer, check_host
from reconciler.doctor.registry import check_registry
from reconciler.doctor.traffic import check_traffic
from reconciler.install.units import DAEMON, HOOKS
from reconciler.model.allocation import NomadNode
from reconciler.model.policy import Scope
from reconciler.model.read import Found, Unknown
from reconciler.model.report import Report
from reconciler.plan.planner import gather_evidence
from reconciler.state.database import Database
from reconciler.sweep.observe.own_client import OwnClient
from reconciler.sweep.sweep import Sweep
from reconciler.sweep.traffic.diagnoser import Diagnoser


@dataclass(frozen=True, slots=True)
class _Access:
    checks: list[CheckResult]
    usable: bool = False
    token: OwnToken | None = None  # None also with ACLs off.


async def run_checks(
    settings: Settings, agents: Agents, database: Database, sweep: Sweep, *, before_start: bool = False
) -> list[CheckResult]:
    local = settings.scope is Scope.NODE
    consul, nomad, units = await asyncio.gather(
        _access("consul", agents.consul, settings.consul), _access("nomad", agents.nomad, settings.nomad), read_units()
    )
    loaded_units = units.value if isinstance(units, Found) else None
    checks, acls = list(consul.checks), consul.token is not None
    read = await consul_agent(agents.consul) if agents.consul and consul.usable else None
    agent = read.value if isinstance(read, Found) else None
    release = agent.config.version if agent else ""
    if agents.consul:  # Before the pass opens connections of its own.
        answers = any(check.status is Severity.OK for check in consul.checks)
        checks.append(check_connections(settings.consul.endpoints[0].url, agent, answers=answers))
    passes = consul.usable or (not local and not agents.consul and nomad.usable)
    report, confirmed = await confirmed_disagreements(sweep) if passes else (Report(settings.scope), [])
    report = await Diagnoser(settings, agents, database).diagnose(report)
    nodes = gather_evidence(report.observation, settings.policy) if report.observation else []

    checks += check_consul_version(release, acls=acls)
    if agents.consul and acls:
        checks += await check_consul_rights(agents.consul, settings, agent.config.node_name if agent else None, report)
    checks += nomad.checks
    clients: list[NomadNode] = []
    if agents.nomad and nomad.usable:
        linked = [client for evidence in nodes if evidence.link for client in evidence.link.ready]
        if local and report.observation:
            linked = [client for client in linked if client.id in report.observation.this_host.nomad_nodes]
        clients = linked if agents.consul or not local else await _own_client(agents.nomad)
        checks += await _check_nomad(agents.nomad, nomad.token, settings, clients, loaded_units)
    if agents.consul:
        checks += check_entries(report, confirmed, nodes, release, acls=acls)
    checks += check_registry(report)
    checks += check_traffic(report, with_output=not before_start)  # The output of `setup` ends up in logs.
    if local and nodes and nodes[0].node.whole:
        checks += check_host(nodes[0], agents.nomad, loaded_units)
    if agents.nomad and nomad.usable:
        checks += await check_clients_answer(agents.nomad, nodes)
    checks += _unreported_problems([p for p in report.problems if nomad.usable or p.source != "nomad"], checks)
    if local and (settings.jobs or settings.templates) and (consul.usable or not agents.consul):
        from reconciler.doctor.jobs import check_jobs  # It loads the parser and the template engine.

        checks += await check_jobs(settings, agents, database, next(iter(clients), None), loaded_units, acls=acls)
    checks.append(check_state(database))
    if local and agents.consul:
        checks += check_units(units, _as_the_hooks_read(settings, loaded_units), before_start=before_start)
    checks += check_return(loaded_units, settings)
    return checks


def _as_the_hooks_read(settings: Settings, units: Units | None) -> Settings:
    """Only the daemon reads jobs, and so Vault's files. For jobs it usually runs as another user than the hooks."""
    users = {units.by_name[name].user for name in (DAEMON, HOOKS) if units and name in units.by_name}
    return settings.model_copy(update={"jobs": None}) if len(users) > 1 else settings


async def _access(source: str, api: Api | None, settings: ConsulSettings | NomadSettings) -> _Access:
    if api is None:
        return _Access([skipped(source, f"left out by --no-{source}")])
    checks, usable = await check_reach(api, settings)
    if not usable:
        return _Access([*checks, skipped(f"{source} token", f"{api.name} cannot be asked")])
    more, token = await check_token(api, settings)
    return _Access([*checks, *more], not isinstance(token, Unknown), token.value if isinstance(token, Found) else None)


async def _own_client(nomad: Nomad) -> list[NomadNode]:
    """Finds this host's Nomad client when there is no Consul node to link it to."""
    node = await OwnClient(None, nomad).running()
    return [node.value] if isinstance(node, Found) else []


async def _check_nomad(
    nomad: Nomad, token: OwnToken | None, settings: Settings, clients: list[NomadNode], units: Units | None
) -> list[CheckResult]:
    checks, restores = list(check_nomad_versions(clients)), bool(settings.restore_eligibility)
    if token is not None:
        drains = restores or bool(units and units.drains)
        sweeps = settings.scope is Scope.CLUSTER and settings.sweep_nomad_registry and not settings.dry_run
        checks += await check_nomad_rights(nomad, token, drains=drains, sweeps=sweeps)
    if settings.scope is Scope.NODE and clients:
        checks += await check_drain(nomad, clients[0], units, restores=restores)
    return checks


def _unreported_problems(problems: list[Unknown], checks: list[CheckResult]) -> list[CheckResult]:
    """Returns the pass's problems that no check has reported. Faults match if their fixes end in the same rule."""
    fixes = [check.fix for check in checks if check.status is Severity.FAULT]
    rules = {problem: problem.needs or problem.fix or problem.cause for problem in problems}
    return [failed("pass", problem) for problem, rule in rules.items() if not any(fix.endswith(rule) for fix in fixes)]
