"""Keeps repeated reads to a share of the time, so that a busy cluster is not read without pause."""

import asyncio
import time

_SHARE, _BURST_SECONDS, _MAX_PAUSE = 0.25, 3.0, 2.0


class TimeShare:
    def __init__(self) -> None:
        self._credit, self._counted_at = _BURST_SECONDS, time.monotonic()

    def spend(self, seconds: float) -> None:
        """Counts reads that took `seconds` and have just ended."""
        now = time.monotonic()
        earned = (now - self._counted_at - seconds) * _SHARE
        self._credit = max(-_MAX_PAUSE * _SHARE, min(_BURST_SECONDS, self._credit + earned) - seconds)
        self._counted_at = now

    async def wait_for_turn(self) -> None:
        await asyncio.sleep(max(0.0, self._counted_at - self._credit / _SHARE - time.monotonic()))
