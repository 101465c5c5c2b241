"""Gives the pass this host's declared jobs, and registers their services for it."""

import asyncio
import time
from dataclasses import replace

from reconciler.clients.consul import Consul
from reconciler.clients.consul_self import ConsulAgent
from reconciler.config.settings import Settings
from reconciler.host.boot import host_stopping
from reconciler.jobs.files.folder import JobFolder, Stamps
from reconciler.jobs.files.folder_marks import FolderMarks, marks_of
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.services.registrar import Registrar
from reconciler.jobs.services.task_states import TaskStates, any_runs
from reconciler.model.allocation import NomadNode
from reconciler.model.errors import ConfigError
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.jobs.declared_job import DeclaredEntry, Snapshot
from reconciler.model.observation import SETTLE_TIME, ConsulNode, Declared, DeclaredService
from reconciler.model.read import Found, require
from reconciler.state.database import Database
from reconciler.state.journal import Journal
from reconciler.sweep.observe.shared_reads import ReadProblems

_WRITE_GAP = 0.2  # An editor or a deployment tool may move a file away before it writes the new one.
_TRIES = 10
_SHUTDOWN_SECONDS = 600.0  # A host that is still up this long after `shutdown --force` is not going down.


class Jobs:
    def __init__(self, settings: Settings, consul: Consul | None, database: Database, *, daemon: bool = False) -> None:
        if settings.jobs is None:
            raise ConfigError("no folder of job files is named; add --jobs DIR, or set `jobs` in the configuration")
        self._folder = JobFolder(settings.jobs, database.path.parent, daemon=daemon)
        self._policy = settings.policy
        self._journal, self._started = Journal(database), time.time()
        self._reading = asyncio.Lock()
        self._read_as: object = None
        self._stamps: Stamps | None = None  # As of the last read, unless the folder changed during it.
        self._settles_at = 0.0  # When it will have stayed unchanged for long enough to say that something is gone.
        self.marks: FolderMarks | None = None if consul else {}
        self._subscribers: list[asyncio.Event] = []
        self.registrar = Registrar(consul, database) if consul else None
        self.states = TaskStates()
        self.registered = asyncio.Event()
        self.node: NomadNode | None = None if consul else host_node()
        self.snapshot: Snapshot | None = None

    def subscribe(self, event: asyncio.Event) -> None:
        """Sets `event` whenever there is a new snapshot."""
        self._subscribers.append(event)

    async def refresh(self, node: NomadNode, *, remember: bool, wait: bool = False) -> Snapshot:
        """A first read may be the only one, so it waits for the folder to settle if that matters, or with `wait`."""
        async with self._reading:
            self.node = node
            snapshot = await self._read(node, remember)
            if self.snapshot is None and (snapshot.waits or (wait and not snapshot.whole)):
                await asyncio.sleep(self._settles_at - time.monotonic())
                snapshot = await self._read(node, remember)
            if snapshot != self.snapshot:
                self.snapshot = snapshot
                for event in self._subscribers:
                    event.set()
            return self.snapshot or snapshot

    async def _read(self, node: NomadNode, remember: bool) -> Snapshot:
        stamps: Stamps | None = self._folder.stamps()
        if stamps != self._stamps:
            stamps = await self._between_writes() if self.snapshot else stamps
            # Only the first read goes by the files' times: a mount or a swapped link changes none of them.
            age = 0.0 if self._read_as else max(0.0, self._folder.age())
            self._settles_at = time.monotonic() + SETTLE_TIME - age
        settled, marks = time.monotonic() >= self._settles_at, self.marks
        read_as = (node, marks, settled, remember)
        if self.snapshot and stamps and (stamps, read_as) == (self._stamps, self._read_as):
            return self.snapshot
        snapshot = await asyncio.to_thread(self._folder.read, node, marks, settled=settled, remember=remember)
        self._read_as, self._stamps = read_as, stamps and self._folder.as_read(stamps)
        # If it changed during the read, a missing file may be about to return.
        if self._stamps != self._folder.stamps():
            self._stamps, snapshot = None, replace(snapshot, whole=False)
        return snapshot

    async def _between_writes(self) -> Stamps | None:
        """Returns the folder's stamps once they stop changing, or None if they keep changing."""
        for _ in range(_TRIES):
            stamps = self._folder.stamps()
            await asyncio.sleep(_WRITE_GAP)
            if stamps == self._folder.stamps():
                return stamps
        return None

    async def observe(self, agent: ConsulAgent, node: ConsulNode, problems: ReadProblems, acts: bool) -> Declared:
        assert self.registrar is not None
        marks = marks_of(entry.registration for entry in node.entries)
        if node.whole or marks:
            self.marks = marks if node.whole else {**(self.marks or {}), **marks}
        snapshot = await self.refresh(host_node(agent), remember=acts)
        problems.warnings.extend(snapshot.warnings)
        entries, present = snapshot.entries, {entry.id for entry in node.entries}
        changes = await self.registrar.changes(entries, node, problems, acts)
        groups = [entry.tasks for entry in entries if present & entry.names.keys()]
        must_recheck = {t.key for tasks in groups if Found(True) not in map(self.states.last, tasks) for t in tasks}
        states = await self.states.read((task for entry in entries for task in entry.tasks), must_recheck)
        services: dict[str, DeclaredService] = {}
        for entry in entries:
            runs = any_runs([states[task.key] for task in entry.tasks])
            services |= {key: DeclaredService(name, runs, changes.get(key, "")) for key, name in entry.names.items()}
            absent = node.whole and entry.id not in present
            if absent and runs == Found(False) and self._policy.covers(node.name, entry.service.name):
                problems.warnings.append(_stopped(entry))  # It has no entry, so no verdict would mention it.
        return Declared(services, snapshot.whole, snapshot.errors, snapshot.foreign)

    async def register(self, findings: list[Finding]) -> list[Finding]:
        assert self.registrar is not None
        if await self.going_down():
            detail = "the host is going down, so it is not registered again; if it stays up, run `sync`"
            return [replace(f, verdict=Verdict.HOLD, reason=Reason.HOST_STOPPING, detail=detail) for f in findings]
        results = await self.registrar.register(findings)
        self.registered.set()
        return results

    async def going_down(self) -> bool:
        """True if systemd says so, or if `shutdown` ran during this process's life and no `sync` has run since."""
        since = max(self._started, time.time() - _SHUTDOWN_SECONDS)
        last = [
            self._journal.records(since=since, reason=r, limit=1) for r in (Reason.HOST_STOPPING, Reason.NOT_REGISTERED)
        ]
        stopped, resumed = (read.value[0].time if isinstance(read, Found) and read.value else 0.0 for read in last)
        return stopped > resumed or await host_stopping() == Found(True)


def _stopped(entry: DeclaredEntry) -> str:
    tasks, verb = " and ".join(task.key for task in entry.tasks), "are" if len(entry.tasks) > 1 else "is"
    return f"{entry.service.name} is not registered, since {tasks} {verb} stopped"


async def read_host_node(consul: Consul | None) -> NomadNode:
    return host_node(require(await consul.agent()) if consul else None)


async def read_jobs(
    settings: Settings, consul: Consul | None, database: Database, *, any_folder: bool = False, wait: bool = False
) -> Snapshot:
    """Reads the job files once, and writes nothing. With `any_folder`, it need not be the one that the host uses."""
    jobs, node = Jobs(settings, consul, database), await read_host_node(consul)
    if consul and not any_folder and isinstance(services := await consul.agent_services(), Found):
        jobs.marks = marks_of(services.value.values())
    return await jobs.refresh(node, remember=False, wait=wait)
