"""The part of Consul's ACL API that the tokens of declared services use."""

from pydantic import SecretStr

from reconciler.clients.api import acls_are_off, segment
from reconciler.clients.consul import ACL_WRITE, FROM_THE_LEADER, Consul
from reconciler.clients.consul_tokens import ListedToken
from reconciler.clients.http.transport import Response
from reconciler.config.redaction import register_secret
from reconciler.model.payload import Slice
from reconciler.model.read import Absent, Found, FoundOrUnknown, Read, Unknown


class ServiceToken(ListedToken):
    secret_id: SecretStr = SecretStr("")
    node_identities: Slice[object] = ()
    templated_policies: Slice[object] = ()

    def is_only(self, service: str) -> bool:
        more = self.node_identities or self.policies or self.templated_policies or self.roles
        return not more and [identity.service_name for identity in self.service_identities] == [service]


async def list_tokens(consul: Consul) -> Read[list[ServiceToken]]:
    """Absent when ACLs are off."""
    path = "/v1/acl/tokens"
    answer = await consul.send("GET", path, FROM_THE_LEADER)
    return Absent() if acls_are_off(answer) else consul.decode(answer, path, list[ServiceToken], ACL_WRITE)


async def read_secret(consul: Consul, token: ServiceToken) -> FoundOrUnknown[str]:
    path = f"/v1/acl/token/{segment(token.accessor_id)}"
    return _secret(consul, await consul.get(path, ServiceToken, needs=ACL_WRITE))


async def create_token(consul: Consul, description: str, service: str) -> FoundOrUnknown[str]:
    body = {"Description": description, "ServiceIdentities": [{"ServiceName": service}], "Local": True}
    path = "/v1/acl/token"
    answer = await consul.send("PUT", path, body=body)
    return _secret(consul, consul.decode(answer, path, ServiceToken, ACL_WRITE))


async def revoke_token(consul: Consul, token: ServiceToken) -> Unknown | None:
    path = f"/v1/acl/token/{segment(token.accessor_id)}"
    answer = await consul.send("DELETE", path)
    if isinstance(answer, Response) and answer.status == 200:
        return None
    # From 1.15, 404 is the answer for a token that is gone, and also when the caller's own token has expired.
    if isinstance(answer, Response) and answer.status == 404:
        if isinstance(listed := await list_tokens(consul), Unknown):
            return listed
        if isinstance(listed, Found) and all(each.accessor_id != token.accessor_id for each in listed.value):
            return None
    return consul.failure(answer, path, ACL_WRITE)


def _secret(consul: Consul, read: FoundOrUnknown[ServiceToken]) -> FoundOrUnknown[str]:
    if isinstance(read, Unknown):
        return read
    secret = read.value.secret_id.get_secret_value()
    return consul.denied(ACL_WRITE) if secret in {"", "<hidden>"} else Found(register_secret(secret))
