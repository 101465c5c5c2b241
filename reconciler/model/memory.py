"""What one pass saves for the next. Times are monotonic, so a jump of the wall clock cannot end a grace period."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import quote

from reconciler.model.finding import Kind
from reconciler.model.processes import Shown


@dataclass(frozen=True, slots=True)
class Placed:
    """An allocation that Nomad placed on this host."""

    tasks: dict[str, Shown]
    started: bool  # If not, a container may yet start that its client asked for before it died.


@dataclass(frozen=True, slots=True)
class Memory:
    # Evidence that is true for one boot only.
    boot: str = ""
    timers: dict[str, float] = field(default_factory=dict)  # When each grace period began.
    processes: dict[str, frozenset[str]] = field(default_factory=dict)  # By allocation, one for each of its tasks.

    placed: dict[str, Placed] = field(default_factory=dict)  # By allocation.

    # Written only while the local Nomad client is up.
    client_boot: str = ""
    client_address: str = ""
    client_commands: frozenset[str] = frozenset()  # Where other Nomad agents run here too, those of the client.
    recorded: frozenset[str] = frozenset()  # Allocations that had entries here.
    server_urls: tuple[str, ...] = ()  # Nomad servers to ask while that client is down.

    region: str = ""
    agent_address: str = ""  # Node scope: the Consul agent's. It changes when the host moves, or is cloned.
    nomad_nodes: frozenset[str] = frozenset()  # Node scope: the IDs of the Nomad nodes that have run on this host.
    links: dict[str, frozenset[str]] = field(default_factory=dict)  # Nomad clients' HTTP addresses, by Consul node.
    servers: dict[str, frozenset[str]] = field(default_factory=dict)  # Nomad servers' addresses, by Consul node.
    token_nodes: dict[str, str] = field(default_factory=dict)  # The Consul node of each Nomad node that a token names.

    # For the brakes.
    removals: dict[str, tuple[float, ...]] = field(default_factory=dict)  # Times of removal, by entry key.
    cleaned: dict[str, float] = field(default_factory=dict)  # Time of the last removal, by Consul node.
    highest_index: int = 0

    def in_boot(self, boot: str) -> Self:
        if boot == self.boot:
            return self
        return replace(self, boot=boot, timers={}, processes={}, removals={}, cleaned={})

    def without_links(self, names: Set[str]) -> "Memory":
        """Forgets that this region had clients on these Consul nodes."""
        links = {name: addresses for name, addresses in self.links.items() if name not in names}
        hosts = {key: name for key, name in self.token_nodes.items() if name not in names}
        return replace(self, links=links, token_nodes=hosts)

    def in_region(self, region: str) -> "Memory":
        """Drops the links and the index if the region has changed: they say nothing about another region."""
        if region and self.region and region != self.region:
            unlinked = replace(self, nomad_nodes=frozenset(), links={}, servers={}, token_nodes={})
            return replace(unlinked, region=region, server_urls=(), highest_index=0)
        return replace(self, region=region or self.region)


Place = tuple[str, str]  # A kind, and a Consul node or "".


def timer_key(kind: Kind, node: str, condition: str, subject: str) -> str:
    return f"{kind}/{node}/{condition}@{quote(subject, safe='')}"


def place_of(timer: str) -> Place:
    kind, _, rest = timer.partition("/")
    return kind, rest.rpartition("/")[0]


class Timers:
    """Grace periods. One that is not asked about in a pass is dropped, so each measures an unbroken condition."""

    def __init__(self, started: dict[str, float], now: float, grace: float) -> None:
        self._started, self._now, self._grace = started, now, grace
        self.running: dict[str, float] = {}
        self._left: dict[str, float] = {}

    def was_running(self, key: str) -> bool:
        return key in self._started

    def began(self, key: str) -> float:
        self.running[key] = min(self._started.get(key, self._now), self._now)
        return self.running[key]

    def left(self, key: str, period: float | None = None) -> float:
        self._left[key] = max(0.0, self.began(key) + (self._grace if period is None else period) - self._now)
        return self._left[key]

    @property
    def next_ends(self) -> dict[Place, float]:
        """The time until the next grace period ends."""
        waiting = sorted(((left, key) for key, left in self._left.items() if left), reverse=True)
        return {place_of(key): left for left, key in waiting}
