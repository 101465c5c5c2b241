"""Notices a change of leader. A watch that is parked on a server which has been cut off never ends by itself."""

import asyncio
import random
from collections.abc import Callable

from reconciler.clients.api import Api
from reconciler.clients.http.transport import LEADER_PATH, Response

_TIMEOUT = 2.0
_PROBES_PER_SECOND = 500  # Of all hosts together.


def probe_period(hosts: int) -> float:
    return max(1.0, hosts / _PROBES_PER_SECOND)


async def follow_leader(api: Api, period: Callable[[], float], changed: Callable[[], None]) -> None:
    """Calls `changed` when the agent's server names another leader, knows none, or knows one again.

    A new token counts too: Nomad leaves a stream open, and silent, when its token is revoked.
    """
    seen = await _leader(api), api.transport.credentials.token()
    while True:
        await asyncio.sleep(period() * random.uniform(0.9, 1))
        if seen != (seen := (await _leader(api), api.transport.credentials.token())):
            changed()


async def _leader(api: Api) -> bytes | None:
    # With `stale`, any server answers at once from its own memory.
    answer = await api.send("GET", LEADER_PATH, {"stale": ""}, timeout=_TIMEOUT)
    return answer.body if isinstance(answer, Response) and answer.status == 200 else None
