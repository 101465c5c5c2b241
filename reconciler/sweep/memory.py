"""Loads a pass's memory from the state file and saves it. The hooks and `sync` share that file with the daemon."""

from dataclasses import replace

from reconciler.host.boot import boot_id
from reconciler.model.memory import Memory
from reconciler.model.mode import HeldLock, Mode
from reconciler.plan.memory import keep_breaker_reset, remember_removals
from reconciler.plan.result import Plan
from reconciler.state.database import Database
from reconciler.state.documents import Document


class MemoryStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._documents: dict[str, Document[Memory]] = {}
        self._document: Document[Memory] | None = None
        self._loaded = Memory()
        self._held_lock: HeldLock | None = None

    def load(self, name: str | None, mode: Mode) -> Memory:
        """`name` is None while Nomad's region is unknown. The pass then has no memory and saves none."""
        if name and name not in self._documents:
            self._documents[name] = Document(self._database, name, Memory)
        self._document = self._documents[name] if name else None
        self._loaded = _read(self._document, mode) if self._document else Memory()
        if mode.standby or (mode.held_lock and mode.held_lock != self._held_lock):
            return replace(self._loaded, timers={})  # A new leader starts the grace periods afresh.
        return self._loaded

    def save(self, planned: Plan, now: float, mode: Mode) -> None:
        if self._document is None or not mode.remembers:
            return
        memory = remember_removals(planned.memory, planned.findings + planned.leftovers, mode, now)
        latest = (self._document.load() or Memory()).in_boot(memory.boot)
        if mode.standby:
            memory = replace(memory, timers=latest.timers)
        self._document.save(keep_breaker_reset(memory, self._loaded, latest))
        self._held_lock = mode.held_lock


def _read(document: Document[Memory], mode: Mode) -> Memory:
    own_copy = document.unsaved  # This process has seen every pass since.
    stored = document.load() or Memory()
    memory = stored.in_boot(boot_id())
    # A file that cannot be written may have missed what ended a grace period, or that Nomad has been up.
    supports_a_removal = memory.timers or (memory.recorded and memory.client_boot != memory.boot)
    if supports_a_removal and mode.remembers and not own_copy and not document.save(stored, always=True):
        return replace(memory, timers={}, recorded=frozenset())
    return memory
