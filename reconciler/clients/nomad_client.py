"""Asks a Nomad client at its own address, with no token. A server's 404 would say nothing about the client."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from reconciler.clients.api import Api, segment
from reconciler.clients.http.rate_limits import K, R, for_each
from reconciler.clients.http.transport import Response, Transport
from reconciler.clients.nomad import Nomad
from reconciler.config.settings import Endpoint
from reconciler.model.allocation import NomadNode
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

_TIMEOUT = 2.0  # A client that hangs must not hold up the removals that do not need it.
_HEALTH = "/v1/agent/health"
_PEERS = "/v1/status/peers"  # It needs no token, and a client passes it on to its servers.
# By node ID, the role that its certificate last named. A wrong guess puts an error in Nomad's log.
_roles: dict[str, str] = {}


async def for_each_client(keys: Iterable[K], ask: Callable[[K], Awaitable[R]]) -> dict[K, R]:
    """Unlike `for_each`, asks them all: clients that hang or are down say nothing about the others."""
    answers: dict[K, R] = {}

    async def keep_answer(key: K) -> None:
        answers[key] = await ask(key)

    await for_each(keys, keep_answer)
    return answers


async def ask_client(
    nomad: Nomad, node: NomadNode, allocations: Collection[str], *, in_region: bool = True
) -> FoundOrUnknown[Mapping[str, FoundOrUnknown[bool]]]:
    """Whether it has each of these allocations, which its servers do not know. Unknown if no client answers there."""
    if unusable := _unusable(node):
        return unusable
    async with _connected(nomad, node, _HEALTH, nomad.always if in_region else {}) as (client, answer):
        health = client.decode(answer, _HEALTH, dict[str, Any], "")
        if isinstance(health, Unknown) and health.fault is Fault.TLS:
            names = " or ".join(_name(nomad, role) for role in ("client", "server"))
            fix = f"its certificate must name {names}, and share a CA with nomad.ca_file and nomad.cert_file"
            return replace(_unanswered(node, health.cause), fix=fix)
        if isinstance(health, Unknown) or "client" not in health.value:
            return _unanswered(node, health.cause if isinstance(health, Unknown) else "that agent is not a client")
        answers: dict[str, FoundOrUnknown[bool]] = {}
        for allocation in allocations:
            failed = [a for a in answers.values() if isinstance(a, Unknown) and a.fault is Fault.UNREACHABLE]
            answers[allocation] = failed[0] if failed else await _has(client, node, allocation)
        return Found(answers)


async def certified_name(nomad: Nomad, node: NomadNode) -> str:
    """The name in the client's certificate, or the usual one if it does not answer."""
    await ask_client(nomad, node, ())
    return _name(nomad, _roles.get(node.id, "client"))


async def is_another_clusters(nomad: Nomad, node: NomadNode) -> bool | Unknown:
    """Whether the agent at that address has other servers than this region's, or does not share its TLS.

    Unknown if this region's servers could not be read.
    """
    if _unusable(node):
        return False
    async with _connected(nomad, node, _PEERS, {}) as (client, answer):
        theirs = client.decode(answer, _PEERS, list[str], "")
    if isinstance(answer, Unknown):
        return answer.fault is Fault.TLS
    if answer.status == 400 and "HTTPS server" in answer.text:
        return True
    # A client that is cut off from its servers cannot name them.
    if isinstance(theirs, Unknown) or not theirs.value:
        return False
    if isinstance(ours := await nomad.get(_PEERS, list[str], needs=""), Unknown):
        return ours
    return bool(ours.value) and set(theirs.value).isdisjoint(ours.value)


def _url(node: NomadNode) -> str:
    return f"{'https' if node.tls_enabled else 'http'}://{node.http_addr}"


def _name(nomad: Nomad, role: str) -> str:
    return f"{role}.{nomad.pinned}.nomad"


def _unusable(node: NomadNode) -> Unknown | None:
    try:
        Endpoint(url=_url(node))
    except ValueError:
        return Unknown(Fault.BAD_ANSWER, f"the Nomad client {node.name} has no usable address", source="nomad")
    return None


@asynccontextmanager
async def _connected(
    nomad: Nomad, node: NomadNode, path: str, query: dict[str, str]
) -> AsyncIterator[tuple[Api, Response | Unknown]]:
    """Gives the client and its answer to `path`. One that is a server too may have only a server's name."""
    roles = ("server", "client") if _roles.get(node.id) == "server" else ("client", "server")
    for role in roles:
        endpoint = Endpoint(url=_url(node), tls_server_name=_name(nomad, role))
        client = Api(Transport("nomad", [endpoint], nomad.transport.credentials.anonymous))
        client.transport.deadline, client.always = nomad.transport.deadline, query
        try:
            answer = await client.send("GET", path, timeout=_TIMEOUT)
            if isinstance(answer, Response) and role != roles[0]:
                _roles[node.id] = role
            if isinstance(answer, Response) or answer.fault is not Fault.TLS or role == roles[-1]:
                yield client, answer
                return
        finally:
            await client.transport.close()


async def _has(client: Api, node: NomadNode, allocation: str) -> FoundOrUnknown[bool]:
    # The client looks for the allocation before it looks at the token, and asks its servers only if it lacks it.
    answer = await client.send("GET", f"/v1/client/allocation/{segment(allocation)}/stats", timeout=_TIMEOUT)
    if not isinstance(answer, Response):
        return _unanswered(node, answer.cause)
    if answer.status == 404 and "Unknown allocation" in answer.text:  # A proxy's 404 lacks these words.
        return Found(False)
    if answer.status == 200 or (answer.status == 403 and "Permission denied" in answer.text):
        return Found(True)
    return _unanswered(node, f"{answer.status} {answer.text}", Fault.BAD_ANSWER)


def _unanswered(node: NomadNode, why: str, fault: Fault = Fault.UNREACHABLE) -> Unknown:
    cause = f"the Nomad client {node.name} could not be asked ({why})"
    return Unknown(fault, cause, f"let the reconciler reach {node.http_addr}", "nomad")
