"""Looks on this host for services that cannot serve yet: their task is not running, and their port is closed."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from reconciler.daemon.status import DaemonStatus
from reconciler.host.ports import dial, on_own_bridges, own_addresses
from reconciler.host.process_table import Unrelated, has_ended, read_process_table
from reconciler.model.address import Address, Dial
from reconciler.model.entry import Entry
from reconciler.model.processes import ProcessTable, start_of
from reconciler.model.read import Found
from reconciler.plan.readiness import waits_for_task

_DIAL_TIMEOUT = 0.3  # This host's kernel refuses at once.
_UDP_GAP = 1.5  # For each port of an allocation. A container refuses only one datagram a second.
_LONGEST_UDP_GAP = 300.0


class _Datagram(NamedTuple):
    refused: bool
    sent_at: float
    gap: float  # Until the next. It grows while none is refused, to spare a service that runs.


class ReadinessWitness:
    def __init__(self, status: DaemonStatus) -> None:
        self._status = status
        self._table: ProcessTable | None = None
        self._unrelated: Unrelated = {}
        self._watched: list[str] = []  # The first process of each task.
        self._udp: dict[Address, _Datagram] = {}
        self.some_wait = False  # For their task, even if their port is open.

    def a_task_has_ended(self) -> bool:
        return any(map(has_ended, self._watched))

    async def not_ready(self, entries: Sequence[Entry]) -> list[Entry]:
        entries = _of_this_host(entries)
        if ended := self.a_task_has_ended():
            self._udp = {address: last for address, last in self._udp.items() if last.refused}
        # An old table can only show that tasks still run.
        if entries and (self._table is None or ended or self._waiting(entries)):
            read = await asyncio.to_thread(read_process_table, self._unrelated)
            self._table = read.value if isinstance(read, Found) else None
        tasks = self._table.tasks if self._table else {}
        allocations = {entry.allocation or "" for entry in entries}
        self._watched = [min(names, key=start_of) for key in allocations for names in tasks.get(key, {}).values()]
        waiting = self._waiting(entries)
        self.some_wait = bool(waiting)
        return await self._closed(waiting)

    def _waiting(self, entries: Sequence[Entry]) -> list[Entry]:
        last_pass = report.observation if (report := self._status.report) else None
        return [entry for entry in entries if waits_for_task(entry, self._table, last_pass)]

    async def _closed(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those that refuse both TCP and UDP. Something else may serve a port, and Nomad may be wrong."""
        tcp = await dial({entry.address for entry in entries}, _DIAL_TIMEOUT, unnoticed=True)
        refused = {entry.address: entry.allocation for entry in entries if tcp[entry.address] is Dial.REFUSED}
        now, ports = time.monotonic(), Counter(refused.values())
        known = self._udp = {address: last for address, last in self._udp.items() if address in refused}
        due = refused.keys() - {address for address, last in known.items() if now - last.sent_at < last.gap}
        for address, result in (await dial(due, _DIAL_TIMEOUT, udp=True)).items():
            last, gap = known.get(address), _UDP_GAP * ports[refused[address]]
            if last and not last.refused and result is not Dial.REFUSED:
                gap = min(2 * last.gap, _LONGEST_UDP_GAP)
            known[address] = _Datagram(result is Dial.REFUSED, now, gap)
        return [entry for entry in entries if entry.address in refused and known[entry.address].refused]


def _of_this_host(entries: Sequence[Entry]) -> list[Entry]:
    """A service may advertise another machine, which does not depend on the task."""
    hosts = {entry.host for entry in entries}
    reads = (own_addresses(hosts), on_own_bridges(hosts))
    return [entry for entry in entries if any(isinstance(read, Found) and entry.host in read.value for read in reads)]
