"""Follows each live instance's way, and reads more only about those in doubt. It sends one request at a time."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence

from reconciler.clients import consul_health
from reconciler.clients.agents import Agents
from reconciler.config.settings import Settings
from reconciler.model.finding import Finding, Reason
from reconciler.model.observation import SETTLE_TIME
from reconciler.model.plural import plural
from reconciler.model.read import Found, Unknown
from reconciler.model.report import Report
from reconciler.model.traffic import (
    CheckState,
    Diagnosis,
    FailingSince,
    Instance,
    Key,
    Result,
    key_of,
    may_be_diagnosed,
)
from reconciler.plan.traffic.task import START_TIME, start_time_left, started_at
from reconciler.plan.traffic.way import Way, follow
from reconciler.state.database import Database
from reconciler.state.documents import Document
from reconciler.sweep.traffic.allocations import MOST_READS, Allocations
from reconciler.sweep.traffic.check_reads import CheckTimes, NomadChecks, OwnNodeChecks, share_out
from reconciler.sweep.traffic.instances import Instances
from reconciler.sweep.traffic.outages import Outages
from reconciler.sweep.traffic.probes import DnsProbes, PortProbes, from_afar

log = logging.getLogger(__name__)

CRASHED = "could not see whether services get traffic; report the log's traceback"
_LATE = "there was no time to see whether services get traffic; raise --deadline"
_AUDIT_INTERVALS = 10
_Failure = tuple[Key, Reason | None, int]  # With the version of the job that the allocation runs.


class Diagnoser:
    def __init__(self, settings: Settings, agents: Agents, database: Database, *, daemon: bool = False) -> None:
        self._consul, self._nomad, self._daemon = agents.consul, agents.nomad, daemon
        interval, audit = settings.interval, settings.interval * _AUDIT_INTERVALS
        self._known = Instances(settings.policy)
        self._allocations = Allocations(agents.nomad, self._known, audit)
        self._outages = Outages(agents.consul, self._allocations)
        self._own_checks = OwnNodeChecks(agents.consul) if agents.consul else None
        self._nomad_checks = NomadChecks(agents.nomad, interval if daemon else 1, audit) if agents.nomad else None
        self._ports, self._dns = PortProbes(audit), DnsProbes(interval, audit)
        self._stored = Document(database, f"failing checks/{settings.scope}", dict[str, FailingSince])
        self._saved = self._stored.load() or {}
        self._times = CheckTimes(self._saved, watches=daemon)
        self._first_seen: dict[_Failure, float] = {}
        self._watched: set[str] = set()  # Cluster scope: the nodes that the last look was about.
        self._warnings: list[str] = []
        self.ways: list[Way] = []  # Of the one service that the last look was about.
        self.unsettled_for = 0.0  # Seconds until all that the last look saw has lasted long enough to count.
        self.look_again_in = math.inf

    def note(self, report: Report) -> bool:
        """Takes in a pass. Returns whether that may change the diagnosis."""
        if (observation := report.observation) is None:
            return False
        self._known.note(report, observation)
        self._allocations.note(observation)
        if self._known.own and self._own_checks:
            self._own_checks.note(observation.nodes[0])
            self._ports.note(observation)
        if self._known.own or observation.others is None or observation.registry:
            return True
        nodes = observation.nodes
        return any(node.name in self._watched or node.failing or self._known.nodes[node.name].pending for node in nodes)

    async def diagnose(self, report: Report, service: str | None = None) -> Report:
        """For a command. It looks twice if it must, to see that a failure lasts. `service` limits it to that one."""
        if not self.note(report):
            return report
        api, diagnosis = self._consul or self._nomad, Diagnosis()
        ends = api.transport.deadline if api else math.inf
        try:
            async with asyncio.timeout_at(ends if ends < math.inf else None):
                diagnosis = await self.look(service)
                if self.unsettled_for and ends - time.monotonic() < 2 * SETTLE_TIME:
                    raise TimeoutError
                if self.unsettled_for:
                    await asyncio.sleep(self.unsettled_for)
                    diagnosis = await self.look(service)
        except TimeoutError:
            diagnosis = Diagnosis(diagnosis.findings, warnings=(_LATE,))
        except Exception:  # A report must not cost `plan` its findings, or change its exit code.
            log.exception("the look at the services' traffic crashed")
            diagnosis = Diagnosis(warnings=(CRASHED,))
        # A pass that is incomplete has already said what cannot be read.
        return (diagnosis if report.complete else Diagnosis(diagnosis.findings)).added_to(report)

    async def look(self, service: str | None = None) -> Diagnosis:
        clock, self._warnings = time.time(), []
        instances = await (self._on_this_host if self._known.own else self._in_the_cluster)(service, clock)
        await self._read_nomads_checks(instances, service)
        self._times.note(_with_sidecars(instances), clock)
        ways, doubted = list[Way](), list[Way]()
        for way in map(follow, instances):
            (doubted if service or way.in_doubt or way.instance.allocation is None else ways).append(way)
        if unread := await self._allocations.read_for(doubted, self._is_confirmed):
            self._warnings.append(f"could not see why some services get no traffic: {unread}")
        ways += [follow(way.instance) for way in doubted if self._allocations.belongs(way.instance)]
        self.ways = ways if service else []
        findings = self._lasting(ways)
        if self._daemon:
            self._save_times(ways, findings)
        down = await self._outages.among(findings.values()) if self._daemon else frozenset[str]()
        return Diagnosis(findings, down, tuple(dict.fromkeys(self._warnings)))

    async def _on_this_host(self, service: str | None, clock: float) -> list[Instance]:
        observation = self._known.own
        assert observation and self._own_checks
        [node] = observation.nodes
        instances = self._known.of_findings(self._known.nodes[node.name].findings, clock)
        instances = [one for one in (*instances, *self._known.unjudged_here(clock)) if _wanted(one, service)]
        entries = [one for one in _with_sidecars(instances) if one.finding.entry]
        if entries:
            on_agent, in_catalog = map(self._noted, await self._own_checks.read(node))
            for instance, checks in share_out(in_catalog, entries):
                instance.checks = checks
            for instance, checks in share_out(
                on_agent, [one for one in entries if not node.agent_lacks(one.finding.id)]
            ):
                instance.agent_checks = checks
        await self._ports.from_this_host(_with_sidecars(instances), observation)
        await self._dns.ask(instances, self._known.agent, observation.this_host.consul_node)
        return instances

    async def _in_the_cluster(self, service: str | None, clock: float) -> list[Instance]:
        """A fleet has too many to follow them all: only those with a critical check, or with no running task."""
        known, critical = self._known, defaultdict[str, list[CheckState]](list)
        if (
            self._consul
            and not service
            and isinstance(read := self._noted(await consul_health.critical(self._consul)), Found)
        ):
            for check in read.value:
                critical[check.node].append(check)
        instances, self._watched = [], set()
        for name, on_node in known.nodes.items():
            if not (service or name in critical or on_node.pending):
                continue
            failing = {check.service_id for check in critical.get(name, ()) if not check.is_maintenance}
            made = [one for one in known.of_findings(on_node.findings, clock) if _wanted(one, service)]
            if not service and "" not in failing:
                made = [one for one in made if one.finding.allocation in on_node.pending or _any_in(failing, one)]
            if not (made and self._consul):
                continue
            self._watched.add(name)
            # Only all of a node's checks show that a service has none.
            whole = (service or on_node.pending) and len(self._watched) <= MOST_READS
            checks = self._noted(await consul_health.of_node(self._consul, name)) if whole else Found(critical[name])
            for instance, own in share_out(checks, _with_sidecars(made)):
                instance.checks = own if whole or (isinstance(own, Found) and own.value) else instance.checks
            instances += made
        records = await self._records_in_doubt(service)
        instances += [one for one in known.of_findings(records, clock) if _wanted(one, service)]
        if service:
            pending, unread = await self._allocations.not_started(service, instances, clock)
            instances += pending
            self._warnings += [f"instances that have not started may be left out: {unread}"] if unread else []
            await from_afar(_with_sidecars(instances), {name: each.node for name, each in known.nodes.items()})
        return instances

    async def _records_in_doubt(self, service: str | None) -> list[Finding]:
        records, reads = self._known.records, self._known.registry.allocations
        if service:
            return [record for own in records.values() for record in own if record.service == service]
        live = {
            key: read.value for key in records if isinstance(read := reads.get(key), Found) and read.value.meant_to_run
        }
        clients = self._known.clients
        ready = {key: a for key, a in live.items() if a.node_id in clients and clients[a.node_id].status == "ready"}
        doubted = {key for key, allocation in ready.items() if allocation.client_status == "pending"}
        if self._nomad_checks:
            running = [key for key, allocation in ready.items() if allocation.client_status == "running"]
            if (left := await self._nomad_checks.refresh(running, MOST_READS)) and not self._daemon:
                cause = f"Nomad's own checks were not read for {plural(left, 'allocation')}"
                self._warnings.append(f"{cause}; `explain SERVICE` reads those of one service")
            doubted |= self._nomad_checks.failing()
        return [record for key in sorted(doubted) for record in records[key]]

    async def _read_nomads_checks(self, instances: Sequence[Instance], service: str | None) -> None:
        native = [one for one in instances if not one.in_consul]
        if self._nomad_checks is None:
            return
        if self._known.own or service:
            asked = [one for one in native if not one.declared or one.declared.service.checks]
            running = [
                a.id for one in asked if (a := one.allocation) and a.client_status == "running" and a.meant_to_run
            ]
            await self._nomad_checks.refresh(running, MOST_READS)
        if unread := self._nomad_checks.unread():
            self._warnings.append(f"could not see whether Nomad's own checks pass: {unread}")
        for instance in native:
            if instance.declared and not instance.declared.service.checks:
                instance.checks = Found([])
            else:
                self._nomad_checks.give(instance)

    def _noted(self, checks: Found[list[CheckState]] | Unknown) -> Found[list[CheckState]] | Unknown:
        if isinstance(checks, Unknown):
            self._warnings.append(f"could not see whether the services' checks pass: {checks}")
        return checks

    def _is_confirmed(self, way: Way) -> bool:
        """Whether all that fails on this way did so at the last look too, and has counted since."""
        seen = (self._first_seen.get(_identity(way, failure), math.inf) for failure in way.failures)
        return all(time.monotonic() - since > SETTLE_TIME + 1 for since in seen)

    def _lasting(self, ways: Sequence[Way]) -> dict[Key, Finding]:
        now, before, self._first_seen = time.monotonic(), self._first_seen, {}
        findings, waits, starts = {}, [], []
        for way in (way for way in ways if way.in_doubt):
            if (age := way.instance.clock - started_at(way.instance)) < 3 * START_TIME:
                starts.append(max(START_TIME - age, SETTLE_TIME))
            if left := start_time_left(way.instance):
                starts.append(max(left, SETTLE_TIME))
            for failure in reversed(way.failures if self._allocations.can_tell(way.instance) else []):
                if (finding := way.finding(failure)) is None:
                    continue
                since = self._first_seen[_identity(way, failure)] = before.get(_identity(way, failure), now)
                if failure.certain or now - since >= SETTLE_TIME:
                    findings[key_of(finding)] = finding
                else:
                    waits.append(since + SETTLE_TIME - now)
        self.unsettled_for, self.look_again_in = max(waits, default=0.0), min([*waits, *starts], default=math.inf)
        return findings

    def _save_times(self, ways: Sequence[Way], findings: dict[Key, Finding]) -> None:
        """So that `plan` and `explain` can say since when a check has failed."""
        reported = _with_sidecars([way.instance for way in ways if key_of(way.instance.finding) in findings])
        times = {f"{one.finding.node}/{key}": since for one in reported for key, since in one.failing_since.items()}
        if times != self._saved:
            self._saved = times
            self._stored.save(times)


def _wanted(instance: Instance, service: str | None) -> bool:
    if service is None:
        return may_be_diagnosed(instance.finding)
    return service in {one.finding.service for one in _with_sidecars([instance])}


def _any_in(entry_ids: set[str], instance: Instance) -> bool:
    return any(one.finding.id in entry_ids for one in _with_sidecars([instance]))


def _with_sidecars(instances: Sequence[Instance]) -> list[Instance]:
    return [*instances, *(instance.sidecar for instance in instances if instance.sidecar)]


def _identity(way: Way, failure: Result) -> _Failure:
    allocation = way.instance.allocation
    return key_of(way.instance.finding), failure.reason, allocation.alloc_modify_index if allocation else 0
