"""Reads the allocations of instances in doubt, with their tasks' events."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import detailed_allocation
from reconciler.model.address import Address
from reconciler.model.allocation import Allocation
from reconciler.model.finding import Finding
from reconciler.model.jobs.desired import Desired, desired_services
from reconciler.model.jobs.detailed_allocation import DetailedAllocation
from reconciler.model.observation import Observation
from reconciler.model.read import Fault, Found, Unknown
from reconciler.model.registry import ServiceRecord
from reconciler.model.traffic import Instance
from reconciler.plan.traffic.way import Way, follow
from reconciler.sweep.traffic.instances import Instances

MOST_READS = 200  # Of one kind in one look, so that an outage of a whole fleet does not add to the servers' load.
_FRESH = 0.5  # Seconds.


class _Read(NamedTuple):
    at: float
    allocation: DetailedAllocation
    in_consul: Desired | None
    in_nomad: Desired | None


class Allocations:
    def __init__(self, nomad: Nomad | None, known: Instances, audit: float) -> None:
        self._nomad, self._known, self._audit = nomad, known, audit
        self._reads: dict[str, _Read] = {}
        self._unread: set[str] = set()

    def note(self, observation: Observation) -> None:
        for key, read in list(self._reads.items()):
            latest = observation.nomad.allocations.get(key)
            if isinstance(latest, Found) and latest.value.modify_index > read.allocation.modify_index:
                del self._reads[key]

    async def read_for(self, ways: Sequence[Way], is_confirmed: Callable[[Way], bool]) -> Unknown | None:
        """Gives each instance its allocation. A new failure rests on a fresh read. Returns a read that failed."""
        by_allocation = defaultdict[str, list[Instance]](list)
        for way in ways:
            if key := way.instance.finding.allocation:
                by_allocation[key].append(way.instance)
        self._reads = {key: read for key, read in self._reads.items() if key in by_allocation}
        self._unread, failure = set(), None
        for key in sorted(by_allocation, key=lambda key: key not in self._reads)[:MOST_READS]:
            instances, read = by_allocation[key], self._reads.get(key)
            if read:
                self._place(instances, read)
                age, new = time.monotonic() - read.at, [follow(instance) for instance in instances]
                failing = [way for way in new if way.failures]
                if not failing or age < (self._audit if all(map(is_confirmed, failing)) else _FRESH):
                    continue
            outage = failure if failure and failure.fault is Fault.UNREACHABLE else None
            fresh = outage or await self._read(key)
            if isinstance(fresh, _Read):
                self._place(instances, fresh)
            else:
                self._unread.add(key)
                failure = failure or fresh
        await self._read_records([way.instance for way in ways if not (way.instance.in_consul or way.instance.judged)])
        if not failure and len(by_allocation) > MOST_READS:
            cause = f"more than {MOST_READS} allocations are in doubt"
            return Unknown(Fault.LOCAL, cause, "`explain SERVICE` reads those of one service")
        return failure

    async def _read(self, key: str) -> _Read | Unknown | None:
        self._reads.pop(key, None)
        read = await detailed_allocation(self._nomad, key) if self._nomad else None
        if not isinstance(read, Found):
            return read if isinstance(read, Unknown) else None
        client = self._known.clients.get(read.value.node_id)
        desired = [desired_services(read.value, client, provider=p) if client else None for p in ("consul", "nomad")]
        self._reads[key] = _Read(time.monotonic(), read.value, *desired)
        return self._reads[key]

    def _place(self, instances: Sequence[Instance], read: _Read) -> None:
        for instance in instances:
            for one in filter(None, (instance, instance.sidecar)):
                self._known.place(one, read.allocation, read.in_consul if one.in_consul else read.in_nomad)

    async def _read_records(self, instances: Sequence[Instance]) -> None:
        """Node scope's pass does not read Nomad's own registry."""
        reads: dict[tuple[str, str], list[ServiceRecord] | None] = {}
        for instance in (instance for instance in instances if self.belongs(instance)):
            name = instance.allocation.namespace if instance.allocation else "", instance.finding.service
            if name not in reads:
                reads[name] = await self.records_of(instance.finding)
            records = reads[name]
            record = next((record for record in records or () if record.id == instance.finding.id), None)
            instance.listed = None if records is None else record is not None
            instance.address = Address(record.address, record.port) if record else instance.address

    async def records_of(self, finding: Finding) -> list[ServiceRecord] | None:
        """Those of the finding's service, in Nomad's own registry."""
        known = self._reads.get(finding.allocation or "")
        if not (known and self._nomad):
            return None
        read = await self._nomad.service_records(known.allocation.namespace, finding.service)
        return read.value if isinstance(read, Found) else None

    def can_tell(self, instance: Instance) -> bool:
        """Without its allocation, a fault cannot be told from a start."""
        return instance.finding.allocation not in self._unread

    def belongs(self, instance: Instance) -> bool:
        """False for what nobody misses: a service that is no longer declared, or whose task is not meant to last."""
        allocation, declared = instance.allocation, instance.declared
        if instance.judged or not isinstance(allocation, DetailedAllocation):
            return True
        return declared is not None and (declared.task is None or allocation.tasks[declared.task].lasts)

    async def not_started(
        self, service: str, known: Sequence[Instance], clock: float
    ) -> tuple[list[Instance], Unknown | None]:
        """For `explain` in cluster scope: a task's service is registered only once the task runs.

        It also returns why some may be left out.
        """
        if self._nomad is None:
            return [], None
        stubs = await self._nomad.allocations(list[Allocation], filter='ClientStatus == "pending"', task_states="false")
        if isinstance(stubs, Unknown):
            return [], stubs
        ids, found = {instance.finding.id for instance in known}, list[Instance]()
        other_groups, reads = set[tuple[str, str, str]](), 0
        for stub in stubs.value:
            if not stub.meant_to_run or (group := (stub.namespace, stub.job_id, stub.task_group)) in other_groups:
                continue
            if (reads := reads + 1) > MOST_READS:
                return found, Unknown(Fault.LOCAL, f"more than {MOST_READS} allocations are pending")
            if isinstance(read := await self._read(stub.id), Unknown):
                return found, read
            if read and read.in_consul:
                client = self._known.clients[read.allocation.node_id]
                node = client.consul_node[1] if client.consul_node else client.name
                unjudged = self._known.unjudged(read.allocation, read.in_consul, node, ids, clock)
                found += [instance for instance in unjudged if instance.finding.service == service]
                if all(declared.service.name != service for declared in read.in_consul.registrations):
                    other_groups.add(group)
        return found, None
