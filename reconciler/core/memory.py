"""What one pass leaves for the next. Times are of the monotonic clock, so a step of the wall clock ends no grace."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True)
class Memory:
    # True for one boot only.
    boot: str = ""
    timers: dict[str, float] = field(default_factory=dict)  # When each grace period began.
    had_sockets: frozenset[str] = frozenset()  # Allocations.
    survivors: frozenset[str] = frozenset()  # Allocations that seemed to serve while lost or not found.
    removals: dict[str, tuple[float, ...]] = field(default_factory=dict)  # By entry key.
    cleaned: dict[str, float] = field(default_factory=dict)  # Consul nodes, for the breaker.
    newest_live: frozenset[str] = frozenset()  # Allocations: the ones that a restored snapshot would lack.
    newest_live_at: float = 0.0
    newest_entry: int = 0  # The catalog's highest CreateIndex then.

    # Written only while the local Nomad client is up.
    client_boot: str = ""
    client_address: str = ""
    recorded: frozenset[str] = frozenset()  # Allocations that had entries here.

    links: dict[str, frozenset[str]] = field(default_factory=dict)  # Nomad's HTTP addresses, by Consul node.
    highest_index: int = 0
    vanished: frozenset[str] = frozenset()  # Allocations that a restore, not garbage collection, may have taken.

    def in_boot(self, boot: str) -> "Memory":
        if boot == self.boot:
            return self
        unseen = replace(self, had_sockets=frozenset(), survivors=frozenset())
        return replace(unseen, boot=boot, timers={}, removals={}, cleaned={}, newest_live_at=0.0)


class Timers:
    """Grace periods. One that is not asked about in a pass is dropped, so each measures an unbroken condition."""

    def __init__(self, started: dict[str, float], now: float, grace: float) -> None:
        self._started, self._now, self._grace = started, now, grace
        self.running: dict[str, float] = {}

    def left(self, key: str) -> float:
        self.running[key] = min(self._started.get(key, self._now), self._now)
        return max(0.0, self.running[key] + self._grace - self._now)

    @property
    def next_end(self) -> float | None:
        return min((left for key in self.running if (left := self.left(key))), default=None)
