"""The one pass. Every command that removes anything runs it; events, timers and signals only wake it."""

import time
from dataclasses import dataclass, replace

from reconciler.clients.agents import Agents
from reconciler.clients.consul import Agent, Consul, Fence
from reconciler.config.settings import Settings
from reconciler.core.address import parse_address
from reconciler.core.finding import Finding, Verdict
from reconciler.core.memory import Memory
from reconciler.core.planner import plan
from reconciler.core.policy import Scope
from reconciler.core.read import Unknown
from reconciler.core.remembering import keep_a_reset, remember_removals
from reconciler.core.report import Report
from reconciler.core.tokens import judge_tokens
from reconciler.host.boot import boot_id
from reconciler.state.database import Database
from reconciler.state.documents import Document
from reconciler.state.journal import Journal
from reconciler.sweep.cluster import ClusterObserver
from reconciler.sweep.node import DeclaredJobs, NodeObserver
from reconciler.sweep.progress import Progress
from reconciler.sweep.removal import remove
from reconciler.sweep.sight import Gaps
from reconciler.sweep.tokens import Tokens

_MOST_PROBLEMS = 20  # A broken proxy gives one for each node of a fleet.


@dataclass(frozen=True, slots=True)
class Intent:
    look_only: bool = False  # `plan` and `explain`: not even the state is written.
    force: bool = False
    host_stopping: bool = False
    standby: bool = False  # Another replica holds the lock.
    fence: Fence | None = None
    progress: Progress | None = None


class Sweep:
    def __init__(
        self, settings: Settings, agents: Agents, database: Database, declared: DeclaredJobs | None = None
    ) -> None:
        self._settings, self._consul, self._database, self._declared = settings, agents.consul, database, declared
        self._observer: NodeObserver | ClusterObserver | None = None
        self._tokens: Tokens | None = None
        if agents.consul and agents.nomad and settings.scope is Scope.CLUSTER:
            self._observer = ClusterObserver(agents.consul, agents.nomad)
            self._tokens = Tokens(agents.consul, database, settings)
        elif agents.consul:
            self._observer = NodeObserver(agents.consul, agents.nomad, declared)
        self._memories: dict[str, Document[Memory]] = {}
        self._fence: Fence | None = None
        self._nomad, self._region = agents.nomad, ""

    async def run(self, intent: Intent = Intent()) -> Report:
        started, scope, gaps = time.monotonic(), self._settings.scope, Gaps()
        if self._consul is None or self._observer is None:
            return Report(scope)
        agent = await self._consul.agent()
        if isinstance(agent, Unknown):
            return Report(scope, problems=(agent,), duration=time.monotonic() - started)

        acts = not (intent.look_only or intent.standby or self._settings.dry_run)
        # A dry run with --force shows what would go, and must not reset the breaker.
        remembers = not (intent.look_only or intent.host_stopping or (intent.force and not acts))
        subject = gaps.note(await self._subject(agent.value))
        if isinstance(subject, Unknown):  # No region is pinned yet.
            subject, acts, remembers = "", False, False
        policy = replace(
            self._settings.policy,
            acts=acts,
            force=intent.force,
            host_stopping=intent.host_stopping,
        )
        document = self._memory_of(f"memory/{scope}/{agent.value.config.datacenter}/{subject}")
        memory = recalled = self._recall(document, remembers)
        if intent.standby or (intent.fence and intent.fence != self._fence):
            memory = replace(memory, timers={})  # A new leader starts the grace periods afresh.

        progress = intent.progress or Progress()
        tokens = await self._tokens.read(gaps) if self._tokens else None  # Like entries, before Nomad is asked.
        if isinstance(self._observer, ClusterObserver):
            also = {token.allocation for token in tokens or ()}
            observation = await self._observer.observe(agent.value, memory, policy, gaps, progress, also)
        else:
            observation = await self._observer.observe(agent.value, memory, policy, gaps)
        planned = plan(observation, policy)
        if acts:
            planned = replace(
                planned, findings=await self._apply(self._consul, planned.findings, memory, intent.fence, progress)
            )

        leaks = None
        if self._tokens and tokens is not None:
            cluster = self._tokens.own_cluster(f"{observation.datacenter}/{subject}", tokens, observation, remembers)
            leaks, planned = judge_tokens(tokens, observation, policy, planned, cluster, complete=not gaps.problems)
            if not self._settings.revoke_tokens and any(token.verdict is Verdict.REMOVE for token in leaks):
                gaps.warnings.append("identity tokens have outlived their allocations; --revoke-tokens revokes them")
            elif acts:
                leaks = await self._tokens.revoke(leaks, intent.fence, progress)
        if remembers:
            self._save(
                document, remember_removals(planned.memory, planned.findings, policy, observation.now), recalled, intent
            )

        warnings = (*gaps.warnings, *sorted(self._database.warnings))
        self._database.warnings.clear()
        return Report(
            scope,
            planned.findings,
            tuple(gaps.problems)[:_MOST_PROBLEMS],
            warnings,
            planned.breaker,
            observation,
            planned.grace_ends_in,
            time.monotonic() - started,
            None if leaks is None else tuple(leaks),
        )

    async def _subject(self, agent: Agent) -> str | Unknown:
        """What the memory is about. One region's links must never be read as another's."""
        if self._settings.scope is Scope.NODE or self._nomad is None:
            return agent.config.node_name
        if not self._region:
            region = await self._nomad.region()
            if isinstance(region, Unknown):
                return region
            self._region = region.value.name
        return f"{self._region}/{self._settings.cluster.lock_key}"

    def _memory_of(self, name: str) -> Document[Memory]:
        if name not in self._memories:
            self._memories[name] = Document(self._database, name, Memory)
        return self._memories[name]

    def _recall(self, document: Document[Memory], remembers: bool) -> Memory:
        own_copy = document.unsaved  # This process has seen every pass since.
        stored = document.load() or Memory()
        memory = stored.in_boot(boot_id())
        # A file that cannot be written may have missed what ended a grace period, or that Nomad has been up.
        emboldens = memory.timers or (memory.recorded and memory.client_boot != memory.boot)
        if emboldens and remembers and not own_copy and not document.save(stored, always=True):
            return replace(memory, timers={}, recorded=frozenset())
        return memory

    def _save(self, document: Document[Memory], memory: Memory, recalled: Memory, intent: Intent) -> None:
        latest = (document.load() or Memory()).in_boot(memory.boot)  # Another process may share the file.
        if intent.standby:
            memory = replace(memory, timers=latest.timers)
        document.save(keep_a_reset(memory, recalled, latest))
        self._fence = intent.fence

    async def _apply(
        self, consul: Consul, findings: tuple[Finding, ...], memory: Memory, fence: Fence | None, progress: Progress
    ) -> tuple[Finding, ...]:
        results: list[Finding] = []
        if stale := [f for f in findings if f.verdict is Verdict.REMOVE and f.outcome is None]:
            client = parse_address(memory.client_address)
            results += await remove(consul, Journal(self._database), stale, fence, progress, client)
        if self._declared and (wanted := [f for f in findings if f.verdict is Verdict.REGISTER]):
            results += await self._declared.register(wanted)
        done = {(finding.node, finding.id): finding for finding in results}
        return tuple(done.get((finding.node, finding.id), finding) for finding in findings) if done else findings
