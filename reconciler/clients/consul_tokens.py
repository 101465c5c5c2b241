"""Lists and deletes the Consul tokens that were made for Nomad's workloads."""

import re
from collections.abc import Iterable
from typing import cast

from reconciler.clients.api import acls_are_off, segment
from reconciler.clients.consul import ACL_WRITE, FROM_THE_LEADER, Consul
from reconciler.clients.http.transport import Response
from reconciler.model.observation import IdentityToken, LoginToken, WorkloadTokens
from reconciler.model.payload import Payload, Slice
from reconciler.model.read import Found, FoundOrUnknown, Unknown
from reconciler.plan.result import Removal

_DESCRIPTION = re.compile(r"_nomad_si \[([^\]]+)\] \[([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\] \[.*\]")
_LOGIN = re.compile(
    r'token created via login: \{"node_id":"([0-9a-f-]{36})","requested_by":"nomad_(?:service|task)_(.*)"\}'
)


class _ServiceIdentity(Payload):
    service_name: str


class ListedToken(Payload):
    """A token in Consul's list. Newer versions list the secret too, which is not read."""

    accessor_id: str
    description: str = ""
    auth_method: str = ""
    service_identities: Slice[_ServiceIdentity] = ()
    policies: Slice[object] = ()
    roles: Slice[object] = ()


_TOKENS_OR_NULL = cast(type[list[ListedToken] | None], list[ListedToken] | None)


async def list_workload_tokens(consul: Consul, **query: str) -> FoundOrUnknown[WorkloadTokens]:
    path = "/v1/acl/tokens"
    answer = await consul.send("GET", path, FROM_THE_LEADER | query, timeout=30)
    if acls_are_off(answer):
        return Found(WorkloadTokens())
    if isinstance(read := consul.decode(answer, path, _TOKENS_OR_NULL, ACL_WRITE), Unknown):
        return read
    return Found(WorkloadTokens(_identities(read.value or []), logins=_logins(read.value or [])), read.index)


async def delete_token(consul: Consul, removal: Removal) -> Unknown | None:
    answer = await consul.send("DELETE", path := f"/v1/acl/token/{segment(removal.finding.id)}")
    if isinstance(answer, Response) and answer.status in {200, 404}:  # Nomad may have got there first.
        return None
    return consul.failure(answer, path, ACL_WRITE)


def _identities(tokens: Iterable[ListedToken]) -> tuple[IdentityToken, ...]:
    """Returns the tokens that are exactly as Nomad makes them. A copy that someone has extended has another use."""
    return tuple(
        IdentityToken(token.accessor_id, token.service_identities[0].service_name, match[1], match[2])
        for token in tokens
        if len(token.service_identities) == 1 and not (token.auth_method or token.policies or token.roles)
        if (match := _DESCRIPTION.fullmatch(token.description))
    )


def _logins(tokens: Iterable[ListedToken]) -> tuple[LoginToken, ...]:
    """Returns those that name their node, as they do from Nomad 2.0.5. Nothing shows whose an older one is."""
    matches = ((token, _LOGIN.fullmatch(token.description)) for token in tokens if token.auth_method)
    return tuple(LoginToken(token.accessor_id, match[2], match[1]) for token, match in matches if match)
