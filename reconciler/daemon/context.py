"""What the parts of the daemon share, for as long as one configuration holds."""

import asyncio
from dataclasses import dataclass, field

from reconciler.clients.agents import Agents
from reconciler.clients.watches import Watches
from reconciler.config.settings import Settings
from reconciler.daemon.status import DaemonStatus
from reconciler.daemon.web.metrics import Metrics
from reconciler.state.database import Database
from reconciler.sweep.observe.node import DeclaredJobs


@dataclass(frozen=True, slots=True)
class DaemonContext:
    settings: Settings
    agents: Agents
    database: Database
    watches: Watches
    status: DaemonStatus
    metrics: Metrics
    declared: DeclaredJobs | None
    wake: asyncio.Event = field(default_factory=asyncio.Event)  # Set it to get a pass.
