"""Notices a change of leader. A watch that is parked on a server which has been cut off never ends by itself."""

import asyncio
import random
import time
from collections.abc import Callable

from reconciler.clients.api import Api
from reconciler.clients.http.transport import LEADER_PATH, Response
from reconciler.model.read import Fault, Unknown

_TIMEOUT = 2.0
_PROBES_PER_SECOND = 500  # Of all hosts together.


def probe_period(hosts: int) -> float:
    return max(1.0, hosts / _PROBES_PER_SECOND)


async def follow_leader(api: Api, period: Callable[[], float], changed: Callable[[float], None]) -> None:
    """Calls `changed` when the agent's server names another leader, knows none, or knows one again.

    A new token counts too: Nomad leaves a stream open, and silent, when its token is revoked.
    `changed` is given the time after which a new watch need not be started again.
    """
    asked_at, leader, token = time.monotonic(), await _leader(api), api.transport.credentials.token()
    while True:
        await asyncio.sleep(period() * random.uniform(0.9, 1))
        asked_before, old_leader, old_token = asked_at, leader, token
        asked_at, leader, token = time.monotonic(), await _leader(api), api.transport.credentials.token()
        if (leader, token) != (old_leader, old_token):
            changed(asked_before if old_leader is None and token == old_token else time.monotonic())


async def ask_for_leader(api: Api) -> bytes | Unknown:
    # With `stale`, any server answers at once from its own memory.
    answer = await api.send("GET", LEADER_PATH, {"stale": ""}, timeout=_TIMEOUT)
    if not (isinstance(answer, Response) and answer.status == 200):
        return api.failure(answer, LEADER_PATH, "")
    if answer.outage:
        return Unknown(Fault.UNREACHABLE, f"{api.name} has no leader", "check its servers", api.source)
    return answer.body


async def _leader(api: Api) -> bytes | None:
    answer = await ask_for_leader(api)
    return None if isinstance(answer, Unknown) else answer
