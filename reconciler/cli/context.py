"""Turns a command's flags into its settings, agents and pass, and enforces its deadline."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from reconciler.clients.agents import Agents, connect
from reconciler.config.loading import load_settings
from reconciler.config.logs import configure_logging
from reconciler.config.settings import Settings
from reconciler.model.duration import format_duration
from reconciler.state.database import Database
from reconciler.sweep.observe.node import DeclaredJobs
from reconciler.sweep.sweep import Sweep

if TYPE_CHECKING:
    from reconciler.sweep.traffic.diagnoser import Diagnoser

T = TypeVar("T")


def read_settings(flags: dict[str, Any]) -> Settings:
    return load_settings(flags.get("config"), {name: value for name, value in flags.items() if name != "config"})


def settings_from(flags: dict[str, Any]) -> Settings:
    settings = read_settings(flags)
    configure_logging(settings.log_level, settings.log_format)
    return settings


def open_jobs(settings: Settings, agents: Agents, database: Database, *, daemon: bool = False) -> DeclaredJobs | None:
    if settings.jobs is None:
        return None
    from reconciler.jobs.services.declared_jobs import Jobs  # The job parser is slow to import.

    return Jobs(settings, agents.consul, database, daemon=daemon)


@dataclass(frozen=True, slots=True)
class CommandContext:
    settings: Settings
    agents: Agents
    database: Database
    deadline: float  # On the monotonic clock.

    def sweep(self, settings: Settings | None = None, *, with_jobs: bool = True) -> Sweep:
        settings = settings or self.settings
        declared = open_jobs(settings, self.agents, self.database) if with_jobs else None
        return Sweep(settings, self.agents, self.database, declared)

    def diagnoser(self, settings: Settings | None = None) -> "Diagnoser":
        from reconciler.sweep.traffic.diagnoser import Diagnoser  # The hooks start faster without it.

        return Diagnoser(settings or self.settings, self.agents, self.database)


def execute(settings: Settings, work: Callable[[CommandContext], Awaitable[T]], deadline: float | None = None) -> T:
    """Requests end a little before the deadline, which leaves time to report. At the deadline the process ends."""
    ends = time.monotonic() + deadline - min(deadline / 10, 0.5) if deadline else math.inf

    async def connected() -> T:
        async with connect(settings, ends) as agents:
            return await work(CommandContext(settings, agents, Database(settings.state_dir), ends))

    if deadline:
        # A thread, since a name lookup or a disk that hangs cannot be cancelled.
        timer = threading.Timer(deadline, _exit_at_deadline, [deadline])
        timer.daemon = True
        timer.start()
    try:
        return asyncio.run(connected())
    finally:
        if deadline:
            timer.cancel()


def _exit_at_deadline(deadline: float) -> None:
    os.write(2, f"error: not done after {format_duration(deadline)}; check the agents, or raise --deadline\n".encode())
    os._exit(1)
