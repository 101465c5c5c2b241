"""Writes the records that the journal could not take, as soon as it can. An idle daemon may run no pass for long."""

import asyncio
import logging

from reconciler.daemon.context import DaemonContext
from reconciler.state.journal import Journal

log = logging.getLogger(__name__)

_RETRY = 5.0


async def serve(context: DaemonContext) -> None:
    while True:
        await asyncio.sleep(_RETRY)
        if context.database.backlog and Journal(context.database).catch_up():
            log.info("journal written again")
