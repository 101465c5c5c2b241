"""Typed calls on the transport. Any unexpected answer becomes an Unknown, with its cause and fix."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar
from urllib.parse import quote

from reconciler.clients.http.bodies import MAX_BODY
from reconciler.clients.http.transport import LEADER_PATH, TIMEOUT, Query, Response, Transport
from reconciler.clients.starting import StartGate
from reconciler.model.payload import decoder
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Read, Unknown

T = TypeVar("T")
_INDEX = re.compile("[0-9]{1,20}")  # 64 bits.
OR_INVALID = ", or is revoked or expired"  # Nomad says the same to such a token as to one that lacks a right.
_TOKEN = {"consul": "CONSUL_HTTP_TOKEN or consul.token_file", "nomad": "NOMAD_TOKEN or nomad.token_file"}


def segment(text: str) -> str:
    """Escapes a user's text for use as one segment of a path."""
    return quote(text, safe="", errors="replace")


def quoted(text: str) -> str:
    """Quotes a user's text for use in an ACL rule or a `filter` expression."""
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text) + '"'


def acls_are_off(answer: Response | Unknown) -> bool:
    return isinstance(answer, Response) and answer.status in {400, 401} and "ACL support disabled" in answer.text


class Api:
    """`needs` is the ACL rule that a call takes, as the operator would paste it."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.source = transport.source
        self.name = transport.source.capitalize()
        self.always: dict[str, str] = {}  # Sent in every query.
        self._gate = StartGate(transport)
        self.headers: dict[str, str] = {}

    async def send(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: object = None,
        timeout: float = TIMEOUT,
        *,
        limit: int = MAX_BODY,
    ) -> Response | Unknown:
        query = {**self.always, **(query or {})}
        ask = partial(self.transport.request, method, path, query, body, timeout, limit=limit, headers=self.headers)
        answer = await (self._gate.read(ask) if method == "GET" and path != LEADER_PATH else ask())
        if isinstance(answer, Response) and not _INDEX.fullmatch(answer.headers.get(f"X-{self.name}-Index", "0")):
            return self.bad_answer(path, "an index that is not a number of at most 20 digits")
        return answer

    async def get(self, path: str, shape: type[T], *, needs: str, query: Query | None = None) -> FoundOrUnknown[T]:
        return self.decode(await self.send("GET", path, query), path, shape, needs)

    async def find(
        self, path: str, shape: type[T], *, needs: str, absent: Callable[[Response], bool], query: Query | None = None
    ) -> Read[T]:
        """`absent` tells the agent's own 404 from that of a proxy or a wrong path."""
        answer = await self.send("GET", path, query)
        if isinstance(answer, Response) and answer.status == 404 and absent(answer):
            return Absent(self.index(answer))
        return self.decode(answer, path, shape, needs)

    async def write(
        self, method: str, path: str, body: object = None, *, needs: str, query: Query | None = None
    ) -> Unknown | None:
        """Returns the failure, if any."""
        answer = await self.send(method, path, query, body)
        done = isinstance(answer, Response) and answer.status == 200
        return None if done else self.failure(answer, path, needs)

    def decode(self, answer: Response | Unknown, path: str, shape: type[T], needs: str) -> FoundOrUnknown[T]:
        if isinstance(answer, Unknown) or answer.status != 200:
            return self.failure(answer, path, needs)
        try:
            value: T = decoder(shape)(answer.body)  # type: ignore[arg-type]
        except (ValueError, RecursionError):  # Its text quotes the body, which may hold a token.
            return self.bad_answer(path, "a body that is not what its API sends")
        return Found(value, self.index(answer), answer.headers.get("X-Consul-Results-Filtered-By-ACLs") == "true")

    def index(self, answer: Response) -> int:
        text = answer.headers.get(f"X-{self.name}-Index", "")
        return int(text) if _INDEX.fullmatch(text) else 0

    def failure(self, answer: Response | Unknown, path: str, needs: str) -> Unknown:
        if isinstance(answer, Unknown):
            return answer
        text = answer.text
        if any(words in text for words in ("ACL not found", "ACL token not found", "ACL token expired")):
            return self.unknown_token()
        if answer.status in {403, 500} and "Permission denied" in text:
            return self.denied(needs)
        if answer.rate_limited:
            cause = f"{self.name} is limiting requests ({answer.status} {text})"
            return Unknown(Fault.UNREACHABLE, cause, "set rate_limit here, or raise its own limits", self.source)
        if answer.outage:
            cause = f"{self.name} cannot answer now ({answer.status} {text})"
            return Unknown(Fault.UNREACHABLE, cause, "check that its servers are up and have a leader", self.source)
        if "HTTP request to an HTTPS server" in text:
            return Unknown(Fault.TLS, f"{self.name} speaks TLS", "use https:// in its address", self.source)
        return self.bad_answer(path, f"{answer.status} {text}".strip())

    def unknown_token(self) -> Unknown:
        cause = f"{self.name} does not know the token: it is wrong, revoked or expired"
        where = self.transport.credentials.token_file or _TOKEN[self.source]
        return Unknown(Fault.TOKEN, cause, f"put a valid one in {where}", self.source)

    def denied(self, needs: str, what: str = "") -> Unknown:
        if self.transport.credentials.token() == Found(""):
            fix = f"set {_TOKEN[self.source]} to one with: {needs}"
            return Unknown(Fault.DENIED, f"{self.name} needs a token, and none is set", fix, self.source, needs)
        cause = f"the {self.name} token {what or 'is denied'}"
        if self.source == "nomad" and not what:
            cause += OR_INVALID
        return Unknown(Fault.DENIED, cause, f"add to its policy: {needs}", self.source, needs)

    def bad_answer(self, path: str, what: str) -> Unknown:
        fix = f"check that {' or '.join(self.transport.urls)} is {self.name}'s HTTP API, and any proxy before it"
        return Unknown(Fault.BAD_ANSWER, f"{self.name} answered {path} with {what}", fix, self.source)
