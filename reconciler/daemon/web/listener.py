"""The daemon's port. Its clients cannot take the files that passes need, or fill the log."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from reconciler.model.address import Address
from reconciler.model.errors import ReconcilerError

log = logging.getLogger(__name__)
# A malformed request is its sender's mistake, and the 400 says what it was.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

_MAX_CONNECTIONS = 128  # A process usually has 1,024 files.
# In one turn of the event loop. A request takes several, and must be answered before its connection is the oldest.
_ACCEPTED_AT_ONCE = 4
_REQUEST_TIMEOUT = 5  # For a whole request to arrive.
_UNREAD_TIMEOUT_MS = 30_000  # For a client that has stopped reading its answer.


@asynccontextmanager
async def listen(app: web.Application, address: Address) -> AsyncIterator[list[str]]:
    """Serves the application, and yields the hosts that it is bound to."""
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=log,
        shutdown_timeout=1,
        keepalive_timeout=_REQUEST_TIMEOUT,
        lingering_time=_REQUEST_TIMEOUT,
    )

    def accept() -> asyncio.Protocol:
        """Closes the oldest connections. Refusing the newest would let silent ones shut /health out."""
        assert runner.server
        for oldest in runner.server.connections[: 1 - _MAX_CONNECTIONS]:
            if oldest.transport:
                oldest.transport.abort()
        return runner.server()

    async with AsyncExitStack() as stack:
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            server = await asyncio.get_running_loop().create_server(
                accept, address.host or None, address.port, backlog=_ACCEPTED_AT_ONCE
            )
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number).lower() if number > 0 else "no such address"
            raise ReconcilerError(f"cannot listen on {address}: {cause}; name another with --listen") from None
        stack.callback(server.close)
        for listener in server.sockets:
            with listener.dup() as same:
                same.listen(socket.SOMAXCONN)  # asyncio gave the kernel's queue the same small size.
                same.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_TIMEOUT_MS)  # Inherited.
        yield [listener.getsockname()[0] for listener in server.sockets]
