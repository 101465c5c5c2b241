"""The whole diagnosis. It reads, and runs the one pass without its writes; a check that cannot run says so."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass

from reconciler.clients.agents import Agents
from reconciler.clients.api import Api
from reconciler.clients.diagnosis import ConsulAgent, Token, consul_agent
from reconciler.clients.nomad import Nomad
from reconciler.config.settings import ConsulSettings, NomadSettings, Settings
from reconciler.core.allocation import Node
from reconciler.core.finding import Finding
from reconciler.core.planner import gather_evidence
from reconciler.core.policy import Scope
from reconciler.core.read import Absent, Fault, Found, Read, Unknown
from reconciler.core.report import Report
from reconciler.core.verdicts.evidence import Evidence
from reconciler.doctor.check import Check, Status, failed, ok, skipped, warning
from reconciler.doctor.connections import check_connections
from reconciler.doctor.drain import check_drain
from reconciler.doctor.entries import check_ghosts, check_pass, check_registrations, disagreements
from reconciler.doctor.links import check_links
from reconciler.doctor.reach import check_reach
from reconciler.doctor.rights import ANY, check_consul_rights, check_nomad_rights
from reconciler.doctor.systemd import read_units
from reconciler.doctor.tokens import check_token
from reconciler.doctor.units import check_units
from reconciler.doctor.versions import check_versions, parse_version
from reconciler.lifecycle.this_node import this_node
from reconciler.lifecycle.units import DRAIN
from reconciler.state.database import Database
from reconciler.sweep.sweep import Intent, Sweep

_SETTLING = 1.0  # Longer than a registration takes to travel from Nomad to the catalog.


@dataclass(frozen=True, slots=True)
class _Access:
    checks: list[Check]
    token: Read[Token]  # Absent with ACLs off, Unknown if the agent cannot be used.

    @property
    def usable(self) -> bool:
        return not isinstance(self.token, Unknown)


async def examine(settings: Settings, agents: Agents, database: Database, sweep: Sweep) -> list[Check]:
    local = settings.scope is Scope.NODE
    consul, nomad, units = await asyncio.gather(
        _access("consul", agents.consul, settings.consul), _access("nomad", agents.nomad, settings.nomad), read_units()
    )
    known_units = units.value if local and isinstance(units, Found) else None
    read = await consul_agent(agents.consul) if agents.consul and consul.usable else None
    agent = read.value if isinstance(read, Found) else None
    # Before the pass opens connections of its own.
    answers = any(check.status is Status.OK for check in consul.checks)
    url = settings.consul.endpoints[0].url
    connections = [check_connections(url, agent, answers=answers)] if agents.consul else []
    report, lasting = await _look(sweep) if consul.usable else (Report(settings.scope), [])
    nodes = gather_evidence(report.observation, settings.policy) if report.observation else []
    clients = [client for evidence in nodes if evidence.link for client in evidence.link.ready]

    checks = [*consul.checks, *connections]
    if agent:
        checks += check_versions("consul", [agent.config.version], acls=isinstance(consul.token, Found))
    if agents.consul and isinstance(consul.token, Found):
        checks += await check_consul_rights(agents.consul, settings, agent.config.node_name if agent else ANY, report)

    checks += nomad.checks
    if agents.nomad and nomad.usable:
        if not agents.consul:
            clients = await _own_client(agents.nomad)
        checks += check_versions("nomad", (client.attributes.get("nomad.version", "") for client in clients))
        if isinstance(nomad.token, Found):
            drain_unit = known_units.by_name.get(DRAIN) if known_units else None
            drains = settings.restore_eligibility or bool(drain_unit and (drain_unit.enabled or drain_unit.active))
            checks += await check_nomad_rights(agents.nomad, nomad.token.value, drains)
        if local and clients:
            checks += await check_drain(agents.nomad, clients[0], known_units, settings.restore_eligibility)

    if agents.consul:
        checks += _entries(report, lasting, nodes, agent, acls=isinstance(consul.token, Found))
    checks += _not_yet_said(report, checks, nomad.usable)
    if settings.jobs and (consul.usable or not agents.consul):
        from reconciler.doctor.identities import check_identities

        checks += await check_identities(settings, agents.consul, database)
    return [*checks, _state(database), *(check_units(units, settings) if local and agents.consul else ())]


async def _access(source: str, api: Api | None, settings: ConsulSettings | NomadSettings) -> _Access:
    unusable = Unknown(Fault.UNREACHABLE, "not asked")
    if api is None:
        return _Access([skipped(source, f"left out by --no-{source}")], unusable)
    checks, usable = await check_reach(api, settings)
    if not usable:
        return _Access([*checks, skipped(f"{source} token", f"{api.name} cannot be asked")], unusable)
    more, token = await check_token(api, settings)
    return _Access([*checks, *more], token)


async def _look(sweep: Sweep) -> tuple[Report, list[Finding]]:
    """The pass, and the disagreements that a second look confirms."""
    report = await sweep.run(Intent(look_only=True))
    if not (first := disagreements(report)):
        return report, []
    await asyncio.sleep(_SETTLING)
    report = await sweep.run(Intent(look_only=True))
    return report, [finding for key, finding in disagreements(report).items() if key in first]


async def _own_client(nomad: Nomad) -> list[Node]:
    """For a host with no Consul node to lead to it."""
    node_id = await this_node(None, nomad)
    node = await nomad.node(node_id.value) if isinstance(node_id, Found) else None
    return [node.value] if isinstance(node, Found) else []


def _entries(
    report: Report, lasting: list[Finding], nodes: list[Evidence], agent: ConsulAgent | None, *, acls: bool
) -> Iterator[Check]:
    if report.observation is None or not any(evidence.node.whole for evidence in nodes):
        yield skipped("entries", "Consul's entries could not be read")
        return
    knows_nomad = isinstance(report.observation.nomad.nodes, Found)
    yield from check_links(nodes) if knows_nomad else [skipped("link", "Nomad's nodes were not read")]
    if report.scope is Scope.CLUSTER:
        yield skipped("ghosts", "only node scope can compare an agent with the catalog and with Nomad")
    else:
        found = [*check_ghosts(lasting, nodes[0], parse_version(agent.config.version) if agent else None, acls)]
        found += check_registrations(lasting, nodes[0], report)
        for check in found:  # Finding nothing in a part of the picture is no clean bill.
            partial = check.status is Status.OK and not report.complete
            yield skipped(check.name, "not everything could be seen") if partial else check
    yield from check_pass(report)


def _not_yet_said(report: Report, checks: list[Check], nomad_usable: bool) -> list[Check]:
    """Whatever else keeps a pass from being complete."""
    fixes = [check.fix for check in checks if check.status is Status.FAULT]
    return [
        failed("pass", problem)
        for problem in report.problems
        if (nomad_usable or problem.source != "nomad") and not any(fix.endswith(_rule(problem)) for fix in fixes)
    ]


def _rule(problem: Unknown) -> str:
    return (problem.fix or problem.cause).rpartition(": ")[2]


def _state(database: Database) -> Check:
    lost = "so the journal and what is remembered across runs are lost"
    read = database.read(lambda connection: connection.execute("SELECT count(*) FROM journal").fetchone()[0])
    if isinstance(read, Unknown):
        return warning("state", read.cause, read.fix)
    folder = next(parent for parent in database.path.parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        return warning("state", f"{folder} cannot be written, {lost}", "use another user, or another --state-dir")
    content = "does not exist yet" if isinstance(read, Absent) else f"can be used; records in the journal: {read.value}"
    return ok("state", f"{database.path} {content}")
