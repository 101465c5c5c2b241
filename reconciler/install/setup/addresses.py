"""The agents' addresses for the configuration. The shell's may be any agent's, but node scope needs this host's."""

from collections.abc import Sequence
from typing import TypeVar

from yarl import URL

from reconciler.clients.consul import Consul
from reconciler.clients.diagnosis import nomad_agent, separate_client
from reconciler.clients.host_acls import OperatorTokenError
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_client import certified_name
from reconciler.config.settings import Endpoint
from reconciler.host.ports import own_addresses
from reconciler.install.units import CONFIG
from reconciler.model.errors import ReconcilerError
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown, require
from reconciler.sweep.observe.own_client import OwnClient
from reconciler.sweep.observe.own_region import ServerAddresses, reached_only_through
from reconciler.sweep.observe.this_host import agent_runs_here

T = TypeVar("T")
_TOKENS = 'to create tokens, setup needs a Consul token with acl = "write" and a Nomad management token'


def require_access(read: FoundOrUnknown[T]) -> T:
    """A read that is denied names only the rule that it needs, and `setup` needs more."""
    if isinstance(read, Unknown) and read.fault is Fault.DENIED:
        raise OperatorTokenError(f"{read}\n{_TOKENS}")
    return require(read)


async def require_local_agent(consul: Consul) -> None:
    """With another host's agent, node scope would see none of that host's tasks."""
    [endpoint] = consul.transport.endpoints
    agent = require_access(await consul.agent())
    here, host = agent_runs_here(consul, agent), URL(endpoint.origin).host or ""
    if isinstance(here, Unknown) and here.fault is not Fault.DENIED:
        raise ReconcilerError(str(here))
    # A name is refused even if it leads here today: it may be a load balancer's.
    if isinstance(here, Unknown) or not require(own_addresses([host])):
        raise ReconcilerError(
            f"node scope needs this host's Consul agent, and {endpoint.url} (node {agent.config.node_name} at "
            f"{agent.member.addr}) may be another's; set CONSUL_HTTP_ADDR to the local agent's IP address, or use "
            f"--scope cluster. If it is this host's agent, set consul.address and scope in {CONFIG}"
        )


async def client_and_servers(consul: Consul | None, nomad: Nomad) -> Sequence[Endpoint]:
    """This host's Nomad client, then the shell's address if that is another, or else the region's servers."""
    node = await OwnClient(consul, nomad).running()
    if isinstance(node, Unknown) and node.fault is Fault.LOCAL:
        fix = "start it, or check that CONSUL_HTTP_ADDR is the agent that it uses, or use --scope cluster"
        raise ReconcilerError(f"{node.cause}; {fix}, or set nomad.addresses in {CONFIG}")
    client, region = require_access(node), require_access(await nomad.region()).name

    def at(url: str, name: str) -> Endpoint:
        return Endpoint(url=url, tls_server_name=name if client.tls_enabled else "")

    given = nomad.transport.endpoints
    own = at(f"{'https' if client.tls_enabled else 'http'}://{client.http_addr}", await certified_name(nomad, client))
    if reached_only_through(nomad, client):
        first = given[0]
    elif isinstance(agent := await nomad_agent(nomad), Found) and agent.value.node_id == client.id:
        first = own  # The shell has a name, which may lead to other agents too.
    else:
        return [own, *given]
    async with separate_client(nomad, [first], nomad.transport.credentials) as local:
        servers = await ServerAddresses(consul, local).learn(client, ()) if consul else ()
    return [first, *(at(url, f"server.{region}.nomad") for url in servers if url != own.url)]
