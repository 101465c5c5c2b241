"""Reads the allocations and nodes of a whole Nomad region."""

import asyncio
from collections.abc import Mapping, Set

from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.model.allocation import ENDED, Allocation, NomadNode
from reconciler.model.read import Found, FoundOrUnknown, Read, Unknown
from reconciler.sweep.observe.index_cache import IndexCache
from reconciler.sweep.observe.shared_reads import NomadNodeReader

_HAS_ENDED = " or ".join(f'ClientStatus == "{status}"' for status in ENDED)
_MIN_ENDED_TO_LIST = 100  # Fewer ended allocations are looked up by ID.

Allocations = dict[str, Read[Allocation]]


class RegionNodes:
    """Lists the nodes again only when the leader's index for them has moved."""

    def __init__(self, nomad: Nomad, known: Mapping[str, NomadNode] | None = None) -> None:
        self._nomad, self._each_node = nomad, NomadNodeReader(nomad, known)
        self._unchanged: IndexCache[Found[Mapping[str, NomadNode]]] = IndexCache(nomad)
        self._one_at_a_time = asyncio.Lock()

    async def read(self) -> FoundOrUnknown[Mapping[str, NomadNode]]:
        async with self._one_at_a_time:
            if isinstance(index := await self._nomad.nodes_index(), Unknown):
                return index
            if unchanged := self._unchanged.at(index.value):
                return unchanged
            if isinstance(nodes := await self._each_node.read(), Found):
                self._unchanged.keep(nodes)
            return nodes


async def with_nodes_of_ended(
    nomad: Nomad, nodes: FoundOrUnknown[Mapping[str, NomadNode]], allocations: Allocations
) -> FoundOrUnknown[Mapping[str, NomadNode]]:
    """Reads again the nodes of allocations that ended by themselves: an earlier read may be from before a purge."""
    found = (read.value for read in allocations.values() if isinstance(read, Found))
    wanted = {one.node_id for one in found if one.ended_by_itself}
    if isinstance(nodes, Unknown) or not wanted:
        return nodes
    reads = await for_each(wanted, nomad.node)
    fresh = {key: read.value for key, read in reads.items() if isinstance(read, Found)}
    failure = next((read for read in reads.values() if isinstance(read, Unknown)), None)
    return failure or Found({key: node for key, node in nodes.value.items() if key not in wanted} | fresh, nodes.index)


async def list_allocations(nomad: Nomad, wanted: Set[str]) -> FoundOrUnknown[Allocations]:
    """Lists only save requests: they are filtered, so an allocation that they lack must be looked up by ID."""
    # Task states are two thirds of a stub, and matter only once the allocation has ended.
    stubs = await nomad.allocations(list[Allocation], task_states="false")
    if isinstance(stubs, Unknown):
        return stubs
    listed = [stub for stub in stubs.value if stub.id in wanted]
    # Without its tasks, an ended allocation would look finished.
    reads: Allocations = {stub.id: Found(stub) for stub in listed if not stub.ended}
    if len(listed) - len(reads) >= _MIN_ENDED_TO_LIST:
        with_tasks = await nomad.allocations(list[Allocation], task_states="true", filter=_HAS_ENDED)
        if isinstance(with_tasks, Unknown):
            return with_tasks
        reads |= {stub.id: Found(stub) for stub in with_tasks.value if stub.id in wanted}
    return Found(reads)
