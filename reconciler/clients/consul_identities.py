"""The part of Consul's ACL API that the tokens of declared services use."""

from pydantic import SecretStr

from reconciler.clients.api import acls_are_off, segment
from reconciler.clients.consul import ACL_WRITE, FROM_THE_LEADER, Consul
from reconciler.clients.http.transport import Response
from reconciler.config.redaction import register_secret
from reconciler.model.payload import Payload, Slice
from reconciler.model.read import Absent, Found, FoundOrUnknown, Read, Unknown


class ServiceIdentity(Payload):
    service_name: str


class ServiceToken(Payload):
    accessor_id: str
    secret_id: SecretStr = SecretStr("")
    description: str = ""
    service_identities: Slice[ServiceIdentity] = ()
    node_identities: Slice[object] = ()
    policies: Slice[object] = ()
    templated_policies: Slice[object] = ()
    roles: Slice[object] = ()

    def is_only(self, service: str) -> bool:
        more = self.node_identities or self.policies or self.templated_policies or self.roles
        return not more and [identity.service_name for identity in self.service_identities] == [service]


async def list_tokens(consul: Consul) -> Read[list[ServiceToken]]:
    """Absent when ACLs are off."""
    answer = await consul.send("GET", path := "/v1/acl/tokens", FROM_THE_LEADER)
    return Absent() if acls_are_off(answer) else consul.decode(answer, path, list[ServiceToken], ACL_WRITE)


async def read_secret(consul: Consul, token: ServiceToken) -> FoundOrUnknown[str]:
    path = f"/v1/acl/token/{segment(token.accessor_id)}"
    return _secret(consul, await consul.get(path, ServiceToken, needs=ACL_WRITE))


async def create_token(consul: Consul, description: str, service: str) -> FoundOrUnknown[str]:
    body = {"Description": description, "ServiceIdentities": [{"ServiceName": service}], "Local": True}
    answer = await consul.send("PUT", path := "/v1/acl/token", body=body)
    return _secret(consul, consul.decode(answer, path, ServiceToken, ACL_WRITE))


async def revoke_token(consul: Consul, token: ServiceToken) -> FoundOrUnknown[None]:
    answer = await consul.send("DELETE", path := f"/v1/acl/token/{segment(token.accessor_id)}")
    # From 1.15, Consul answers 404 for a token that is gone, as it is when the request was sent twice.
    gone = isinstance(answer, Response) and (answer.status == 200 or (answer.status == 404 and "token" in answer.text))
    return Found(None) if gone else consul.failure(answer, path, ACL_WRITE)


def _secret(consul: Consul, read: FoundOrUnknown[ServiceToken]) -> FoundOrUnknown[str]:
    if isinstance(read, Unknown):
        return read
    secret = read.value.secret_id.get_secret_value()
    return consul.denied(ACL_WRITE) if secret in {"", "<hidden>"} else Found(register_secret(secret))
