"""Asks a Nomad client at its own address, with no token. A server's 404 would say nothing about the client."""

from collections.abc import Collection, Mapping
from typing import Any

from reconciler.clients.api import Api, segment
from reconciler.clients.http.transport import Response, Transport
from reconciler.clients.nomad import Nomad
from reconciler.config.settings import Endpoint
from reconciler.model.allocation import NomadNode
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

_TIMEOUT = 2.0  # A client that hangs must not hold up the removals that do not need it.
_HEALTH = "/v1/agent/health"
_PEERS = "/v1/status/peers"  # It needs no token, and a client passes it on to its servers.


async def ask_client(
    nomad: Nomad, node: NomadNode, allocations: Collection[str], *, in_region: bool = True
) -> FoundOrUnknown[Mapping[str, FoundOrUnknown[bool]]]:
    """Whether it has each of these allocations, which its servers do not know. Unknown if no client answers there."""
    if isinstance(client := _connect(nomad, node), Unknown):
        return client
    client.always = nomad.always if in_region else {}
    try:
        health = client.decode(await client.send("GET", _HEALTH, timeout=_TIMEOUT), _HEALTH, dict[str, Any], "")
        if isinstance(health, Unknown) or "client" not in health.value:
            return _unanswered(node, health.cause if isinstance(health, Unknown) else "that agent is not a client")
        answers: dict[str, FoundOrUnknown[bool]] = {}
        for allocation in allocations:
            failed = [a for a in answers.values() if isinstance(a, Unknown) and a.fault is Fault.UNREACHABLE]
            answers[allocation] = failed[0] if failed else await _has(client, node, allocation)
        return Found(answers)
    finally:
        await client.transport.close()


async def is_another_clusters(nomad: Nomad, node: NomadNode) -> bool | Unknown:
    """Whether the agent at that address has other servers than this region's, or does not share its TLS.

    Unknown if this region's servers could not be read.
    """
    if isinstance(client := _connect(nomad, node), Unknown):
        return False
    try:
        answer = await client.send("GET", _PEERS, timeout=_TIMEOUT)
    finally:
        await client.transport.close()
    if isinstance(answer, Unknown):
        return answer.fault is Fault.TLS
    if answer.status == 400 and "HTTPS server" in answer.text:
        return True
    # A client that is cut off from its servers cannot name them.
    if isinstance(theirs := client.decode(answer, _PEERS, list[str], ""), Unknown) or not theirs.value:
        return False
    if isinstance(ours := await nomad.get(_PEERS, list[str], needs=""), Unknown):
        return ours
    return bool(ours.value) and set(theirs.value).isdisjoint(ours.value)


def _connect(nomad: Nomad, node: NomadNode) -> Api | Unknown:
    try:
        url = f"{'https' if node.tls_enabled else 'http'}://{node.http_addr}"
        endpoint = Endpoint(url=url, tls_server_name=f"client.{nomad.pinned}.nomad")
    except ValueError:
        return Unknown(Fault.BAD_ANSWER, f"the Nomad client {node.name} has no usable address", source="nomad")
    client = Api(Transport("nomad", [endpoint], nomad.transport.credentials.anonymous))
    client.transport.deadline = nomad.transport.deadline
    return client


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
