"""The daemon's HTTP endpoints."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from reconciler.config.settings import Settings
from reconciler.core.errors import ReconcilerError
from reconciler.daemon.metrics import Metrics
from reconciler.daemon.status import Status


@asynccontextmanager
async def endpoints(settings: Settings, status: Status, metrics: Metrics) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        return web.json_response(status.health(), status=503 if status.failures else 200)

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    metrics.configure(settings)
    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/metrics", scrape)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.listen.host or None, settings.listen.port).start()
        except OSError as error:
            cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "no such address"
            raise ReconcilerError(f"cannot listen on {settings.listen}: {cause}; name another with --listen") from None
        yield
    finally:
        await runner.cleanup()
