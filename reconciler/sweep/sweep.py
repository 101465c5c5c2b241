"""The one pass. Every command that removes anything runs it; events, timers and signals only wake it."""

import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from reconciler.clients.agents import Agents
from reconciler.clients.consul import Consul, ConsulAgent
from reconciler.config.settings import Settings
from reconciler.model.finding import Finding, Kind, Verdict
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.model.observation import Observation
from reconciler.model.policy import Scope
from reconciler.model.read import Unknown
from reconciler.model.report import MAX_PROBLEMS, Report
from reconciler.plan.cached_reads import needs_fresh_reads
from reconciler.plan.leftovers.tokens import judge_tokens
from reconciler.plan.planner import plan
from reconciler.plan.result import Plan
from reconciler.state.database import Database
from reconciler.state.journal import Journal
from reconciler.sweep.apply.client_guard import ClientGuard
from reconciler.sweep.apply.mark_entries import mark
from reconciler.sweep.apply.prune_nodes import prune_nodes
from reconciler.sweep.apply.remove_checks import remove_checks
from reconciler.sweep.apply.remove_entries import remove
from reconciler.sweep.apply.remove_nomad_services import remove_nomad_services
from reconciler.sweep.apply.revoke_tokens import revoke
from reconciler.sweep.memory import MemoryStore, coverage_of
from reconciler.sweep.observe.node import DeclaredJobs, NodeObserver
from reconciler.sweep.observe.other_namespaces import note_other_namespaces
from reconciler.sweep.observe.shared_reads import ReadProblems
from reconciler.sweep.progress import Progress

if TYPE_CHECKING:
    from reconciler.sweep.observe.registry import RegistryObserver

Observe = Callable[[Memory, Mode, ReadProblems, Progress], Awaitable[Observation]]


class Observer(Protocol):
    """Reads for one scope: NodeObserver or ClusterObserver."""

    async def memory_name(self, agent: ConsulAgent) -> str | None: ...

    async def observe(
        self, agent: ConsulAgent, memory: Memory, mode: Mode, problems: ReadProblems, progress: Progress
    ) -> Observation: ...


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
        self._nomad = agents.nomad
        self._scope: Observer | None = None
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
        if mode.acts and self._consul:
            planned = await self._apply(self._consul, planned, observation, mode, progress)
            for failure in await mark(self._consul, planned.markings, mode.held_lock, progress):
                problems.note(failure)
        if mode.acts and self._nomad and observation.registry and (stale := planned.removals_of(Kind.NOMAD_SERVICE)):
            done = await remove_nomad_services(
                self._nomad,
                self._consul,
                Journal(self._database),
                stale,
                observation.registry,
                mode.held_lock,
                progress,
            )
            planned = replace(planned, leftovers=_with_outcomes(planned.leftovers, done))
        if not observation.without_nomad:
            self._memory.save(planned, observation.now, mode, complete=not problems.failures)
        return self._report(observation, planned, problems, time.monotonic() - started)

    async def _apply(
        self, consul: Consul, planned: Plan, observation: Observation, mode: Mode, progress: Progress
    ) -> Plan:
        """Carries out the plan, and returns it with the outcome of each removal and registration."""
        journal, done = Journal(self._database), []
        if removals := planned.removals:
            done += await remove(consul, journal, removals, mode.held_lock, progress, ClientGuard(observation))
        if self._declared and (wanted := [f for f in planned.findings if f.verdict is Verdict.REGISTER]):
            done += await self._declared.register(wanted)
        if done:  # The token of an entry that could not be removed may still be in use.
            planned = replace(planned, findings=_with_outcomes(planned.findings, done))
            planned = judge_tokens(observation, self._policy, planned)
        if self._settings.revoke_tokens and (leaked := planned.token_removals):
            revoked = await revoke(consul, journal, leaked, mode.held_lock, progress)
            planned = replace(planned, tokens=_with_outcomes(planned.tokens or (), revoked))
        done = []
        if checks := planned.removals_of(Kind.CHECK):
            done += await remove_checks(consul, journal, checks, mode.held_lock)
        if nodes := planned.removals_of(Kind.NODE):
            done += await prune_nodes(consul, journal, nodes, mode.held_lock, progress)
        return replace(planned, leftovers=_with_outcomes(planned.leftovers, done))

    def _report(self, observation: Observation, planned: Plan, problems: ReadProblems, duration: float) -> Report:
        if planned.token_removals and not self._settings.revoke_tokens:
            problems.warnings.append("identity tokens have outlived their allocations; --revoke-tokens revokes them")
        warnings = (*problems.warnings, *self._policy.warnings, *sorted(self._database.warnings))
        self._database.warnings.clear()
        return Report(
            self._policy.scope,
            planned.findings,
            tuple(problems.failures)[:MAX_PROBLEMS],
            warnings,
            planned.breaker,
            observation,
            planned.grace_ends,
            duration,
            planned.tokens,
            fleet=planned.fleet,
            leftovers=planned.leftovers,
        )


def _with_outcomes(findings: Iterable[Finding], done: Iterable[Finding]) -> tuple[Finding, ...]:
    by_entry = {(finding.kind, finding.node, finding.id): finding for finding in done}
    return tuple(by_entry.get((finding.kind, finding.node, finding.id), finding) for finding in findings)
