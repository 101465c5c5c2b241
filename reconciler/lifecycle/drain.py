"""Drains this node. Nomad stops the allocations, and ordinary passes remove the entries that they leave behind."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from reconciler.clients.nomad import Nomad, node_path
from reconciler.clients.nomad_drain import DrainAllocation, DrainNode, start_drain
from reconciler.clients.watches import Topic, Watches
from reconciler.host.waiting import happens
from reconciler.lifecycle.drain_waits import read_waits
from reconciler.lifecycle.eligibility import SHUTDOWN_META, Eligibility
from reconciler.lifecycle.hooks import combined, run_with_retries
from reconciler.model.allocation import AllocationState, state_of
from reconciler.model.errors import ReconcilerError
from reconciler.model.finding import Outcome, Reason
from reconciler.model.mode import Mode
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Unknown, require
from reconciler.model.report import Report
from reconciler.sweep.sweep import Sweep

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]  # Takes the number of allocations that have ended, and the total.

_META = {"message": "consul-reconciler drain"}
_WAITS_GAP = 3.0  # What has not moved for this long is explained.
_RESERVED_FOR_REPORT = 1.0  # Kept back from the deadline, because a request gets only part of the time left.


@dataclass(frozen=True, slots=True)
class DrainRequest:
    deadline: float  # Nomad's, in seconds; 0 for none.
    ignore_system: bool
    eligibility: Eligibility | None  # For a shutdown drain.


class Drain:
    def __init__(self, nomad: Nomad, node_id: str, sweep: Sweep, deadline: float) -> None:
        self._nomad, self._node_id, self._sweep, self._deadline = nomad, node_id, sweep, deadline
        self._affected: set[str] = set()
        self._running: set[str] = set()
        self._left: list[DrainAllocation] = []  # Those that are running.
        self._waits: dict[str, str] = {}

    async def begin(self, request: DrainRequest, *, dry_run: bool) -> bool:
        """Starts the drain, unless one is running. Returns whether there is a drain to follow."""
        node = require(await self._node())
        ignore_system = node.drain_strategy.ignore_system_jobs if node.drain_strategy else request.ignore_system
        self._count(node, require(await self._nomad.node_allocations(node.id, list[DrainAllocation])), ignore_system)
        fields = {"node": node.id, "node_name": node.name, "allocations": len(self._running)}
        if dry_run:
            log.info("node would be drained", extra=fields)
            return False
        if node.drain_strategy:
            # A new request would replace its deadline, and the record of who began it.
            log.info("following the drain that is already running", extra=fields)
            return True
        if request.eligibility:
            request.eligibility.update(node)
            request.eligibility.set_own_drain(pending=True)
        meta = SHUTDOWN_META if request.eligibility else _META
        if failure := await start_drain(self._nomad, node.id, request.deadline, request.ignore_system, meta):
            raise ReconcilerError(str(failure))
        log.info("drain started", extra=fields)
        # Record it now: Nomad's own drain_on_shutdown may come next and overwrite who began this drain.
        if request.eligibility and isinstance(drained := await self._node(), Found):
            request.eligibility.update(drained.value)
        return True

    async def follow(self, progress: Progress) -> Report:
        wake = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            watches, path = Watches(tasks), node_path(self._node_id)
            watches.follow(wake.set, [Topic(self._nomad, path), Topic(self._nomad, f"{path}/allocations")])
            explaining = tasks.create_task(self._say_what_it_waits_for(), name="waits")
            report, over = await self._until_over(wake, progress)
            explaining.cancel()
            watches.close()
        report = combined(report, await run_with_retries(self._sweep, Mode(), self._deadline))
        fault = over if isinstance(over, Unknown) else self._leftovers(report)
        return replace(report, problems=tuple(dict.fromkeys((fault, *report.problems)))) if fault else report

    async def _say_what_it_waits_for(self) -> None:
        gap = _WAITS_GAP
        while True:
            before = self._running
            await asyncio.sleep(gap)
            waits = await read_waits(self._nomad, [a for a in self._left if a.id in before])
            for group, cause in sorted(waits.items() - self._waits.items()):
                log.info("drain waits", extra={"group": group, "cause": cause})
            gap = min(2 * gap, 10 * _WAITS_GAP) if waits and waits == self._waits else _WAITS_GAP
            self._waits = waits

    async def _until_over(self, wake: asyncio.Event, progress: Progress) -> tuple[Report, FoundOrUnknown[bool]]:
        report, swept, waiting = await self._sweep.run(), set[str](), False
        while time.monotonic() < self._deadline - _RESERVED_FOR_REPORT:
            wake.clear()
            over = await self._over()
            progress(len(self._affected - self._running), len(self._affected))
            outage = isinstance(over, Unknown) and over.fault is Fault.UNREACHABLE
            if over != Found(False) and not outage:
                return report, over
            if outage and not waiting:
                log.warning("waiting for Nomad", extra={"cause": str(over)})
            waiting = outage
            ended = self._affected - self._running
            if ended != swept:
                report, swept = combined(report, await self._sweep.run()), ended
            await happens(wake, min(1 if outage else 10, self._deadline - _RESERVED_FOR_REPORT - time.monotonic()))
        cause = f"the deadline passed with {len(self._running)} of {len(self._affected)} allocations still running"
        cause += "".join(f" ({group}: {why})" for group, why in list(self._waits.items())[:3])
        return report, Unknown(Fault.LOCAL, cause, "the drain goes on in Nomad; run `drain` again to follow it")

    async def _over(self) -> FoundOrUnknown[bool]:
        # Read the node first: Nomad tells the last allocations to leave before it calls the drain complete.
        read = await self._node()
        if isinstance(read, Unknown):
            return read
        if isinstance(allocations := await self._nomad.node_allocations(self._node_id, list[DrainAllocation]), Unknown):
            return allocations
        node, strategy = read.value, read.value.drain_strategy
        if not strategy and node.last_drain and node.last_drain.status == "canceled":
            return Unknown(Fault.LOCAL, "the drain was cancelled", "run `drain` again if that was a mistake")
        self._count(node, allocations.value, strategy.ignore_system_jobs if strategy else None)
        # A complete drain has not waited for system jobs, nor for anything at its deadline.
        return Found(not strategy and not self._running)

    def _count(self, node: DrainNode, allocations: list[DrainAllocation], ignore_system: bool | None) -> None:
        """`ignore_system` is None once the drain is complete and moves nothing more."""

        def leaves(allocation: DrainAllocation) -> bool:
            system = allocation.job is not None and allocation.job.type == "system"
            return allocation.told_to_leave or (ignore_system is not None and not (ignore_system and system))

        live = (a for a in allocations if state_of(Found(a), {node.id: node}) is AllocationState.LIVE)
        self._left = list(filter(leaves, live))
        self._running = {allocation.id for allocation in self._left}
        stays = {allocation.id for allocation in allocations if not allocation.ended and not leaves(allocation)}
        self._affected = (self._affected | self._running) - stays

    def _leftovers(self, report: Report) -> Unknown | None:
        """Held entries fail a drain, though not a `sync`. Stale entries are skipped: they already set the exit code."""
        left = [
            finding
            for finding in report.findings
            if finding.allocation in self._affected
            and finding.entry
            and not (finding.outcome is Outcome.REMOVED or finding.stale or finding.reason is Reason.EXCLUDED)
        ]
        cause = f"Consul still holds {len(left)} {'entry' if len(left) == 1 else 'entries'} of drained allocations"
        return Unknown(Fault.LOCAL, cause, f"see `explain {left[0].id}`") if left else None

    async def _node(self) -> FoundOrUnknown[DrainNode]:
        read = await self._nomad.node_as(self._node_id, DrainNode)
        return Unknown(Fault.LOCAL, f"the node {self._node_id} was purged") if isinstance(read, Absent) else read
