"""Node scope: follows this host's entries, its Nomad node and the allocations on it."""

import asyncio
import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence, Set

from reconciler.clients.leader import probe_period
from reconciler.clients.nomad_events import Event, EventStream
from reconciler.clients.watches import Topic
from reconciler.daemon.context import DaemonContext
from reconciler.daemon.follow.fleet import FIRST_RETRY
from reconciler.daemon.follow.task_processes import TaskProcesses
from reconciler.host.waiting import woken
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.back_off import BackOff
from reconciler.model.finding import Outcome
from reconciler.model.mode import Focus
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
        self._with_entries: Set[str] = frozenset()
        self._processes = TaskProcesses()
        self._reported = self._events_missed = False
        self._unsettled: Mapping[Difference, float] = {}
        self._to_confirm: set[str] = set()  # Allocations whose cached read may be why their entries differ.
        self._index = 0  # Of Nomad's allocations at the last pass, or 0 if it could not read them.
        self._audited_index = 0
        self._audit_at = self._pass_at = -math.inf
        self._retry = BackOff(FIRST_RETRY, self._interval)
        self._hosts = 0

    def probe_period(self) -> float:
        return probe_period(self._hosts)

    async def next_focus(self) -> Focus | None:
        await asyncio.sleep(_GAP)
        await woken(self._context.wake, max(0, self._pass_at - time.monotonic()))
        reported, missed = self._reported, self._events_missed
        self._reported = self._events_missed = False
        audit = time.monotonic() >= self._audit_at and self._index != self._audited_index
        if audit or not self._index or self.stream is None or self.stream.failed:
            return None
        outdated = self._to_confirm.union(self._may_have_changed() if reported else ())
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
        self._with_entries = observation.nodes[0].allocations if observation else set()
        self._allocations = Focus(nomad.allocations).cached(nomad.allocations)
        self._allocations |= {key: nomad.allocation(key) for key in self._with_entries}
        table = observation.host.processes if observation else None
        self._processes.note(self._known(), table.value if isinstance(table, Found) else None)
        if self._reported:  # During the pass, which may have found its allocation.
            self._heard(())

        failed = not report.complete or any(finding.outcome is Outcome.FAILED for finding in report.failures)
        if not failed:
            self._retry.reset()
        pause = self._retry.next() if failed else self._interval
        unsettled = observation.unsettled if observation else {}
        new = {key.allocation for key in unsettled if key.allocation and key not in self._unsettled}
        self._unsettled, self._to_confirm = unsettled, set(focus.cached(new) if focus else ())
        self._pass_at = now + min([_spread(pause), *report.grace_ends.values(), *unsettled.values()])
        if focus and 0 < self._index < before:  # Nomad was restored, which no event tells.
            self._audit_at = self._pass_at = now
        if self.stream and isinstance(nomad.index, Found) and isinstance(nomad.nodes, Found):
            # Not the allocations' own events: each new one would need a new stream.
            self.stream.follow((f"Node:{key}" for key in nomad.nodes.value), nomad.index.value)
        self._context.watches.follow(self._context.wake.set, self._topics(report))
        self._context.watches.follow(self._missed, self._allocation_topics(nomad))

    def _heard(self, _events: Sequence[Event]) -> None:
        self._reported = True
        if any(self._may_have_changed()):
            self._context.wake.set()

    def _missed(self) -> None:
        self._events_missed = True
        self._context.wake.set()

    def _known(self) -> dict[str, Allocation]:
        return {key: read.value for key, read in self._allocations.items() if isinstance(read, Found)}

    def _may_have_changed(self) -> Iterator[str]:
        """The allocations that a report of their client may be about, if that could change a verdict."""
        for key, allocation in self._known().items():
            matters = key in self._with_entries or allocation.client_status != "running"
            if matters and not (allocation.meant_to_run and self._processes.all_run(key)):
                yield key

    def _allocation_topics(self, view: NomadView) -> Iterator[Topic]:
        """What the servers do to the allocations of a client that is away gives its node no event."""
        nomad, client = self._context.agents.nomad, _latest_client(view)
        if nomad is None or self.stream is None:
            return
        # A reinstalled host's old node may still have allocations that Nomad has not given up.
        waited_for = {
            each.node_id for key, each in self._known().items() if key in self._with_entries and each.meant_to_run
        }
        for node in view.known_nodes.values():
            if (node is client or node.id in waited_for) and (self.stream.failed or node.status != "ready"):
                yield nomad.node_allocations_topic(node.id)

    def _topics(self, report: Report) -> Iterator[Topic]:
        consul, nomad, observation = self._context.agents.consul, self._context.agents.nomad, report.observation
        if consul is None:
            return
        if observation is None:
            yield consul.agent_topic()
            return
        if report.paused:
            yield consul.key_topic(PAUSE_KEY)
        yield consul.node_services_topic(observation.nodes[0].name)
        yield consul.critical_checks_topic(observation.nodes[0].name)
        if nomad is None:
            return
        client = _latest_client(observation.nomad)
        if client is None or client.status != "ready":
            # Every change to any node or allocation wakes this query, so it is kept only until a client is ready here.
            yield nomad.nodes_topic(gap=3 * round(self.probe_period()))
        if client:
            yield nomad.node_topic(client.id)


def _latest_client(view: NomadView) -> NomadNode | None:
    return max(view.known_nodes.values(), key=lambda c: (c.status == "ready", c.modify_index), default=None)


def _spread(seconds: float) -> float:
    """Hosts that booted together drift apart."""
    return seconds * random.uniform(0.9, 1)
