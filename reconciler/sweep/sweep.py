"""The one pass. Every command that removes anything runs it; events, timers and signals only wake it."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from reconciler.clients.agents import Agents
from reconciler.config.settings import Settings
from reconciler.model.finding import Finding, Kind, Verdict
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.model.observation import Observation
from reconciler.model.policy import Scope
from reconciler.model.read import Unknown
from reconciler.model.report import MAX_PROBLEMS, Report
from reconciler.plan.cached_reads import needs_fresh_reads
from reconciler.plan.planner import plan
from reconciler.plan.result import Plan
from reconciler.state.database import Database
from reconciler.state.journal import Journal
from reconciler.sweep.apply.applier import Remover, apply
from reconciler.sweep.apply.checks import CheckRemover
from reconciler.sweep.apply.entries import EntryRemover
from reconciler.sweep.apply.marks import mark
from reconciler.sweep.apply.nodes import NodeRemover
from reconciler.sweep.apply.nomad_records import RecordRemover
from reconciler.sweep.apply.tokens import TokenRemover
from reconciler.sweep.memory import MemoryStore, coverage_of
from reconciler.sweep.observe.node import DeclaredJobs, NodeObserver
from reconciler.sweep.observe.other_namespaces import note_other_namespaces
from reconciler.sweep.observe.shared_reads import ReadProblems
from reconciler.sweep.progress import Progress

if TYPE_CHECKING:
    from reconciler.sweep.observe.cluster import ClusterObserver
    from reconciler.sweep.observe.registry import RegistryObserver

Observe = Callable[[Memory, Mode, ReadProblems, Progress], Awaitable[Observation]]
REMOVERS: dict[Kind, type[Remover]] = {
    Kind.SERVICE: EntryRemover,
    Kind.TOKEN: TokenRemover,
    Kind.CHECK: CheckRemover,
    Kind.NODE: NodeRemover,
    Kind.NOMAD_SERVICE: RecordRemover,
}


class Sweep:
    def __init__(
        self,
        settings: Settings,
        agents: Agents,
        database: Database,
        declared: DeclaredJobs | None = None,
        *,
        daemon: bool = False,
    ) -> None:
        self._settings, self._consul, self._database, self._declared = settings, agents.consul, database, declared
        self._policy = settings.policy
        self._memory = MemoryStore(database, coverage_of(settings, with_jobs=declared is not None), daemon=daemon)
        self._agents = agents
        self._scope: NodeObserver | ClusterObserver | None = None
        self._without_consul: RegistryObserver | None = None
        if agents.nomad and settings.scope is Scope.CLUSTER:
            from reconciler.sweep.observe import cluster, registry  # The hooks start faster without them.

            if agents.consul:
                self._scope = cluster.ClusterObserver(agents.consul, agents.nomad, settings, database)
            else:
                self._without_consul = registry.RegistryObserver(agents.nomad, settings)
        elif agents.consul:
            self._scope = NodeObserver(agents.consul, agents.nomad, settings.policy, declared)

    def close(self) -> None:
        self._memory.close()

    async def run(self, mode: Mode = Mode(), progress: Progress | None = None) -> Report:
        mode, progress = replace(mode, dry_run=self._settings.dry_run), progress or Progress()
        started = time.monotonic()
        if observer := self._without_consul:
            return await self._pass(await observer.memory_name(), observer.observe, mode, progress, started)
        if self._consul is None or self._scope is None:
            return Report(self._policy.scope, warnings=self._policy.warnings)
        if isinstance(agent := await self._consul.agent(), Unknown):
            return Report(self._policy.scope, problems=(agent,), duration=time.monotonic() - started)
        memory_name, observe = await self._scope.memory_name(agent.value), partial(self._scope.observe, agent.value)
        report = await self._pass(memory_name, observe, mode, progress, started)
        return await note_other_namespaces(self._consul, agent.value, report)

    async def follow_deaths(self, wake: Callable[[], None]) -> None:
        """For the daemon. The pass that follows a death does not wait for Nomad."""
        if isinstance(self._scope, NodeObserver):
            await self._scope.deaths.follow(wake)

    async def _pass(
        self, memory_name: str | None, observe: Observe, mode: Mode, progress: Progress, started: float
    ) -> Report:
        memory, problems = self._memory.load(memory_name, mode), ReadProblems()
        observation = await observe(memory, mode, problems, progress)
        planned = plan(observation, self._policy, mode)
        while mode.focus and (fresher := needs_fresh_reads(mode.focus, observation, planned, self._policy.scope)):
            mode, problems = replace(mode, focus=fresher), ReadProblems()
            observation = await observe(memory, mode, problems, progress)
            planned = plan(observation, self._policy, mode)
        if mode.acts:
            planned = await self._apply(planned, observation, mode, progress)
        if mode.acts and self._consul:
            for failure in await mark(self._consul, planned.markings, mode.held_lock, progress):
                problems.note(failure)
        if not observation.without_nomad:
            self._memory.save(planned, observation.now, mode, complete=not problems.failures)
        warnings = (*problems.warnings, *self._policy.warnings, *sorted(self._database.warnings))
        self._database.warnings.clear()
        grace_ends = dict(planned.grace_ends)
        for node, wait in observation.ask_clients_in.items():
            grace_ends[Kind.SERVICE, node] = min(wait, grace_ends.get((Kind.SERVICE, node), wait))
        return Report(
            self._policy.scope,
            planned.findings,
            tuple(problems.failures)[:MAX_PROBLEMS],
            warnings,
            planned.breaker,
            observation,
            grace_ends,
            time.monotonic() - started,
            fleet=planned.fleet,
            skipped=planned.skipped,
        )

    async def _apply(self, planned: Plan, observation: Observation, mode: Mode, progress: Progress) -> Plan:
        """Carries out the plan, and returns it with the outcome of each removal and registration."""
        journal, done = Journal(self._database), list[Finding]()
        for kind, remover in REMOVERS.items():
            if stale := planned.removals(kind):
                done += await apply(remover(self._agents, observation, mode.held_lock, progress), journal, stale)
        if self._declared and (wanted := [f for f in planned.findings if f.verdict is Verdict.REGISTER]):
            done += await self._declared.register(wanted)
        if not done:
            return planned
        outcomes = {(finding.kind, finding.node, finding.id): finding for finding in done}
        return replace(planned, findings=tuple(outcomes.get((f.kind, f.node, f.id), f) for f in planned.findings))
