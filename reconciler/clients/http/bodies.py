"""Reads the bodies of one agent's answers in bounded memory."""

import asyncio
import io
from contextlib import AsyncExitStack

import aiohttp

from reconciler.model.read import Unknown

MIB = 1024 * 1024
# After decompression. It holds 50,000 failing checks with 4 kB of output each, or 1,000 allocations of a 200 kB job.
MAX_BODY = 256 * MIB
_LARGE = 8 * MIB


class TooLarge(Unknown):
    """An answer was dropped at its limit."""


class BodyReader:
    def __init__(self) -> None:
        self._one_large = asyncio.Lock()  # Or each connection could hold MAX_BODY at once.

    async def read(self, response: aiohttp.ClientResponse, limit: int) -> bytes | None:
        """Returns None past `limit`. `response.read()` would decompress without a limit."""
        body = io.BytesIO()
        async with AsyncExitStack() as stack:
            async for chunk in response.content.iter_any():
                if body.tell() <= _LARGE < body.tell() + len(chunk):
                    await stack.enter_async_context(self._one_large)
                if body.tell() + len(chunk) > limit:
                    return None
                body.write(chunk)
        return body.getvalue()
