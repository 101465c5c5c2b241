"""Reads Nomad's own registry: the records first, so that an allocation started in between cannot look absent."""

import time
from collections import defaultdict
from collections.abc import Set
from dataclasses import replace

from reconciler.clients.nomad import Nomad, Region
from reconciler.clients.nomad_client import ask_client, for_each_client
from reconciler.config.settings import Settings
from reconciler.host.ports import dial, with_udp
from reconciler.model.address import Dial
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.model.observation import NOT_ASKED, NomadView, Observation
from reconciler.model.read import Absent, Found, FoundOrUnknown, Unknown
from reconciler.model.registry import Registry, ServiceRecord
from reconciler.plan.kinds.nomad_records import by_allocation, may_run, told_to_stop
from reconciler.sweep.observe.index_cache import IndexCache
from reconciler.sweep.observe.nomad_tables import Allocations, RegionNodes, list_allocations
from reconciler.sweep.observe.shared_reads import ReadProblems
from reconciler.sweep.progress import Progress

_MIN_TO_LIST = 20  # Fewer allocations are looked up by ID.


class RegistryReader:
    """An empty registry costs one request. Records and running allocations are read again when their index moves."""

    def __init__(self, nomad: Nomad, nodes: RegionNodes, settings: Settings) -> None:
        self._nomad, self._nodes = nomad, nodes
        self._required = settings.sweep_nomad_registry or settings.no_consul
        self._records: IndexCache[tuple[ServiceRecord, ...]] = IndexCache(nomad)
        self._running: IndexCache[Allocations] = IndexCache(nomad)

    async def read(self, problems: ReadProblems, progress: Progress) -> Registry:
        """A failed read is only a warning where the registry is merely reported beside Consul."""
        own, registry = ReadProblems(), Registry()
        if records := await self._read_records(own, progress):
            allocations = await self._read_allocations({record.alloc_id for record in records}, own, progress)
            registry = await self._with_witnesses(Registry(records, allocations, own.note(await self._nodes.read())))
        if not own.failures:
            return registry
        if self._required:
            problems.add(own)
            return replace(registry, whole=False)
        problems.warnings.append(warning := f"could not check Nomad's own registry: {next(iter(own.failures))}")
        return replace(registry, whole=False, warning=warning)

    async def _read_records(self, problems: ReadProblems, progress: Progress) -> tuple[ServiceRecord, ...]:
        if isinstance(names := problems.note(await self._nomad.service_names()), Unknown) or not names.value:
            return ()
        if unchanged := self._records.at(names.index):
            return unchanged
        reads = await progress.for_each(
            "Reading Nomad's registry", names.value, lambda name: self._nomad.service_records(*name)
        )
        found = [read.value for name in names.value if isinstance(read := problems.note(reads[name]), Found)]
        records = tuple(record for of_name in found for record in of_name)
        if not problems.failures:
            self._records.keep(records)
        return records

    async def _read_allocations(self, wanted: Set[str], problems: ReadProblems, progress: Progress) -> Allocations:
        if isinstance(index := problems.note(await self._nomad.allocations_index()), Unknown):
            return dict.fromkeys(wanted, index)
        reads = {key: read for key, read in (self._running.at(index.value) or {}).items() if key in wanted}
        if len(wanted) - len(reads) >= _MIN_TO_LIST:
            listed = problems.note(await list_allocations(self._nomad, wanted))
            reads |= listed.value if isinstance(listed, Found) else {}
        rest = await progress.for_each("Looking up allocations", wanted - reads.keys(), self._nomad.allocation)
        reads |= {key: problems.note(read) for key, read in rest.items()}
        # These can only keep a record.
        self._running.keep({key: read for key, read in reads.items() if may_run(read) and not told_to_stop(read)})
        return reads

    async def _with_witnesses(self, registry: Registry) -> Registry:
        """Tries the ports of what Nomad has given up or stops, and asks the clients about what it does not know."""
        doubted = [one for one in by_allocation(registry) if one.given_up or one.stopping]
        endpoints = {endpoint for one in doubted for endpoint in one.endpoints}
        clients = {one.client for one in doubted if one.client}
        ports = await with_udp(await dial(endpoints | clients), sorted(endpoints))
        questions = defaultdict[str, list[str]](list)
        for one in doubted:
            if one.node and one.client and ports[one.client] is Dial.ACCEPTED and isinstance(one.read, Absent):
                questions[one.node.id].append(one.allocation)
        client_has: dict[str, FoundOrUnknown[bool]] = {}
        nomad, nodes = self._nomad, registry.known_nodes
        answers = await for_each_client(questions, lambda key: ask_client(nomad, nodes[key], questions[key]))
        for key, said in answers.items():
            client_has.update(said.value if isinstance(said, Found) else dict.fromkeys(questions[key], said))
        return replace(registry, ports=ports, client_has=client_has)


class RegistryObserver:
    """Cluster scope without Consul. There is no pause key then."""

    def __init__(self, nomad: Nomad, settings: Settings) -> None:
        self._nomad, self._lock_key = nomad, settings.cluster.lock_key
        self._registry = RegistryReader(nomad, RegionNodes(nomad), settings)
        self._region: FoundOrUnknown[Region] = NOT_ASKED

    async def memory_name(self) -> str | None:
        if isinstance(self._region, Unknown):
            self._region = await self._nomad.region()
        return f"memory/registry/{self._nomad.pinned}/{self._lock_key}" if isinstance(self._region, Found) else None

    async def observe(self, memory: Memory, _mode: Mode, problems: ReadProblems, progress: Progress) -> Observation:
        index = self._region if isinstance(self._region, Unknown) else await self._nomad.allocations_index()
        registry = Registry(whole=False)
        if isinstance(problems.note(index), Found):
            registry = await self._registry.read(problems, progress)
        # A token that may read no namespace gets an empty list of services, and no error.
        if registry.whole and not registry.records:
            registry = Registry(whole=isinstance(problems.note(await self._nomad.reads_some_namespace()), Found))
        nomad = NomadView(index)
        return Observation(time.monotonic(), "", (), memory, nomad=nomad, clock=time.time(), registry=registry)
