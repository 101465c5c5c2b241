"""What one pass is asked to do. The operator's settings are in Policy."""

from dataclasses import dataclass

from reconciler.model.focus import Focus


@dataclass(frozen=True, slots=True)
class HeldLock:
    """A Consul lock. A transaction fails unless this session still holds it."""

    key: str
    session: str


@dataclass(frozen=True, slots=True)
class Mode:
    read_only: bool = False  # `plan` and `explain`: not even the state is written.
    dry_run: bool = False
    standby: bool = False  # Another replica holds the lock.
    force: bool = False
    host_stopping: bool = False
    before_nomad: bool = False  # The `startup` hook, which Nomad waits for.
    held_lock: HeldLock | None = None
    focus: Focus | None = None  # None: read everything afresh.
    only_pass: bool = False  # `sync`: no later pass could confirm a difference.

    @property
    def acts(self) -> bool:
        return not (self.read_only or self.dry_run or self.standby)

    @property
    def looks_twice(self) -> bool:
        """Whether the pass waits and reads again, to see if a difference lasts."""
        return self.read_only or self.only_pass

    @property
    def remembers(self) -> bool:
        """A dry run with --force shows what would go, and must not reset the breaker."""
        return not (self.read_only or self.host_stopping or (self.force and not self.acts))
