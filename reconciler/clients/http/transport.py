"""The one HTTP transport: a deadline on every call, no redirects, failover, and the connection budget."""

import asyncio
import json
import logging
import math
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

from reconciler import __version__
from reconciler.clients.http.bodies import MAX_BODY, BodyReader
from reconciler.clients.http.failures import connection_failure, too_large
from reconciler.clients.http.rate_limits import CONNECTIONS, RateLimiter
from reconciler.config.credentials import Credentials
from reconciler.config.redaction import redact
from reconciler.config.settings import Endpoint
from reconciler.model.address import is_loopback
from reconciler.model.read import Fault, Unknown

log = logging.getLogger(__name__)

TIMEOUT = 10.0  # Longer than the 7 s for which a leaderless Consul holds a request, so that its own error arrives.
_CONNECT_TIMEOUT = 3.0
_DEMOTION_TIME = 5.0  # For this long, an address that failed is tried last.
_TRIES_WHEN_LIMITED = 8
_OUTAGES = ("no cluster leader", "no known consul servers", "no servers", "no path to", "rpc error", "eof", "rpc call")
_LEADER_TROUBLE = ("raft leader not found", "not ready to serve consistent reads", "leadership lost", "not the leader")
# aiohttp sends a PUT again when its connection drops. Only these may be: another could make a second token or session.
_REPEATABLE_PUTS = ("/v1/agent/", "/v1/kv/", "/v1/txn", "/v1/session/renew/", "/v1/session/destroy/")
_NOMAD_STATE = ("/v1/allocation", "/v1/job", "/v1/node", "/v1/service", "/v1/var")

LEADER_PATH = "/v1/status/leader"

Query = Mapping[str, str | int | tuple[str, ...]]
Receive = Callable[[bytes], None]


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def text(self) -> str:
        """The start of the body on one line, fit for a message."""
        return " ".join(redact(self.body[:8192].decode(errors="replace")).split())[:300]

    @property
    def rate_limited(self) -> bool:
        """Refused before it was carried out. Consul's leader says 503, since no other server could take a write."""
        return self.status == 429 or (self.status == 503 and "rate limit exceeded" in self.text)

    @property
    def outage(self) -> bool:
        """The agent, or a proxy before it, cannot reach the servers."""
        if self.body in (b'""', b'""\n'):  # What LEADER_PATH gives on a server that knows no leader.
            return True
        if self.status != 500:
            return self.status in {429, 502, 503, 504}
        text = self.text.lower()
        if any(words in text for words in _LEADER_TROUBLE):
            return True
        refusal = any(word in text for word in ("unknown", "not found", "denied", "token expired", "is terminal"))
        return not refusal and any(words in text for words in _OUTAGES)


class _Request(NamedTuple):
    method: str
    target: str  # The path with its query.
    data: bytes | None
    timeout: float
    receive: Receive | None
    limit: int
    headers: Mapping[str, str]


async def _send_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Turns the errors after which aiohttp would send the request again into one after which it does not."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError from error


def _is_blank(answer: Response) -> bool:
    """A Nomad client that is stopping drops its call to the servers, and answers with an empty list or "not found"."""
    headers = answer.headers
    from_no_server = headers.get("X-Nomad-Index") == "0" and headers.get("X-Nomad-KnownLeader") != "true"
    return from_no_server and answer.status in {200, 204, 404}


async def _stream(response: aiohttp.ClientResponse, receive: Receive) -> bytes:
    try:
        with suppress(aiohttp.ClientError):  # The caller must learn of the break, so no other address takes over.
            async for chunk in response.content.iter_any():
                receive(chunk)
    finally:
        # Nomad does not answer TLS's goodbye on a stream. Waiting for it would hold 300 kB and a connection for 30 s.
        if response.connection and response.connection.transport:
            response.connection.transport.abort()
    return b""


