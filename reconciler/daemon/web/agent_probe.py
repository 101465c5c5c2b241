"""Asks whether an agent answers, while someone looks at the status page. A pass takes far longer to give up."""

import asyncio
import math
import time

from reconciler.clients.api import Api
from reconciler.clients.http.rate_limits import CONNECTIONS
from reconciler.clients.leader import ask_for_leader
from reconciler.host.waiting import happens
from reconciler.model.read import Fault, Unknown

_PATIENCE = 2.5  # Time for one address to hang, and for the next to answer.


class AgentProbe:
    def __init__(self, api: Api, rate_limit: float) -> None:
        self._api = api
        # Under a low rate limit, the passes keep nine tenths of it, and the probe queues behind their requests.
        self._period = max(1.0, 10 / rate_limit if rate_limit else 0)
        self._patience = _PATIENCE + (2 * CONNECTIONS / rate_limit if rate_limit else 0)
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = -math.inf
        self._answered = asyncio.Event()
        self.silence: Unknown | None = None  # No address answers, or the agent has no leader.
        self.passed_over: list[str] = []  # A sentence for each address that failed before one answered.

    async def refresh(self) -> None:
        """Waits for the answer only if the last was good, so that an outage does not slow the page."""
        if (self._asking is None or self._asking.done()) and time.monotonic() >= self._asked_at + self._period:
            self._asked_at = time.monotonic()
            self._answered.clear()
            self._asking = asyncio.create_task(self._ask(), name="agent probe")
        if self.silence or self.passed_over:
            await happens(self._answered, 0.1)
            return
        await happens(self._answered, self._asked_at + _PATIENCE - time.monotonic())
        if not self._answered.is_set() and time.monotonic() - self._asked_at >= self._patience:
            api = self._api
            cause = f"{api.name} at {' or '.join(api.transport.urls)} does not answer"
            self.silence = Unknown(Fault.UNREACHABLE, cause, "check the agent and its servers", api.source)

    def close(self) -> None:
        if self._asking:
            self._asking.cancel()

    async def _ask(self) -> None:
        failure = await ask_for_leader(self._api)
        self.silence = failure if isinstance(failure, Unknown) and failure.fault is Fault.UNREACHABLE else None
        failed = [] if self.silence else self._api.transport.failed_since(self._asked_at)
        self.passed_over = [f"{self._api.name} at {url} does not answer; another address does" for url in failed]
        self._answered.set()
