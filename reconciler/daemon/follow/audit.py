"""Finds what events do not tell: compares Nomad's and Consul's lists with what the passes last read."""

import time

from reconciler.clients.consul import Consul
from reconciler.clients.nomad import Nomad
from reconciler.daemon.follow.fleet import Fleet
from reconciler.model.payload import FastPayload
from reconciler.model.read import Found, Unknown
from reconciler.sweep.observe.index_cache import IndexCache
from reconciler.sweep.observe.nomad_tables import RegionNodes

NODES_PER_SECOND = 20


class _Stub(FastPayload):
    id: str
    modify_index: int


class Audit:
    """Each comparison marks the nodes that differ as touched, and returns False if it could not read."""

    def __init__(self, consul: Consul, nomad: Nomad, fleet: Fleet, allocations_index: int) -> None:
        """`allocations_index` was read before the fleet's allocations."""
        self._consul, self._nomad, self._fleet = consul, nomad, fleet
        self._clients = RegionNodes(nomad, fleet.clients)
        self._allocations: IndexCache[bool] = IndexCache(nomad)
        self._allocations.at(allocations_index)
        self._allocations.keep(True)
        self._catalog: IndexCache[bool] = IndexCache(consul)
        self.began_at = time.monotonic()

    async def compare_allocations(self) -> bool:
        if isinstance(index := await self._nomad.allocations_index(), Unknown):
            return False
        if self._allocations.at(index.value):
            return True
        stubs = await self._nomad.allocations(list[_Stub], task_states="false", stale="")
        if isinstance(stubs, Found):
            self._fleet.compare_allocations({stub.id: stub.modify_index for stub in stubs.value})
            self._allocations.at(stubs.index)  # A server that is behind has a lower one, and is asked again.
            self._allocations.keep(True)
        return isinstance(stubs, Found)

    async def compare_clients(self) -> bool:
        if isinstance(clients := await self._clients.read(), Found):
            self._fleet.compare_clients(clients.value)
        return isinstance(clients, Found)

    async def compare_dead(self) -> bool:
        if isinstance(checks := await self._consul.dead_or_in_maintenance(), Found):
            self._fleet.compare_dead({c.node: c.modify_index for c in checks.value if c.check_id == "serfHealth"})
            self._fleet.compare_maintenance({(c.node, c.service_id, c.notes) for c in checks.value if c.is_maintenance})
        return isinstance(checks, Found)

    def forget_catalog(self) -> None:
        """A restore can undo a change, and bring back the index that was last seen."""
        self._catalog.at(0)

    async def nodes_to_judge(self) -> list[str] | None:
        """Compares every list, and returns the nodes that must be judged although no list shows a change."""
        self.began_at = time.monotonic()
        if not (await self.compare_dead() and await self.compare_clients() and await self.compare_allocations()):
            return None
        unchanged = self._catalog.at(*await self._consul.catalog_indexes())
        if not unchanged:
            # An empty list is one that ACLs have filtered.
            if isinstance(listed := await self._consul.nodes(), Unknown) or not listed.value:
                return None
            self._fleet.compare_names({node.node for node in listed.value})
            self._catalog.keep(True)
        # Consul's index does not tell which node has changed.
        return sorted((self._fleet.unsettled if unchanged else self._fleet.nodes.keys()) - self._fleet.touched)
