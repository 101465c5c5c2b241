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
        self._note: str | None = None
        self._woken_for: bool | None = None

    async def note(self, report: Report | None) -> str | None:
        """The key's text, or None if removals are not paused. Wakes a pass if the report says otherwise."""
        paused = bool(report and report.paused)
        if time.monotonic() < self._read_at + self._period:
            return self._note
        read = await self._read()
        self._read_at = time.monotonic()
        if isinstance(read, Unknown):
            self._note = (self._note or "") if paused else None
            return self._note
        self._note = read.value if isinstance(read, Found) else None
        exists = self._note is not None
        if exists != paused and exists != self._woken_for:  # Once, or a pass that fails would be repeated for ever.
            self._wake.set()
        self._woken_for = exists
        return self._note

    async def _read(self) -> Read[str]:
        if consul := self._consul:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIMEOUT):
                    return await consul.key_note(PAUSE_KEY, consistent=False)
        return Unknown(Fault.UNREACHABLE, "the pause key was not read")
