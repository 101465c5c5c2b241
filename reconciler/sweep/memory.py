"""Loads a pass's memory from the state file and saves it.

The daemon that acts is the *keeper* of its scope's memory. `sync`, `drain`, the hooks and dry runs share the file with
it. Their settings and tokens may hide what it sees, so each has timers of its own, and while the keeper runs they add
only what the brakes must know.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

from reconciler.config.settings import Settings
from reconciler.host.boot import boot_id
from reconciler.model.memory import Memory
from reconciler.model.mode import HeldLock, Mode
from reconciler.plan.kinds.nodes import outlasts_a_gap
from reconciler.plan.memory import keep_breaker_reset, remember_removals
from reconciler.plan.result import Plan
from reconciler.state.claim import Claim
from reconciler.state.database import Database
from reconciler.state.documents import Document

Starts = dict[str, float]  # When each timer began.
_COMMAND, _DAEMON = "command/", "daemon/"


@dataclass(frozen=True, slots=True)
class _Stored(Memory):
    """`timers` are the keeper's."""

    keeper_coverage: str = ""
    other_timers: dict[str, Starts] = field(default_factory=dict)  # By kind of process and coverage.


def coverage_of(settings: Settings, *, with_jobs: bool) -> str:
    """A digest of the settings that decide which timers a pass runs. How long they run is not among them."""
    policy, jobs = settings.policy, settings.jobs.absolute() if settings.jobs and with_jobs else None
    chosen = policy.include, policy.exclude, policy.own_all_nodes, policy.prune_nodes is None, settings.no_nomad, jobs
    return hashlib.sha256(ascii(chosen).encode()).hexdigest()[:16]


class MemoryStore:
    def __init__(self, database: Database, coverage: str, *, daemon: bool) -> None:
        self._database, self._coverage, self._daemon = database, coverage, daemon
        self._own = (_DAEMON if daemon else _COMMAND) + coverage
        self._opened: dict[str, tuple[Document[_Stored], Claim]] = {}
        self._current: tuple[Document[_Stored], Claim] | None = None
        self._loaded = Memory()
        self._keeps = False
        self._held_lock: HeldLock | None = None

    def load(self, name: str | None, mode: Mode) -> Memory:
        """`name` is None while Nomad's region is unknown. The pass then has no memory and saves none."""
        if name is None:
            self._current = None
            return Memory()
        if name not in self._opened:
            self._opened[name] = Document(self._database, name, _Stored), Claim(self._database, name)
        document, claim = self._current = self._opened[name]
        self._keeps = self._daemon and not (mode.dry_run or mode.standby) and claim.take()
        if not self._keeps:
            claim.release()
        stored = _read(document, mode)
        timers = self._timers(stored, claim, mode)
        if mode.standby or (mode.held_lock and mode.held_lock != self._held_lock):
            timers = _only(timers, outlasts_a_gap)  # A new leader starts the grace periods afresh.
        self._loaded = replace(stored, timers=timers)
        return self._loaded

    def _timers(self, stored: _Stored, claim: Claim, mode: Mode) -> Starts:
        if self._keeps:
            return stored.timers
        own = stored.other_timers.get(self._own, {})
        if self._daemon:
            return own
        if mode.read_only:  # It shows the grace that is left to whoever has the same settings.
            own = stored.other_timers.get(_DAEMON + self._coverage, {}) | own
        if claim.is_taken() or (mode.read_only and stored.keeper_coverage == self._coverage):
            return own | stored.timers
        # Nobody has kept the keeper's timers up to date since it stopped.
        return _only(stored.timers, outlasts_a_gap) | own

    def save(self, planned: Plan, now: float, mode: Mode, *, complete: bool) -> None:
        if self._current is None or not mode.remembers:
            return
        (document, claim), findings = self._current, planned.findings
        beside_keeper = not self._keeps and claim.is_taken()

        def merge(stored: _Stored | None) -> _Stored:
            latest = _in_boot(stored, planned.memory.boot)
            if not beside_keeper:
                memory = remember_removals(planned.memory, findings, mode, now)
                memory = keep_breaker_reset(memory, self._loaded, latest)
            elif mode.force and planned.memory.region == latest.region:
                reset = replace(latest, highest_index=planned.memory.highest_index, cleaned={})
                memory = remember_removals(reset, findings, mode, now)
            else:
                memory = remember_removals(latest, findings, mode, now)
            evidence = {f.name: getattr(memory, f.name) for f in fields(Memory) if f.name != "timers"}
            latest = replace(latest, **evidence)
            if self._keeps:
                return self._with_keepers_timers(latest, planned.memory.timers)
            if mode.standby:
                return latest
            if complete and not beside_keeper and latest.keeper_coverage == self._coverage:
                # It has looked in the place of a keeper that is stopped, which must not span a break that was seen.
                latest = replace(latest, timers=_only(latest.timers, planned.memory.timers.__contains__))
            return self._with_own_timers(latest, planned.memory.timers)

        document.update(merge)
        self._held_lock = mode.held_lock

    def _with_keepers_timers(self, stored: _Stored, running: Starts) -> _Stored:
        """Where one of these has begun or ended, any older timer of that condition spans a break."""
        changed = {key for key, _ in stored.timers.items() ^ running.items()}
        others = {owner: _only(starts, lambda key: key not in changed) for owner, starts in stored.other_timers.items()}
        others.pop(self._own, None)
        return replace(stored, timers=running, keeper_coverage=self._coverage, other_timers=_in_use(others))

    def _with_own_timers(self, stored: _Stored, running: Starts) -> _Stored:
        """A break that this process has seen is one for every command, which cannot have seen it between its runs."""
        ended = stored.other_timers.get(self._own, {}).keys() - running.keys()
        others = {
            owner: _only(starts, lambda key: key not in ended) if owner.startswith(_COMMAND) else starts
            for owner, starts in stored.other_timers.items()
        }
        return replace(stored, other_timers=_in_use(others | {self._own: running}))

    def close(self) -> None:
        for _, claim in self._opened.values():
            claim.release()


def _only(starts: Starts, wanted: Callable[[str], bool]) -> Starts:
    return {key: since for key, since in starts.items() if wanted(key)}


def _in_use(timers: dict[str, Starts]) -> dict[str, Starts]:
    return {owner: starts for owner, starts in timers.items() if starts}


def _in_boot(stored: _Stored | None, boot: str) -> _Stored:
    stored = stored or _Stored()
    return stored if stored.boot == boot else replace(stored.in_boot(boot), other_timers={})


def _read(document: Document[_Stored], mode: Mode) -> _Stored:
    own_copy = document.unsaved  # This process has seen every pass since.
    memory = _in_boot(document.load(), boot_id())
    # A file that cannot be written may have missed what ended a grace period, or that Nomad has been up.
    supports_a_removal = memory.timers or memory.other_timers or (memory.recorded and memory.client_boot != memory.boot)
    if supports_a_removal and mode.remembers and not own_copy and not document.update(_unchanged, always=True):
        return replace(memory, timers={}, other_timers={}, recorded=frozenset())
    return memory


def _unchanged(stored: _Stored | None) -> _Stored:
    return stored or _Stored()
