"""The daemon's HTTP endpoints. All are read-only."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from reconciler.clients.agents import Agents
from reconciler.config.redaction import redact
from reconciler.config.settings import Settings
from reconciler.daemon.status import DaemonStatus
from reconciler.daemon.web.agent_probe import AgentProbe
from reconciler.daemon.web.listener import listen
from reconciler.daemon.web.metrics import Metrics
from reconciler.daemon.web.pause_key import PauseKey
from reconciler.daemon.web.status_json import overview
from reconciler.model.address import is_loopback

_PAGE = Path(__file__).parent / "page"
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
    " img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
}
_DEFAULT_ROWS, _MAX_ROWS = 100, 1_000_000
_MAX_WORDS = 16


class _Handlers:
    def __init__(
        self, settings: Settings, status: DaemonStatus, metrics: Metrics, pause: PauseKey, probes: Sequence[AgentProbe]
    ) -> None:
        self._probes = probes
        self._settings, self._status, self._metrics, self._pause = settings, status, metrics, pause
        self._one_at_a_time = asyncio.Lock()
        self.on_loopback = False

    async def health(self, request: web.Request) -> web.Response:
        health = self._status.health(in_detail=not self._refusal(request))
        return _json(json.dumps(health), status=503 if health["status"] == "failing" else 200)

    async def scrape(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def page(self, request: web.Request) -> web.Response:
        self._require_access(request)
        name, kind = _FILES[request.path]
        return web.Response(body=(_PAGE / name).read_bytes(), content_type=kind, charset="utf-8", headers=_HEADERS)

    async def status(self, request: web.Request) -> web.Response:
        self._require_access(request)
        words, limit = request.query.get("filter", "").split(), request.query.get("limit", str(_DEFAULT_ROWS))
        if len(words) > _MAX_WORDS:
            raise web.HTTPBadRequest(text=f"the filter has {len(words)} words; use at most {_MAX_WORDS}\n")
        if not (limit.isdecimal() and len(limit) < 10 and int(limit) <= _MAX_ROWS):
            raise web.HTTPBadRequest(text=f"limit is not a number of rows; use 0 to {_MAX_ROWS}\n")
        # In a thread, so that viewers cannot hold up a pass.
        async with self._one_at_a_time:
            note, *_ = await asyncio.gather(self._pause.note(self._status.report), *(p.refresh() for p in self._probes))
            status = _as_it_is_now(self._status)
            status.part_problems["addresses"] = tuple(cause for probe in self._probes for cause in probe.passed_over)
            silent = [probe.silence for probe in self._probes if probe.silence]
            text = await asyncio.to_thread(
                lambda: json.dumps(overview(self._settings, status, note, silent, words, int(limit)))
            )
        return _json(text)

    def _require_access(self, request: web.Request) -> None:
        if refusal := self._refusal(request):
            raise web.HTTPForbidden(text=f"{refusal}; set status_page = true to serve it\n")

    def _refusal(self, request: web.Request) -> str:
        """Returns why this request may not see what Consul's ACLs protect, or "" if it may."""
        if self._settings.status_page is not None:
            return "" if self._settings.status_page else "the status page is turned off"
        if not self.on_loopback:
            return "the status page shows what Consul's ACLs protect, so it is off on any address but loopback"
        # Any web site can point a name of its own at 127.0.0.1, and then read the answers through a browser here.
        if not _names_loopback(request.host):
            return "the status page answers only to localhost and loopback addresses"
        return ""


def _as_it_is_now(status: DaemonStatus) -> DaemonStatus:
    """A copy that a thread can read while passes change the original."""
    _ = status.report  # It is built on first use, from parts that the next pass changes.
    return replace(status, latest=copy(status.latest), part_problems=dict(status.part_problems))


def _names_loopback(authority: str) -> bool:
    host = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    return is_loopback(host)


def _json(text: str, status: int = 200) -> web.Response:
    return web.json_response(text=redact(text), status=status, headers=_HEADERS)


@asynccontextmanager
async def endpoints(
    settings: Settings, status: DaemonStatus, metrics: Metrics, agents: Agents, wake: asyncio.Event
) -> AsyncIterator[None]:
    metrics.configure(settings)
    pause = PauseKey(agents.consul, wake, settings.rate_limit)
    probes = [AgentProbe(api, settings.rate_limit) for api in (agents.consul, agents.nomad) if api]
    handlers, app = _Handlers(settings, status, metrics, pause, probes), web.Application()
    routes = {"/health": handlers.health, "/metrics": handlers.scrape, "/v1/status": handlers.status}
    app.add_routes(web.get(path, handler) for path, handler in (routes | dict.fromkeys(_FILES, handlers.page)).items())
    try:
        async with listen(app, settings.listen) as hosts:
            handlers.on_loopback = all(map(is_loopback, hosts))
            yield
    finally:
        for probe in probes:
            probe.close()
