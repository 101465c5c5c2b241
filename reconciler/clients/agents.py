"""The process's one client for each agent."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from reconciler.clients.consul import Consul
from reconciler.clients.http.transport import Transport
from reconciler.clients.nomad import Nomad
from reconciler.clients.vault import Vault
from reconciler.config.credentials import Credentials
from reconciler.config.settings import ConsulSettings, NomadSettings, Settings


@dataclass(frozen=True, slots=True)
class Agents:
    consul: Consul | None  # None with --no-consul.
    nomad: Nomad | None  # None with --no-nomad.
    vault: Vault  # Only templates use it.


@asynccontextmanager
async def connect(settings: Settings, deadline: float = math.inf) -> AsyncIterator[Agents]:
    """No request outlasts `deadline`, a time on the monotonic clock."""

    def transport(source: str, agent: ConsulSettings | NomadSettings) -> Transport:
        made = Transport(source, agent.endpoints, Credentials(source, agent), settings.rate_limit)
        made.deadline = deadline
        return made

    consul, nomad = Consul(transport("consul", settings.consul)), Nomad(transport("nomad", settings.nomad))
    if settings.nomad.region:
        nomad.always["region"] = settings.nomad.region
    vault = Vault(settings.vault, deadline)
    try:
        yield Agents(None if settings.no_consul else consul, None if settings.no_nomad else nomad, vault)
    finally:
        await consul.transport.close()
        await nomad.transport.close()
        await vault.close()
