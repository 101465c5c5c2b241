"""The one pass. Every command that removes anything runs it; events, timers and signals only wake it."""

import time
from collections.abc import Iterable
from dataclasses import replace

from reconciler.clients.agents import Agents
from reconciler.clients.consul import Consul
from reconciler.config.settings import Settings
from reconciler.core.address import parse_address
from reconciler.core.finding import Finding, Verdict
from reconciler.core.mode import Mode
from reconciler.core.observation import Observation
from reconciler.core.planner import plan
from reconciler.core.policy import Scope
from reconciler.core.read import Unknown
from reconciler.core.report import Report
from reconciler.core.result import Plan
from reconciler.core.tokens import judge_tokens
from reconciler.state.database import Database
from reconciler.state.journal import Journal
from reconciler.sweep.cluster import ClusterObserver
from reconciler.sweep.memory import MemoryStore
from reconciler.sweep.node import DeclaredJobs, NodeObserver
from reconciler.sweep.progress import Progress
from reconciler.sweep.removal import remove
from reconciler.sweep.revocation import revoke
from reconciler.sweep.sight import Gaps

_MOST_PROBLEMS = 20  # A broken proxy gives one for each node of a fleet.


class Sweep:
    def __init__(
        self, settings: Settings, agents: Agents, database: Database, declared: DeclaredJobs | None = None
    ) -> None:
        self._settings, self._consul, self._database, self._declared = settings, agents.consul, database, declared
        self._policy, self._memory = settings.policy, MemoryStore(database)
        self._scope: NodeObserver | ClusterObserver | None = None
        if agents.consul and agents.nomad and settings.scope is Scope.CLUSTER:
            self._scope = ClusterObserver(agents.consul, agents.nomad, settings, database)
        elif agents.consul:
            self._scope = NodeObserver(agents.consul, agents.nomad, settings.policy, declared)

    async def run(self, mode: Mode = Mode(), progress: Progress | None = None) -> Report:
        if self._consul is None or self._scope is None:
            return Report(self._policy.scope)
        mode, progress = replace(mode, dry_run=self._settings.dry_run), progress or Progress()
        started, gaps = time.monotonic(), Gaps()
        if isinstance(agent := await self._consul.agent(), Unknown):
            return Report(self._policy.scope, problems=(agent,), duration=time.monotonic() - started)

        memory = self._memory.load(await self._scope.memory_name(agent.value), mode)
        observation = await self._scope.observe(agent.value, memory, mode, gaps, progress)
        planned = plan(observation, self._policy, mode)
        if mode.acts:
            planned = await self._apply(self._consul, planned, observation, mode, progress)
        self._memory.save(planned, observation.now, mode)
        return self._report(observation, planned, gaps, time.monotonic() - started)

    async def _apply(
        self, consul: Consul, planned: Plan, observation: Observation, mode: Mode, progress: Progress
    ) -> Plan:
        """The same plan, with the outcome of each thing that was tried."""
        journal, done = Journal(self._database), []
        if removals := planned.removals:
            client = parse_address(observation.memory.client_address)
            done += await remove(consul, journal, removals, mode.fence, progress, client)
        if self._declared and (wanted := [f for f in planned.findings if f.verdict is Verdict.REGISTER]):
            done += await self._declared.register(wanted)
        if done:  # The token of an entry that could not be removed may still be in use.
            planned = replace(planned, findings=_with_outcomes(planned.findings, done))
            planned = judge_tokens(observation, self._policy, planned)
        if self._settings.revoke_tokens and (leaked := planned.token_removals):
            revoked = await revoke(consul, journal, leaked, mode.fence, progress)
            planned = replace(planned, tokens=_with_outcomes(planned.tokens or (), revoked))
        return planned

    def _report(self, observation: Observation, planned: Plan, gaps: Gaps, duration: float) -> Report:
        if planned.token_removals and not self._settings.revoke_tokens:
            gaps.warnings.append("identity tokens have outlived their allocations; --revoke-tokens revokes them")
        warnings = (*gaps.warnings, *sorted(self._database.warnings))
        self._database.warnings.clear()
        return Report(
            self._policy.scope,
            planned.findings,
            tuple(gaps.problems)[:_MOST_PROBLEMS],
            warnings,
            planned.breaker,
            observation,
            planned.grace_ends_in,
            duration,
            planned.tokens,
        )


def _with_outcomes(findings: Iterable[Finding], done: Iterable[Finding]) -> tuple[Finding, ...]:
    by_entry = {(finding.node, finding.id): finding for finding in done}
    return tuple(by_entry.get((finding.node, finding.id), finding) for finding in findings)
