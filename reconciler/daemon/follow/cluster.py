"""Cluster scope: gives each pass the nodes that have changed, and audits the others slowly behind that."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from reconciler.clients.consul import Consul
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_events import Event, EventStream
from reconciler.clients.watches import Topic
from reconciler.daemon.context import DaemonContext
from reconciler.daemon.follow.audit import NODES_PER_SECOND, Audit
from reconciler.daemon.follow.fleet import FIRST_RETRY, Fleet
from reconciler.daemon.follow.timetable import Timetable, Work
from reconciler.host.waiting import woken
from reconciler.model.back_off import BackOff
from reconciler.model.finding import Kind, Outcome, Verdict
from reconciler.model.mode import Focus
from reconciler.model.observation import PAUSE_KEY, WorkloadTokens
from reconciler.model.read import Found
from reconciler.model.report import Report
from reconciler.sweep.observe.shared_reads import ReadProblems
from reconciler.sweep.observe.tokens import TokenReader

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
        self._retry = BackOff(FIRST_RETRY, self._interval)
        self._timetable = Timetable()
        self._timetable.ask(Work.END_OF_REST)
        self._timetable.ask(Work.WHOLE_PASS)
        self._brakes, self._tokens_in_doubt = (False, False), False
        self._whole_pass_over = asyncio.Event()  # A whole pass replaces the fleet, so comparisons wait for it.
        tasks.create_task(self._compare_on(Work.COMPARE_ALLOCATIONS, Audit.compare_allocations), name="allocations")
        tasks.create_task(self._compare_on(Work.COMPARE_CLIENTS, Audit.compare_clients), name="clients")
        tasks.create_task(self._compare_on(Work.COMPARE_DEAD, Audit.compare_dead), name="health")
        tasks.create_task(self._keep_auditing(), name="audit")
        tasks.create_task(self._whole_on(context.wake), name="wake")

    def probe_period(self) -> float:
        return 1.0

    async def next_focus(self) -> Focus | None:
        timetable = self._timetable
        await asyncio.sleep(timetable.due_in(Work.END_OF_REST))
        while True:
            self._apply_events()
            passes_due_in = timetable.due_in(Work.PASS, Work.WHOLE_PASS, Work.REGISTRY)
            due_in = min(passes_due_in, self._fleet.next_due - time.monotonic())
            if due_in <= 0:
                break
            await timetable.sleep(due_in)
        timetable.cancel(Work.PASS)
        registry = timetable.take_if_due(Work.REGISTRY)
        # Before a dead host's entries go, the breaker must know of every other dead host.
        if self._audit and self._fleet.dead_host_due(time.monotonic()) and not await self._audit.compare_dead():
            timetable.ask(Work.WHOLE_PASS)
        many = len(self._fleet.touched) > max(_MANY, len(self._fleet.nodes) / 4)
        if self._audit and not many and timetable.due_in(Work.WHOLE_PASS) > 0:
            return replace(self._fleet.take(time.monotonic()), registry=registry)
        if not self._nomad.pinned:
            await self._nomad.region()
        # Subscribed first, so that nothing falls between the reads and the events.
        self.stream.follow(
            ("Allocation", "Job", "Node") if self._nomad.pinned and not self._context.status.standby else ()
        )
        self._audit, self._fleet = None, Fleet(self._interval)
        timetable.cancel(Work.WHOLE_PASS)
        self._whole_pass_over.clear()
        return None

    def note(self, focus: Focus | None, report: Report) -> None:
        now, fleet, timetable = time.monotonic(), self._fleet, self._timetable
        nomad = report.observation and report.observation.nomad
        fleet.note(report, now)
        timetable.ask(Work.PASS, by=now + self._interval)
        timetable.move(Work.END_OF_REST, to=now + self._gap)
        # Between whole passes, wait as long as one took, so that a fleet's servers are not kept under load.
        rest = max(_LIST_GAP, min(report.duration, self._interval))
        if not (nomad and fleet.nodes and isinstance(nomad.index, Found) and isinstance(nomad.nodes, Found)):
            self._audit = None  # The breaker's count has gaps.
            timetable.move(Work.END_OF_REST, to=now + max(self._gap, rest))
        elif focus is None:
            self._audit = Audit(self._consul, self._nomad, fleet, nomad.index.value)
        if self._audit and any(finding.outcome is Outcome.REMOVED for finding in report.findings):
            self._audit.forget_catalog()
        if focus is None:
            self._tokens_in_doubt = any(token.verdict is not Verdict.KEEP for token in report.of_kind(Kind.TOKEN))
            timetable.ask(Work.WHOLE_PASS, by=now + report.grace_ends.get((Kind.TOKEN, ""), math.inf))
        if not report.complete:  # Only a whole pass shows that nothing fails any more.
            if focus is None or timetable.due_in(Work.WHOLE_PASS) == math.inf:
                timetable.ask(Work.WHOLE_PASS, by=now + max(self._retry.next(), rest))
        elif focus is None:
            self._retry.reset()
        if focus is None or focus.registry:
            timetable.move(Work.REGISTRY, to=now + _registry_due_in(report, self._interval))
        brakes = (report.paused, bool(report.fleet_breaker))
        if focus and brakes != self._brakes:
            fleet.touched |= fleet.unsettled - focus.nodes
            timetable.ask(Work.REGISTRY)
        self._brakes = brakes
        self._whole_pass_over.set()
        self._follow(report)

    def _follow(self, report: Report) -> None:
        consul, nomad, topics = self._consul, self._nomad, dict[Work, Topic]()
        if report.observation is None:
            topics[Work.PASS] = consul.agent_topic()
        else:
            topics[Work.PASS] = replace(consul.key_topic(PAUSE_KEY), by_body=True, gap=_LIST_GAP)
        if report.observation is None or self._context.status.standby:  # A standby reads only the clients.
            topics[Work.COMPARE_CLIENTS] = nomad.nodes_topic(self._list_gap)
        else:
            topics[Work.COMPARE_DEAD] = consul.critical_checks_topic()  # The watch on traffic shares it.
            # This answer costs the server a scan of every entry, and no audit could begin sooner.
            topics[Work.AUDIT] = consul.services_topic(self._list_gap)
            if self.stream.failed:  # Only then: each update of an allocation wakes both queries.
                topics[Work.COMPARE_CLIENTS] = nomad.nodes_topic(_LIST_GAP)
                topics[Work.COMPARE_ALLOCATIONS] = nomad.allocations_topic()
        for work, wake in self._timetable.wakers.items():
            self._context.watches.follow(wake, [topics[work]] if work in topics else [])

    @property
    def _audit_time(self) -> float:
        return len(self._fleet.nodes) / NODES_PER_SECOND

    @property
    def _list_gap(self) -> float:
        return max(round(self._audit_time), _LIST_GAP)

    async def _whole_on(self, event: asyncio.Event) -> None:
        while await woken(event, None):
            self._timetable.ask(Work.WHOLE_PASS)

    def _heard(self, events: Sequence[Event]) -> None:
        self._events += events
        self._timetable.wake()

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
        self._timetable.ask(Work.COMPARE_ALLOCATIONS)
        self._timetable.ask(Work.COMPARE_CLIENTS)
        self._timetable.ask(Work.PASS)  # After it, the blocking queries start or end.

    async def _compare_on(self, work: Work, compare: Callable[[Audit], Awaitable[bool]]) -> None:
        while True:
            await self._timetable.take_when_due(work)
            await self._whole_pass_over.wait()
            started = time.monotonic()
            if not (self._audit and await compare(self._audit)):
                self._timetable.ask(Work.WHOLE_PASS)
            self._timetable.wake()
            await asyncio.sleep(max(_LIST_GAP, time.monotonic() - started))

    async def _keep_auditing(self) -> None:
        began_at = time.monotonic()
        while True:
            self._timetable.ask(Work.AUDIT, by=began_at + self._interval)
            await self._timetable.take_when_due(Work.AUDIT)
            await self._whole_pass_over.wait()
            began_at = max(began_at, self._audit.began_at) if self._audit else began_at
            await asyncio.sleep(began_at + max(self._audit_time, self._gap, _LIST_GAP) - time.monotonic())
            await self._whole_pass_over.wait()
            began_at = time.monotonic()
            names = await self._audit.nodes_to_judge() if self._audit else None
            if names is None or await self._tokens_need_whole_pass():
                self._timetable.ask(Work.WHOLE_PASS)
                continue
            self._timetable.wake()
            for at in range(0, len(names), _AUDIT_STEP):
                await asyncio.sleep(_AUDIT_STEP / NODES_PER_SECOND if at else 0)
                self._fleet.touched.update(names[at : at + _AUDIT_STEP])
                self._timetable.wake()
            log.debug("audit done", extra={"nodes": len(names)})

    async def _tokens_need_whole_pass(self) -> bool:
        """Only the whole catalog, read afresh, can show that a token's allocation has no entry."""
        problems = ReadProblems()
        tokens = await self._tokens.read(problems) or WorkloadTokens()
        up = {key for key, client in self._fleet.clients.items() if client.status != "down"}
        in_use = [self._fleet.runs(token.allocation) for token in tokens.identities]
        in_use += [token.node_id in up for token in tokens.logins]
        return bool(problems.failures or problems.warnings) or self._tokens_in_doubt or not all(in_use)


class RegistryFollower:
    """Cluster scope without Consul: every pass is a whole one."""

    def __init__(self, context: DaemonContext) -> None:
        self._wake, self._interval = context.wake, context.settings.interval
        self._retry = BackOff(FIRST_RETRY, self._interval)
        self._due_at = -math.inf

    async def next_focus(self) -> Focus | None:
        await woken(self._wake, max(0, self._due_at - time.monotonic()))
        return None

    def note(self, _focus: Focus | None, report: Report) -> None:
        if report.complete:
            self._retry.reset()
        longest = self._interval if report.complete else self._retry.next()
        self._due_at = time.monotonic() + _registry_due_in(report, longest)


def _registry_due_in(report: Report, interval: float) -> float:
    """Nomad's own registry is polled, so that its cost does not grow with the rate of change."""
    return min(interval, report.grace_ends.get((Kind.NOMAD_SERVICE, ""), math.inf))
