"""Which Nomad clients run on which Consul nodes."""

from collections.abc import Iterator, Sequence

from reconciler.clients.consul import AGENT_READ
from reconciler.doctor.check import CheckResult, fault, ok, warning
from reconciler.model.allocation import NomadNode
from reconciler.model.entry import CLIENT_PREFIX
from reconciler.model.plural import few_of
from reconciler.model.read import Found
from reconciler.plan.evidence import Evidence

OWN_TOKEN = "the Nomad client's own Consul token"
_WRONG_CLUSTER = "point NOMAD_ADDR or nomad.addresses at the Nomad cluster that runs there"


def check_links(nodes: Sequence[Evidence]) -> Iterator[CheckResult]:
    """Nomad's nodes must have been read, and all the entries of at least one of `nodes`."""
    whole = [evidence for evidence in nodes if evidence.node.whole]
    yield _this_host(whole[0]) if whole[0].local else _the_cluster(whole)
    if cut_off := [client.name for evidence in whole for client in cut_off_from_consul(evidence)]:
        detail = f"the Nomad client {few_of(cut_off)} cannot read its Consul agent, so it cannot register or deregister"
        yield fault("link", detail, f"make sure that {OWN_TOKEN} is valid and has {AGENT_READ}, and restart Nomad")

    clients = {evidence.node.name: _running_clients(evidence) for evidence in whole}
    shared = [f"{node} ({few_of(addresses)})" for node, addresses in clients.items() if len(addresses) > 1]
    if shared:
        detail = f"several Nomad clients share the Consul agent on {few_of(shared)}, and delete each other's services"
        yield fault("clients", detail, "give each Nomad client a Consul agent of its own")
    else:
        yield ok("clients", "no Consul agent has more than one Nomad client")


def cut_off_from_consul(evidence: Evidence) -> list[NomadNode]:
    """Nomad drops a node's Consul attributes when it cannot read the agent."""
    return [client for client in evidence.link.ready if not client.consul_node] if evidence.link else []


def _this_host(evidence: Evidence) -> CheckResult:
    name, link = evidence.node.name, evidence.link
    if link and link.ready:
        client = link.ready[0]
        return ok("link", f"the Consul node {name} is the Nomad node {client.name} ({client.id[:8]})")
    if link:
        return warning("link", f"no Nomad client on the Consul node {name} is ready", "start it, or check its log")
    detail = f"no client of this Nomad region runs on the Consul node {name}"
    if evidence.policy.own_all_nodes:
        return ok("link", f"{detail}, but own_all_nodes is set")
    if _has_nomad_entries(evidence):
        fix = f"{_WRONG_CLUSTER}; if this Consul serves one Nomad region only, set own_all_nodes = true"
        return fault("link", f"{detail}, so entries that Nomad does not know are held", fix)
    fix = f"if this host has none, pass --no-nomad; else check `consul` in Nomad's configuration, and {OWN_TOKEN}"
    return warning("link", detail, fix)


def _the_cluster(nodes: Sequence[Evidence]) -> CheckResult:
    linked = sum(evidence.linked for evidence in nodes)
    others = [evidence.node.name for evidence in nodes if not evidence.linked and _has_nomad_entries(evidence)]
    detail = f"{linked} of {len(nodes)} Consul nodes belong to this Nomad region"
    if not others:
        return ok("link", detail)
    detail += f"; Nomad's entries on {few_of(others)} are treated as another cluster's"
    if not linked:
        return fault("link", detail, _WRONG_CLUSTER)
    return warning("link", detail, "run a reconciler for that cluster too; if there is none, set own_all_nodes = true")


def _has_nomad_entries(evidence: Evidence) -> bool:
    return any(entry.allocation or entry.id.startswith(CLIENT_PREFIX) for entry in evidence.node.entries)


def _running_clients(evidence: Evidence) -> set[str]:
    """Returns the clients' HTTP addresses. Another cluster's client shows only in its own entry."""
    addresses = {client.http_addr for client in evidence.link.ready} if evidence.link else set()
    for entry in evidence.node.entries:
        if entry.id.startswith(CLIENT_PREFIX):
            passes = entry.id not in (evidence.node.failing or ()) and evidence.node.dead_since is None
            if evidence.host.serves_at([entry.address]) == Found(True) if evidence.local else passes:
                addresses.add(str(entry.address))
    return addresses
