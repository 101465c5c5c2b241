"""An agent that is starting refuses every token until its servers have loaded their ACLs, and logs each as an error."""

import math
import time
from collections.abc import Awaitable, Callable

from reconciler.clients.http.transport import LEADER_PATH, Response, Transport
from reconciler.model.back_off import BackOff
from reconciler.model.read import Fault, Found, Unknown

# After an outage, a refusal says nothing of the token for this long. Before 1.11, Consul may take 30 s to turn ACLs on.
_START_TIME = {"consul": 35.0, "nomad": 15.0}
_HELD = 0.05  # Nomad looks the token up, holds the request until it has a leader, and then gives that old refusal.
_PROBE_TIMEOUT = 2.0


class StartGate:
    """Tells an agent that is starting from a bad token, and meanwhile lets only a few reads through to it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._retry = BackOff(0.25, 1.0)
        self._accepted_at = -math.inf
        self._next_try: float | None = None  # None while the agent is not known to be starting.
        cause = f"{transport.source.capitalize()} is starting or has no leader, and does not accept the token yet"
        self._starting = Unknown(Fault.UNREACHABLE, cause, "wait, or check that its servers are up", transport.source)

    async def read(self, ask: Callable[[], Awaitable[Response | Unknown]]) -> Response | Unknown:
        if self._next_try is not None:
            if time.monotonic() < self._next_try:
                return self._starting
            self._next_try = time.monotonic() + self._retry.next()
            if not await self._has_leader():
                self._retry.reset()  # That question leaves no error in a server's log.
                return self._starting
        asked_at, answer = time.monotonic(), await ask()
        if self._is_refusal(answer) and self._transport.source == "nomad" and time.monotonic() - asked_at > _HELD:
            answer = await ask()
        if self._is_refusal(answer) and (self._was_down() or not await self._has_leader()):
            if self._next_try is None:
                self._next_try = time.monotonic() + self._retry.next()
            return self._starting
        if self._is_acceptance(answer):
            self._accepted_at = max(self._accepted_at, asked_at)
        self._next_try = None
        self._retry.reset()
        return answer

    def _is_acceptance(self, answer: Response | Unknown) -> bool:
        """Those of Nomad's answers that have no index may need no token."""
        if isinstance(answer, Unknown) or answer.status not in {200, 404}:
            return False
        return self._transport.source == "consul" or "X-Nomad-Index" in answer.headers

    def _is_refusal(self, answer: Response | Unknown) -> bool:
        if isinstance(answer, Unknown) or self._transport.credentials.token() == Found(""):
            return False
        return answer.status == 403 or (answer.status == 500 and "ACL not found" in answer.text)

    def _was_down(self) -> bool:
        """Once the token has been accepted again, a refusal is for a right that it lacks."""
        down_at = self._transport.down_at
        return self._accepted_at < down_at and time.monotonic() - down_at < _START_TIME[self._transport.source]

    async def _has_leader(self) -> bool:
        answer = await self._transport.request("GET", LEADER_PATH, {"stale": ""}, None, _PROBE_TIMEOUT)
        return isinstance(answer, Response) and not answer.outage
