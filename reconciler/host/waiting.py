"""Waiting for an event, with a deadline on the monotonic clock."""

import asyncio
from contextlib import suppress


async def happens(event: asyncio.Event, within: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(within):
            await event.wait()
    return event.is_set()


async def woken(event: asyncio.Event, within: float | None) -> bool:
    """Waits as `happens` does and clears the event, so that a change during the next work causes one more round."""
    was_set = await happens(event, within)
    event.clear()
    return was_set
