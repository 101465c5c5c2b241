"""Reads the allocations and nodes of a whole Nomad region. Each table is read only when its index has moved."""

from collections.abc import Mapping, Set

from reconciler.clients.nomad import NODE_READ, READ_JOB, NodeStub, Nomad
from reconciler.model.allocation import ENDED, Allocation, NomadNode
from reconciler.model.read import Found, FoundOrUnknown, Read, Unknown
from reconciler.sweep.observe.index_cache import IndexCache
from reconciler.sweep.observe.shared_reads import NomadNodeReader, ReadProblems
from reconciler.sweep.progress import Progress

_HAS_ENDED = " or ".join(f'ClientStatus == "{status}"' for status in ENDED)
_MIN_ENDED_TO_LIST = 100  # Fewer ended allocations are looked up by ID.

Allocations = dict[str, Read[Allocation]]


class RegionTables:
    def __init__(self, nomad: Nomad) -> None:
        self._nomad, self._each_node = nomad, NomadNodeReader(nomad)
        self._nodes: IndexCache[Found[Mapping[str, NomadNode]]] = IndexCache(nomad)
        self._allocations: IndexCache[Allocations] = IndexCache(nomad)

    async def nodes(self, progress: Progress) -> FoundOrUnknown[Mapping[str, NomadNode]]:
        progress.begin("Reading Nomad's nodes")
        first = await self._nomad.get("/v1/nodes", list[NodeStub], needs=NODE_READ, query={"per_page": 1})
        if isinstance(first, Unknown):
            return first
        if unchanged := self._nodes.at(first.index):
            return unchanged
        nodes = await self._each_node.read()
        if isinstance(nodes, Found):
            self._nodes.keep(nodes)
        return nodes

    async def allocations(
        self, index: int, wanted: Set[str], problems: ReadProblems, progress: Progress
    ) -> Allocations:
        """Lists only save requests: they are filtered, so an allocation that they lack is looked up by ID."""
        known = self._allocations.at(index)
        if known is None:
            progress.begin("Listing Nomad's allocations")
            listed = problems.note(await self._list(wanted))
            known = listed.value if isinstance(listed, Found) else {}
            if isinstance(listed, Found):
                self._allocations.keep(known)
        rest = await progress.for_each("Looking up allocations", wanted - known.keys(), self._nomad.allocation)
        known |= {key: read for key, read in rest.items() if not isinstance(problems.note(read), Unknown)}
        return {key: read for key, read in known.items() if key in wanted} | rest

    async def _list(self, wanted: Set[str]) -> FoundOrUnknown[Allocations]:
        # Task states are two thirds of a stub, and matter only once the allocation has ended.
        stubs = await self._pages(task_states="false")
        if isinstance(stubs, Unknown):
            return stubs
        listed = [stub for stub in stubs.value if stub.id in wanted]
        # Without its tasks, an ended allocation would look finished.
        reads: Allocations = {stub.id: Found(stub) for stub in listed if not stub.ended}
        ended = len(listed) - len(reads)
        if ended >= _MIN_ENDED_TO_LIST:
            with_tasks = await self._pages(task_states="true", filter=_HAS_ENDED)
            if isinstance(with_tasks, Unknown):
                return with_tasks
            reads |= {stub.id: Found(stub) for stub in with_tasks.value if stub.id in wanted}
        return Found(reads)

    async def _pages(self, **query: str) -> FoundOrUnknown[list[Allocation]]:
        query["namespace"] = "*"
        return await self._nomad.pages("/v1/allocations", list[Allocation], needs=READ_JOB, query=query)
