"""Node scope: follows this host's entries, its Nomad node and the allocations on it."""

import asyncio
import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from reconciler.clients.api import segment
from reconciler.clients.consul import NO_NODE, node_services_path
from reconciler.clients.leader import probe_period
from reconciler.clients.nomad_events import Event, EventStream
from reconciler.clients.watches import Topic
from reconciler.daemon.context import DaemonContext
from reconciler.daemon.follow.back_off import BackOff
from reconciler.host.waiting import woken
from reconciler.model.allocation import Allocation
from reconciler.model.finding import Outcome
from reconciler.model.focus import Focus
from reconciler.model.observation import PAUSE_KEY, Difference, NomadView
from reconciler.model.read import Found, Read
from reconciler.model.report import Report

_GAP = 0.01  # Short, since a proof may have come during the last pass. The watches space their wake-ups.
_AUDIT_INTERVALS = 10  # The audit lists the node's allocations, with their jobs and the finished ones.


class NodeFollower:
    def __init__(self, context: DaemonContext, tasks: asyncio.TaskGroup) -> None:
        self._context, self._interval, nomad = context, context.settings.interval, context.agents.nomad
        self.stream = EventStream(nomad, tasks, self._heard, self._missed) if nomad else None
        self._allocations: dict[str, Read[Allocation]] = {}
        self._events: list[Event] = []
        self._events_missed = False
        self._unsettled: Mapping[Difference, float] = {}
        self._to_confirm: set[str] = set()  # Allocations whose cached read may be why their entries differ.
        self._index = 0  # Of Nomad's allocations at the last pass, or 0 if it could not read them.
        self._audited_index = 0
        self._audit_at = self._pass_at = -math.inf
        self._retry = BackOff(self._interval)
        self._hosts = 0

    def probe_period(self) -> float:
        return probe_period(self._hosts)

    async def next_focus(self) -> Focus | None:
        await asyncio.sleep(_GAP)
        await woken(self._context.wake, max(0, self._pass_at - time.monotonic()))
        events, self._events, missed, self._events_missed = self._events, [], self._events_missed, False
        audit = time.monotonic() >= self._audit_at and self._index != self._audited_index
        if audit or not self._index or self.stream is None or self.stream.failed:
            return None
        outdated = {key for event in events for key in self._apply(event)} | self._to_confirm
        return Focus(self._allocations, frozenset(self._allocations if missed else outdated))

    def note(self, focus: Focus | None, report: Report) -> None:
        now, observation = time.monotonic(), report.observation
        nomad = observation.nomad if observation else NomadView()
        self._hosts = observation.hosts if observation else self._hosts
        before = self._index
        self._index = nomad.index.value if isinstance(nomad.index, Found) and report.complete else 0
        if focus is None:
            self._audited_index, self._audit_at = self._index, now + _spread(self._interval * _AUDIT_INTERVALS)
        elif self._index != self._audited_index:
            self._audited_index = 0  # A restore may bring that index back.
        # Those that have ended and have no entry are left out, or a pass would cost more the more have ended.
        with_entries = observation.nodes[0].allocations if observation else set()
        self._allocations = Focus(nomad.allocations).cached(nomad.allocations)
        self._allocations |= {key: nomad.allocation(key) for key in with_entries}

        failed = not report.complete or any(finding.outcome is Outcome.FAILED for finding in report.failures)
        pause = self._retry.next() if failed else self._retry.reset()
        unsettled = observation.unsettled if observation else {}
        new = {key.allocation for key in unsettled if key.allocation and key not in self._unsettled}
        self._unsettled, self._to_confirm = unsettled, set(focus.cached(new) if focus else ())
        self._pass_at = now + min([_spread(pause), *report.grace_ends.values(), *unsettled.values()])
        if focus and 0 < self._index < before:  # Nomad was restored, which no event tells.
            self._audit_at = self._pass_at = now
        if self.stream and isinstance(nomad.index, Found):
            self.stream.follow(self._event_topics(), nomad.index.value)
        self._context.watches.follow(self._context.wake.set, self._topics(report))

    def _heard(self, events: Sequence[Event]) -> None:
        if news := [event for event in events if event.deregistered_job or self._is_news(event.payload.allocation)]:
            self._events += news
            self._context.wake.set()

    def _missed(self) -> None:
        self._events_missed = True
        self._context.wake.set()

    def _is_news(self, told: Allocation | None) -> bool:
        known = self._allocations.get(told.id) if told else None
        return told is not None and not (isinstance(known, Found) and known.value.modify_index >= told.modify_index)

    def _apply(self, event: Event) -> Iterator[str]:
        """Yields the allocations that must be read again. An event has no job, so it serves only for the same one."""
        known = {key: read.value for key, read in self._allocations.items() if isinstance(read, Found)}
        if (told := event.payload.allocation) is None:
            yield from (key for key, allocation in known.items() if allocation.job_id == event.deregistered_job)
        elif told.id in known and self._is_news(told):
            if not told.meant_to_run:
                del self._allocations[told.id]  # The pass reads it only if it still has an entry.
            elif told.alloc_modify_index == known[told.id].alloc_modify_index:
                self._allocations[told.id] = Found(replace(told, job=known[told.id].job))
            else:
                yield told.id

    def _event_topics(self) -> set[str]:
        jobs = {read.value.job_id for read in self._allocations.values() if isinstance(read, Found)}
        # A topic cannot name a key that has a colon. Such a job's purge is left to the audit.
        return {f"Allocation:{key}" for key in self._allocations} | {f"Job:{job}" for job in jobs if ":" not in job}

    def _topics(self, report: Report) -> Iterator[Topic]:
        consul, nomad, observation = self._context.agents.consul, self._context.agents.nomad, report.observation
        if consul is None:
            return
        if observation is None:
            yield Topic(consul, "/v1/catalog/nodes", (("filter", NO_NODE),))  # Only to see the agent return.
            return
        if report.paused:
            yield Topic(consul, f"/v1/kv/{PAUSE_KEY}")
        yield Topic(consul, node_services_path(observation.nodes[0].name), by_body=True)
        if nomad is None:
            return
        clients = sorted(observation.nomad.known_nodes.values(), key=lambda c: (c.status == "ready", c.modify_index))
        if not clients or clients[-1].status != "ready":
            # Every change to any node or allocation wakes this query, so it is kept only until a client is ready here.
            yield Topic(nomad, "/v1/nodes", (("per_page", "1"),), gap=3 * round(self.probe_period()))
        if clients:
            yield Topic(nomad, path := f"/v1/node/{segment(clients[-1].id)}")
            if self.stream and self.stream.failed:
                yield Topic(nomad, f"{path}/allocations")


def _spread(seconds: float) -> float:
    """Hosts that booted together drift apart."""
    return seconds * random.uniform(0.9, 1)