class _Route:
    """One address of the agent, with its connections."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.socket, self.base = endpoint.socket, endpoint.origin
        self.local = is_loopback(URL(self.base).host or "")
        self.failed_at = -math.inf
        self._session: aiohttp.ClientSession | None = None
        self._context: ssl.SSLContext | None = None

    async def session(self, context: ssl.SSLContext | None) -> aiohttp.ClientSession:
        if self._session and context is not self._context:
            await self.close()  # Connections made with the old certificate would add to the budget.
        if self._session is None:
            self._context = context
            self._session = aiohttp.ClientSession(
                connector=aiohttp.UnixConnector(self.socket)
                if self.socket
                else aiohttp.TCPConnector(ssl=context or False),
                # Compression would cost an agent on the same host more than it saves.
                headers={"User-Agent": f"consul-reconciler/{__version__}"}
                | ({"Accept-Encoding": "identity"} if self.local else {}),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()


class Transport:
    def __init__(self, source: str, endpoints: Sequence[Endpoint], credentials: Credentials, rate: float = 0) -> None:
        self.source = source
        self.credentials = credentials
        self.deadline = math.inf  # Of the whole command, on the monotonic clock.
        self.down_at = -math.inf  # When no address last had an agent with a leader.
        self.headers: dict[str, str] = {}  # Sent with every request, unless empty.
        self.logs_paths = True  # False once a template has made a query that may hold a secret.
        self.endpoints = tuple(endpoints)
        self._routes = [_Route(endpoint) for endpoint in endpoints]
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._rate_limiter = RateLimiter(rate)
        self._bodies = BodyReader()
        self._token_header = f"X-{source.capitalize()}-Token"

    @property
    def local(self) -> bool:
        return self._routes[0].local

    @property
    def urls(self) -> list[str]:
        return [endpoint.url for endpoint in self.endpoints]

    def failed_since(self, moment: float) -> list[str]:
        """The configured addresses that have failed since then."""
        return [route.endpoint.url for route in self._routes[: len(self.endpoints)] if route.failed_at >= moment]

    async def fall_back_on(self, endpoints: Sequence[Endpoint]) -> None:
        """Addresses to try after the configured ones, in place of those given before."""
        old = {route.endpoint: route for route in self._routes}
        self._routes = [old.pop(e) if e in old else _Route(e) for e in dict.fromkeys((*self.endpoints, *endpoints))]
        for route in old.values():
            await route.close()

    async def request(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: object = None,
        timeout: float = TIMEOUT,
        receive: Receive | None = None,
        *,
        limit: int = MAX_BODY,
        headers: Mapping[str, str] | None = None,
    ) -> Response | Unknown:
        """`path` is already percent-encoded, and is sent as it is. `receive` is given a 200's body as it arrives.

        `headers` replace the usual ones, such as the token's. An empty one is left out.
        """
        target = f"{path}?{urlencode(query, doseq=True, quote_via=quote)}" if query else path
        data = None if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        request = _Request(method, target, data, timeout, receive, limit, headers or {})
        token = self.credentials.token()
        if isinstance(token, Unknown):
            return token
        for _ in range(_TRIES_WHEN_LIMITED):
            await self._rate_limiter.wait_for_turn()
            async with self._connections:
                answer = await self._any_route(request, token.value)
            if isinstance(answer, Unknown):
                break
            if answer.rate_limited:
                self._rate_limiter.slow_down()
                continue
            self._rate_limiter.speed_up()
            newer = self.credentials.token(afresh=True) if answer.status == 403 else token
            if isinstance(newer, Unknown) or newer == token:
                break
            token = newer
        return answer

    async def close(self) -> None:
        for route in self._routes:
            await route.close()

    async def _any_route(self, request: _Request, token: str) -> Response | Unknown:
        failures: list[Response | Unknown] = []
        # The leader's probe keeps the configured order, so that an address stays last for as long as it fails.
        recently = math.inf if request.target.startswith(LEADER_PATH) else time.monotonic() - _DEMOTION_TIME
        for route in sorted(self._routes, key=lambda route: route.failed_at > recently):
            answer, sent = await self._send(route, request, token)
            if isinstance(answer, Response) and not answer.outage:
                return answer
            route.failed_at = time.monotonic()
            failures.append(answer)
            if sent and request.method != "GET":
                return answer  # It may have been carried out.
        # Any other failure says more than an address that is simply down.
        worst = min(failures, key=lambda failure: isinstance(failure, Unknown) and failure.fault is Fault.UNREACHABLE)
        elsewhere = isinstance(worst, Response) and (worst.rate_limited or "no path to" in worst.text.lower())
        if worst.fault is Fault.UNREACHABLE if isinstance(worst, Unknown) else not elsewhere:
            self.down_at = time.monotonic()
        return worst

    async def _send(self, route: _Route, request: _Request, token: str) -> tuple[Response | Unknown, bool]:
        method, target, data, timeout, receive, limit, own_headers = request
        # One agent that hangs must leave time for the work that does not need it.
        timeout = min(timeout, (self.deadline - time.monotonic()) / 2)
        if timeout < 0.01:
            cause = f"the deadline passed while waiting for {self.source.capitalize()}"
            return Unknown(Fault.UNREACHABLE, cause, "check the agent, or raise --deadline", self.source), False
        tls = self.credentials.tls() if route.base.startswith("https:") else None
        if isinstance(tls, Unknown):
            return tls, False
        headers = {**self.headers, self._token_header: token, "Authorization": self.credentials.authorization}
        headers |= own_headers
        headers["Accept-Encoding"] = "identity" if receive else ""  # Compression would hold events back.
        session = await route.session(tls.value if tls else None)
        try:
            async with (
                asyncio.timeout(timeout),
                session.request(
                    method,
                    URL(route.base + target, encoded=True),
                    data=data,
                    headers={name: value for name, value in headers.items() if value},
                    server_hostname=(route.endpoint.tls_server_name or None) if tls else None,
                    allow_redirects=False,  # Consul redirects to a cleaned path, which may name another service.
                    middlewares=(_send_once,) if method == "PUT" and not target.startswith(_REPEATABLE_PUTS) else (),
                ) as response,
            ):
                streamed = _stream(response, receive) if receive and response.ok else None
                body = await (streamed or self._bodies.read(response, limit))
        except (aiohttp.ClientError, OSError) as error:
            unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            return connection_failure(self.source, route.endpoint.url, error), not unsent
        if body is None:
            return too_large(self.source, route.endpoint.url, limit), True
        answer = Response(response.status, response.headers, body)
        path = target if self.logs_paths else "[redacted]"
        log.debug("request", extra={"to": self.source, "method": method, "path": path, "status": answer.status})
        if method != "POST" and target.startswith(_NOMAD_STATE) and _is_blank(answer):
            return Unknown(Fault.UNREACHABLE, "the Nomad agent is stopping", "wait until it is back", self.source), True
        return answer, True
