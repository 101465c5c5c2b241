"""Cluster scope: gives each pass the nodes that have changed, and audits the others slowly behind that."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from reconciler.clients.consul import DEAD_OR_IN_MAINTENANCE, NO_NODE, Consul
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_events import Event, EventStream
from reconciler.clients.watches import Topic
from reconciler.daemon.context import DaemonContext
from reconciler.daemon.follow.audit import NODES_PER_SECOND, Audit
from reconciler.daemon.follow.back_off import BackOff
from reconciler.daemon.follow.fleet import Fleet
from reconciler.daemon.follow.registry import registry_due_in
from reconciler.host.waiting import woken
from reconciler.model.finding import Outcome, Verdict
from reconciler.model.focus import Focus
from reconciler.model.observation import PAUSE_KEY
from reconciler.model.read import Found
from reconciler.model.report import Report
from reconciler.sweep.observe.shared_reads import ReadProblems
from reconciler.sweep.observe.tokens import TokenReader, WorkloadTokens

log = logging.getLogger(__name__)

_AUDIT_STEP = 10  # Nodes.
_MANY = 200  # With more nodes touched than this, and than a quarter of the fleet, lists are cheaper than lookups.
_LIST_GAP = 0.25


class ClusterFollower:
    def __init__(self, context: DaemonContext, tasks: asyncio.TaskGroup, consul: Consul, nomad: Nomad) -> None:
        self._context, self._consul, self._nomad = context, consul, nomad
        self._interval, self._gap = context.settings.interval, context.settings.cluster.min_gap
        self.stream = EventStream(nomad, tasks, self._heard, self._missed)
        self._tokens = TokenReader(consul, context.database, context.settings)
        self._fleet = Fleet(self._interval)
        self._audit: Audit | None = None  # None until a pass has read the whole fleet.
        self._events: list[Event] = []
        self._retry = BackOff(self._interval)
        self._whole_at = self._pass_at = self._rested_at = -math.inf
        self._registry_at = math.inf
        self._brakes, self._tokens_in_doubt = (False, False), False
        self._wake, self._whole_pass_over, self._catalog_changed = (asyncio.Event() for _ in range(3))
        self._allocations_changed, self._clients_changed, self._dead_changed = (asyncio.Event() for _ in range(3))
        tasks.create_task(self._compare_on(self._allocations_changed, Audit.compare_allocations), name="allocations")
        tasks.create_task(self._compare_on(self._clients_changed, Audit.compare_clients), name="clients")
        tasks.create_task(self._compare_on(self._dead_changed, Audit.compare_dead), name="health")
        tasks.create_task(self._keep_auditing(), name="audit")
        tasks.create_task(self._whole_on(context.wake), name="wake")

    def probe_period(self) -> float:
        return 1.0

    async def next_focus(self) -> Focus | None:
        await asyncio.sleep(self._rested_at - time.monotonic())
        while True:
            self._apply_events()
            due = min(self._whole_at, self._pass_at, self._registry_at, self._fleet.next_due) - time.monotonic()
            if due <= 0:
                break
            await woken(self._wake, due)
        self._pass_at = math.inf
        if registry := self._registry_at <= time.monotonic():
            self._registry_at = math.inf
        # Before a dead host's entries go, the breaker must know of every other dead host.
        if self._audit and self._fleet.dead_host_due(time.monotonic()) and not await self._audit.compare_dead():
            self._whole_at = -math.inf
        many = len(self._fleet.touched) > max(_MANY, len(self._fleet.nodes) / 4)
        if self._audit and not many and time.monotonic() < self._whole_at:
            return replace(self._fleet.take(time.monotonic()), registry=registry)
        if not self._nomad.pinned:
            await self._nomad.region()
        # Subscribed first, so that nothing falls between the reads and the events.
        self.stream.follow(
            ("Allocation", "Job", "Node") if self._nomad.pinned and not self._context.status.standby else ()
        )
        self._audit, self._fleet, self._whole_at = None, Fleet(self._interval), math.inf
        self._whole_pass_over.clear()
        return None

    def note(self, focus: Focus | None, report: Report) -> None:
        now, fleet, nomad = time.monotonic(), self._fleet, report.observation and report.observation.nomad
        fleet.note(report, now)
        self._pass_at = min(self._pass_at, now + self._interval)  # It may have been asked for during this pass.
        self._rested_at = now + self._gap
        # Between whole passes, wait as long as one took, so that a fleet's servers are not kept under load.
        rest = max(_LIST_GAP, min(report.duration, self._interval))
        if not (nomad and fleet.nodes and isinstance(nomad.index, Found) and isinstance(nomad.nodes, Found)):
            self._audit = None  # The breaker's count has gaps.
            self._rested_at = now + max(self._gap, rest)
        elif focus is None:
            self._audit = Audit(self._consul, self._nomad, fleet, nomad.index.value)
        if self._audit and any(finding.outcome is Outcome.REMOVED for finding in (*report.findings, *report.leftovers)):
            self._audit.forget_catalog()
        if focus is None:
            self._tokens_in_doubt = any(token.verdict is not Verdict.KEEP for token in report.tokens or ())
            self._whole_at = min(self._whole_at, now + report.grace_ends.get(None, math.inf))
        if not report.complete:  # Only a whole pass shows that nothing fails any more.
            if focus is None or self._whole_at == math.inf:
                self._whole_at = min(self._whole_at, now + max(self._retry.next(), rest))
        elif focus is None:
            self._retry.reset()
        if focus is None or focus.registry:
            self._registry_at = now + registry_due_in(report, self._interval)
        if self._brakes != (brakes := (report.paused, bool(report.breaker))) and focus:
            fleet.touched |= fleet.unsettled - focus.nodes
            self._registry_at = -math.inf
        self._brakes = brakes
        self._whole_pass_over.set()
        self._follow(report)

    def _follow(self, report: Report) -> None:
        consul, nomad, watches = self._consul, self._nomad, self._context.watches
        acts = report.observation is not None and not self._context.status.standby  # A standby only keeps its links.
        pause = Topic(consul, f"/v1/kv/{PAUSE_KEY}", by_body=True, gap=_LIST_GAP)
        agent = Topic(consul, "/v1/catalog/nodes", (("filter", NO_NODE),))
        watches.follow(self._pass_now, [agent if report.observation is None else pause])
        # Each update of an allocation moves the nodes' index too, so both queries are only for want of the stream.
        clients = Topic(nomad, "/v1/nodes", (("per_page", "1"),), gap=_LIST_GAP if acts else self._list_gap)
        watches.follow(self._clients_changed.set, [clients] * (not acts or self.stream.failed))
        allocations = Topic(nomad, "/v1/allocations", (("namespace", "*"), ("per_page", "1")))
        watches.follow(self._allocations_changed.set, [allocations] * (acts and self.stream.failed))
        dead = Topic(consul, "/v1/health/state/critical", (("filter", DEAD_OR_IN_MAINTENANCE),), by_body=True)
        watches.follow(self._dead_changed.set, [dead] * acts)
        # This answer costs the server a scan of every entry, and no audit could begin sooner.
        services = Topic(consul, "/v1/catalog/services", gap=self._list_gap)
        watches.follow(self._catalog_changed.set, [services] * acts)

    @property
    def _audit_time(self) -> float:
        return len(self._fleet.nodes) / NODES_PER_SECOND

    @property
    def _list_gap(self) -> float:
        return max(round(self._audit_time), _LIST_GAP)

    def _pass_now(self) -> None:
        self._pass_at = -math.inf
        self._wake.set()

    def _whole_pass_now(self) -> None:
        self._whole_at = -math.inf
        self._wake.set()

    async def _whole_on(self, event: asyncio.Event) -> None:
        while await woken(event, None):
            self._whole_pass_now()

    def _heard(self, events: Sequence[Event]) -> None:
        self._events += events
        self._wake.set()

    def _apply_events(self) -> None:
        """Between passes, since an event may be about an entry that the pass under way has just found."""
        events, self._events = self._events, []
        for event in events:
            if event.payload.allocation:
                self._fleet.allocation_changed(event.payload.allocation)
            elif event.payload.node:
                self._fleet.client_changed(event.payload.node, gone=event.deregistered_node)
            elif event.deregistered_job:
                self._fleet.job_deregistered(event.deregistered_job)

    def _missed(self) -> None:
        self._allocations_changed.set()
        self._clients_changed.set()
        self._pass_now()  # After it, the blocking queries start or end.

    async def _compare_on(self, changed: asyncio.Event, compare: Callable[[Audit], Awaitable[bool]]) -> None:
        while await woken(changed, None):
            await self._whole_pass_over.wait()
            started = time.monotonic()
            if not (self._audit and await compare(self._audit)):
                self._whole_pass_now()
            self._wake.set()
            await asyncio.sleep(max(_LIST_GAP, time.monotonic() - started))

    async def _keep_auditing(self) -> None:
        began_at = time.monotonic()
        while True:
            await woken(self._catalog_changed, max(0, began_at + self._interval - time.monotonic()))
            await self._whole_pass_over.wait()
            began_at = max(began_at, self._audit.began_at) if self._audit else began_at
            await asyncio.sleep(began_at + max(self._audit_time, self._gap, _LIST_GAP) - time.monotonic())
            await self._whole_pass_over.wait()
            began_at = time.monotonic()
            names = await self._audit.nodes_to_judge() if self._audit else None
            if names is None or await self._tokens_need_whole_pass():
                self._whole_pass_now()
                continue
            self._wake.set()
            for at in range(0, len(names), _AUDIT_STEP):
                await asyncio.sleep(_AUDIT_STEP / NODES_PER_SECOND if at else 0)
                self._fleet.touched.update(names[at : at + _AUDIT_STEP])
                self._wake.set()
            log.debug("audit done", extra={"nodes": len(names)})

    async def _tokens_need_whole_pass(self) -> bool:
        """Only the whole catalog, read afresh, can show that a token's allocation has no entry."""
        problems = ReadProblems()
        identities, logins = await self._tokens.read(problems) or WorkloadTokens([], [])
        up = {key for key, client in self._fleet.clients.items() if client.status != "down"}
        in_use = all(self._fleet.runs(t.allocation) for t in identities) and all(t.node_id in up for t in logins)
        return bool(problems.failures or problems.warnings) or self._tokens_in_doubt or not in_use
