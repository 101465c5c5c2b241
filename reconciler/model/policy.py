"""What the operator chose, as far as the planner needs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cached_property

from reconciler.model.entry import Entry


class Scope(StrEnum):
    NODE = "node"
    CLUSTER = "cluster"


@dataclass(frozen=True, slots=True)
class Patterns:
    services: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Policy:
    scope: Scope = Scope.NODE
    grace: float = 120.0
    include: Patterns = Patterns()
    exclude: Patterns = Patterns()
    own_all_nodes: bool = False
    breaker_nodes: int = 3
    breaker_percent: float = 20.0
    revoke_tokens: bool = False
    sweep_nomad_registry: bool = False
    prune_nodes: float | None = None  # How long a node must have been dead.

    @property
    def how_to_force(self) -> str:
        if self.scope is Scope.NODE:
            return "if the tasks have really stopped, run `sync --force`"
        return "if the tasks have really stopped, run `sync --scope cluster --force --grace 0` until their entries go"

    @property
    def warnings(self) -> tuple[str, ...]:
        """No error, because the hooks run in node scope whatever the configuration file says."""
        names = ("revoke_tokens", "sweep_nomad_registry", "prune_nodes") if self.scope is Scope.NODE else ()
        return tuple(f"{name} does nothing without --scope cluster" for name in names if getattr(self, name))

    @cached_property
    def _covers_all(self) -> bool:
        return self.include == self.exclude == Patterns()

    def covers(self, node: str, *services: str) -> bool:
        """Whether `include` and `exclude` allow it."""
        if self._covers_all:
            return True
        if _match(self.exclude.nodes, node) or _match(self.exclude.services, *services):
            return False
        return (not self.include.nodes or _match(self.include.nodes, node)) and (
            not self.include.services or _match(self.include.services, *services)
        )

    def covers_entry(self, entry: Entry) -> bool:
        return self._covers_all or self.covers(entry.node, *entry.names)

    def covers_all_of(self, nodes: Sequence[str], services: Sequence[str]) -> bool:
        """For what has several names for its node, or none: it could then be on any."""
        if not nodes and (self.include.nodes or self.exclude.nodes):
            return False
        return all(self.covers(node, *services) for node in nodes or [""])


def _match(patterns: tuple[str, ...], *names: str) -> bool:
    return bool(patterns) and any(fnmatchcase(name, pattern) for pattern in patterns for name in names)
