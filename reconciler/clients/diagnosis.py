"""What the agents say of themselves and of a token. No model here has a field for the secret that `self` returns."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Annotated, TypeVar

from pydantic import Field

from reconciler.clients.api import Api, acls_are_off, segment
from reconciler.clients.consul import AGENT_READ, Consul
from reconciler.clients.consul_self import ConsulAgent
from reconciler.clients.http.transport import Response, Transport
from reconciler.clients.nomad import Nomad
from reconciler.config.credentials import Credentials
from reconciler.config.settings import Endpoint
from reconciler.model.payload import Map, Payload, Slice
from reconciler.model.read import Absent, Found, FoundOrUnknown, Read, Unknown

A = TypeVar("A", bound=Api)
T = TypeVar("T")
NOMAD_AGENT_READ = 'agent { policy = "read" }'
# A path that only Consul serves, and one that only Nomad serves. Neither needs an ACL rule.
OWN_PATH = {"consul": "/v1/catalog/datacenters", "nomad": "/v1/regions"}


class OwnToken(Payload):
    accessor_id: str
    expiration_time: datetime | None = None


class _Role(Payload):
    id: str


class NomadToken(OwnToken):
    type: str = ""
    policies: Slice[str] = ()
    roles: Slice[_Role] = ()


class _Named(Payload):
    name: str


class _RolePolicies(Payload):
    policies: Slice[_Named] = ()


class Grant(Payload):
    policy: str = ""


class NamespaceGrant(Payload):
    name: str
    capabilities: Slice[str] = ()  # Includes those that `policy` implies.


class Rules(Payload):
    node: Grant | None = None
    namespaces: Slice[NamespaceGrant] = ()


class _Policy(Payload):
    rules: Annotated[Rules, Field(alias="RulesJSON")]


class ConsulLimits(Payload):
    """Consul does not promise that `DebugConfig` keeps its shape."""

    http_max_conns_per_client: int | None = None
    http_addrs: Slice[str] = ()
    https_addrs: Annotated[Slice[str], Field(alias="HTTPSAddrs")] = ()


class ConsulAgentWithLimits(ConsulAgent):
    debug_config: ConsulLimits = Field(default_factory=ConsulLimits)


class DrainOnShutdown(Payload):
    deadline: str | None = None
    force: bool | None = None


class _ClientConfig(Payload):
    enabled: bool = False
    alloc_dir: str = ""
    drain: DrainOnShutdown | None = None


class NomadAgentConfig(Payload):
    client: _ClientConfig | None = None
    data_dir: str = ""
    leave_on_int: bool = False
    leave_on_term: bool = False


class NomadAgent(Payload):
    config: Annotated[NomadAgentConfig, Field(alias="config")]
    stats: Annotated[Map[Map[str]], Field(alias="stats")] = Field(default_factory=dict)

    @property
    def node_id(self) -> str:
        return self.stats.get("client", {}).get("node_id", "")


@asynccontextmanager
async def separate_client(shared: A, endpoints: Sequence[Endpoint], credentials: Credentials) -> AsyncIterator[A]:
    """A client like `shared`, for trying other addresses or another token."""
    api = type(shared)(Transport(shared.source, endpoints, credentials))
    api.transport.deadline, api.always = shared.transport.deadline, shared.always
    try:
        yield api
    finally:
        await api.transport.close()


async def consul_agent(consul: Consul) -> FoundOrUnknown[ConsulAgentWithLimits]:
    return await consul.get("/v1/agent/self", ConsulAgentWithLimits, needs=AGENT_READ)


async def nomad_agent(nomad: Nomad) -> FoundOrUnknown[NomadAgent]:
    return await nomad.get("/v1/agent/self", NomadAgent, needs=NOMAD_AGENT_READ)


async def own_token(api: Api, shape: type[T]) -> Read[T]:
    """Absent with ACLs off."""
    path = "/v1/acl/token/self"
    answer = await api.send("GET", path)
    if acls_are_off(answer):
        return Absent()
    # From 1.10.1, Nomad with ACLs off returns a placeholder token.
    known = api.decode(answer, path, OwnToken, "")
    off = isinstance(known, Found) and known.value.accessor_id == "acls-disabled"
    return Absent() if off else api.decode(answer, path, shape, "")


async def nomad_rules(nomad: Nomad, token: NomadToken) -> FoundOrUnknown[list[Rules]]:
    """A token may read its own roles and policies. One that does not exist grants nothing."""

    def absent(answer: Response) -> bool:
        return "not found" in answer.text

    names = list(token.policies)
    for role in token.roles:
        held = await nomad.find(f"/v1/acl/role/{segment(role.id)}", _RolePolicies, needs="", absent=absent)
        if isinstance(held, Unknown):
            return held
        if isinstance(held, Found):
            names += [policy.name for policy in held.value.policies]
    rules = []
    for name in dict.fromkeys(names):
        policy = await nomad.find(f"/v1/acl/policy/{segment(name)}", _Policy, needs="", absent=absent)
        if isinstance(policy, Unknown):
            return policy
        if isinstance(policy, Found):
            rules.append(policy.value.rules)
    return Found(rules)
