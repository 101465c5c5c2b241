"""Looks for Nomad's entries outside Consul's default namespace. They are named in a warning, and never judged."""

from reconciler.clients.consul import Consul, ConsulAgent, node_services_path
from reconciler.model.entry import Owner, owner_of
from reconciler.model.other_namespaces import DEFAULT, OtherNamespaces, with_namespace_limit
from reconciler.model.payload import Payload, Slice
from reconciler.model.policy import Scope
from reconciler.model.read import Unknown
from reconciler.model.report import Report

_READ_ALL = 'namespace_prefix "" { node_prefix "" { policy = "read" } service_prefix "" { policy = "read" } }'


class _Service(Payload):
    id: str
    namespace: str = ""


class _NodeServices(Payload):
    services: Slice[_Service] = ()


async def note_other_namespaces(consul: Consul, agent: ConsulAgent, report: Report) -> Report:
    return with_namespace_limit(report, await _read(consul, agent, report.scope))


async def _read(consul: Consul, agent: ConsulAgent, scope: Scope) -> OtherNamespaces:
    # Only Consul Enterprise has namespaces. The others answer 400 to `ns`.
    if not agent.config.enterprise:
        return OtherNamespaces()
    if scope is Scope.CLUSTER:  # No request lists the services of every namespace on every node.
        return OtherNamespaces(unseen="this is Consul Enterprise, and cluster scope does not look for others")
    path = node_services_path(agent.config.node_name)
    read = await consul.get(path, _NodeServices, needs=_READ_ALL, query={"ns": "*"})
    if isinstance(read, Unknown):
        return OtherNamespaces(unseen=f"the others could not be read ({read})")
    nomads = (s for s in read.value.services if owner_of(s.id)[0] in {Owner.ALLOCATION, Owner.NOMAD_AGENT})
    hidden = f"the token cannot see this node's entries in every namespace (that takes {_READ_ALL})"
    return OtherNamespaces({s.id: s.namespace for s in nomads if s.namespace not in DEFAULT}, hidden * read.filtered)
