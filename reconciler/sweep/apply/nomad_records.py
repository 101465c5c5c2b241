"""Removes records from Nomad's own registry."""

from collections.abc import Sequence

import msgspec

from reconciler.clients.nomad import Nomad
from reconciler.model.allocation import Allocation
from reconciler.model.read import Found, Read, Unknown
from reconciler.model.registry import ServiceRecord
from reconciler.plan.result import Removal
from reconciler.sweep.apply.applier import CHANGED, STILL_THERE, Failures, Remover, unverified


class RecordRemover(Remover):
    async def delete(self, removals: Sequence[Removal]) -> Failures:
        return await self.each("Removing Nomad's records", removals, self._delete)

    async def still_there(self, removals: Sequence[Removal]) -> Failures:
        return await self.each("Verifying Nomad's records", removals, self._listed)

    @property
    def _nomad(self) -> Nomad:
        assert self.agents.nomad is not None
        return self.agents.nomad

    async def _delete(self, removal: Removal) -> Unknown | None:
        """Nomad has no compare-and-set and puts nothing back, so the record and its allocation are read once more."""
        record, registry = _record(removal), self.observation.registry
        assert registry is not None
        now = await self._nomad.service_records(record.namespace, record.service_name, record.id)
        if isinstance(now, Unknown):
            return now
        if isinstance(allocation := await self._nomad.allocation(record.alloc_id), Unknown):
            return allocation
        if now.value != [record] or _version(allocation) != _version(registry.allocations[record.alloc_id]):
            return CHANGED
        return await self.lock_lost() or await self._nomad.delete_service_record(record)

    async def _listed(self, removal: Removal) -> Unknown | None:
        record = _record(removal)
        read = await self._nomad.service_records(record.namespace, record.service_name, record.id)
        if isinstance(read, Unknown):
            return unverified(read)
        return STILL_THERE if read.value else None


def _record(removal: Removal) -> ServiceRecord:
    return msgspec.convert(removal.finding.record, ServiceRecord)


def _version(read: Read[Allocation]) -> tuple[int, str] | None:
    return (read.value.modify_index, read.value.client_status) if isinstance(read, Found) else None
