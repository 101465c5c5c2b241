"""Deletes checks from the catalog, and verifies that they are gone."""

from collections.abc import Sequence

from reconciler.clients.consul import Consul
from reconciler.model.finding import Finding
from reconciler.model.mode import HeldLock
from reconciler.plan.result import Removal
from reconciler.state.journal import Journal


async def remove_checks(
    consul: Consul, journal: Journal, removals: Sequence[Removal], held_lock: HeldLock | None = None
) -> list[Finding]:
    raise NotImplementedError
