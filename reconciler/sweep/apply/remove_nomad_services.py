"""Removes records from Nomad's own registry, and verifies that they are gone."""

from collections.abc import Sequence

from reconciler.clients.consul import Consul
from reconciler.clients.consul_locks import check_lock_is_held
from reconciler.clients.nomad import Nomad
from reconciler.model.allocation import Allocation
from reconciler.model.finding import Finding
from reconciler.model.mode import HeldLock
from reconciler.model.read import Fault, Found, Read, Unknown
from reconciler.model.registry import Registry, ServiceRecord
from reconciler.plan.result import Removal
from reconciler.state.journal import Journal
from reconciler.sweep.apply.outcomes import finish
from reconciler.sweep.progress import Progress

_CHANGED = Unknown(Fault.LOCAL, "it or its allocation has changed meanwhile", "the next pass checks it again")
_STILL_THERE = Unknown(Fault.BAD_ANSWER, "Nomad still lists it", "the next pass checks it again")


async def remove_nomad_services(
    nomad: Nomad,
    consul: Consul | None,
    journal: Journal,
    removals: Sequence[Removal],
    registry: Registry,
    held_lock: HeldLock | None,
    progress: Progress,
) -> list[Finding]:
    """Returns the findings with their outcomes. A record counts as removed once the leader no longer lists it."""
    findings = {removal.finding.id: removal.finding for removal in removals}
    records = {record.id: record for record in registry.records if record.id in findings}

    async def remove(key: str) -> Unknown | None:
        # Nomad has no compare-and-set and puts nothing back, so the record and its allocation are read once more.
        record = records[key]
        if isinstance(before := await _listed(nomad, record), Unknown) or not before.value:
            return before if isinstance(before, Unknown) else None
        if isinstance(allocation := await nomad.allocation(record.alloc_id), Unknown):
            return allocation
        if before.value != [record] or _version(allocation) != _version(registry.allocations[record.alloc_id]):
            return _CHANGED
        if consul and held_lock and isinstance(held := await check_lock_is_held(consul, held_lock), Unknown):
            return held
        answer, after = await nomad.delete_service_record(record), await _listed(nomad, record)
        # Whatever the answer: Nomad or a replica may have been faster.
        if isinstance(after, Found) and not after.value:
            return None
        return next((read for read in (answer, after) if isinstance(read, Unknown)), _STILL_THERE)

    journal.begin(list(findings.values()))
    failures = await progress.for_each("Removing Nomad's records", findings, remove)
    return finish(journal, ((f, failures[key]) for key, f in findings.items()), "record removed from Nomad's registry")


async def _listed(nomad: Nomad, record: ServiceRecord) -> Found[list[ServiceRecord]] | Unknown:
    return await nomad.service_records(record.namespace, record.service_name, record.id)


def _version(read: Read[Allocation]) -> tuple[int, str] | None:
    return (read.value.modify_index, read.value.client_status) if isinstance(read, Found) else None
