"""Reads the pause key while someone looks at the status page.

A blocking query on a key that does not exist is woken by writes to other keys, and would be on every host at once.
"""

import asyncio
import math
import time
from contextlib import suppress

from reconciler.clients.consul import Consul
from reconciler.model.observation import PAUSE_KEY
from reconciler.model.read import Fault, Found, Read, Unknown
from reconciler.model.report import Report

_TIMEOUT = 1.0  # The page waits for it.


class PauseKey:
    def __init__(self, consul: Consul | None, wake: asyncio.Event, rate_limit: float) -> None:
        self._consul, self._wake = consul, wake
        # Under a low rate limit, the passes keep nine tenths of it.
        self._period = max(1.0, 10 / rate_limit if rate_limit else 0)
        self._read_at = -math.inf
        self._woken_for: bool | None = None

    async def note(self, report: Report | None) -> str | None:
        """The key's text as last read, or None if there was no key. Wakes a pass if the report says otherwise."""
        if time.monotonic() >= self._read_at + self._period:
            read = await self._read()
            self._read_at = time.monotonic()
            if not isinstance(read, Unknown):
                self._wake_if_new(isinstance(read, Found), bool(report and report.paused))
        return self._consul.last_note if self._consul else None

    def _wake_if_new(self, exists: bool, paused: bool) -> None:
        if exists != paused and exists != self._woken_for:  # Once, or a pass that fails would be repeated for ever.
            self._wake.set()
        self._woken_for = exists

    async def _read(self) -> Read[str]:
        if consul := self._consul:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIMEOUT):
                    return await consul.key_note(PAUSE_KEY, consistent=False)
        return Unknown(Fault.UNREACHABLE, "the pause key was not read")
