"""The changes in Consul and Nomad that call for a pass."""

from collections.abc import Iterator

from reconciler.clients.agents import Agents
from reconciler.clients.api import segment
from reconciler.clients.consul import node_services_path
from reconciler.clients.watches import Topic
from reconciler.model.observation import PAUSE_KEY
from reconciler.model.policy import Scope
from reconciler.model.report import Report
from reconciler.sweep.observe.catalog import NO_NODE
from reconciler.sweep.observe.own_region import nodes_on


def topics(agents: Agents, report: Report, *, standby: bool = False) -> Iterator[Topic]:
    consul, nomad, observation = agents.consul, agents.nomad, report.observation
    if consul is None:
        return
    if observation is None:
        yield Topic(consul, "/v1/catalog/nodes", (("filter", NO_NODE),))  # Only to see the agent return.
        return
    if standby and nomad:  # A standby only keeps its links up to date.
        yield Topic(nomad, "/v1/nodes", (("per_page", "1"),))
        return
    if report.paused:
        yield Topic(consul, f"/v1/kv/{PAUSE_KEY}")
    if report.scope is Scope.CLUSTER and nomad:
        yield Topic(consul, "/v1/catalog/services")
        yield Topic(consul, "/v1/health/state/critical", (("filter", 'CheckID == "serfHealth"'),))
        yield Topic(nomad, "/v1/allocations", (("namespace", "*"), ("per_page", "1")))
        yield Topic(nomad, "/v1/nodes", (("per_page", "1"),))
        return
    [node] = observation.nodes
    yield Topic(consul, node_services_path(node.name))
    if nomad:
        clients = sorted(observation.nomad.known_nodes.values(), key=lambda c: (c.status == "ready", c.modify_index))
        if not clients or clients[-1].status != "ready":
            # Every change to any node wakes this query, so it is kept only until a client is ready here.
            yield Topic(nomad, "/v1/nodes", (("filter", nodes_on(node)),))
        else:
            yield Topic(nomad, f"/v1/node/{segment(clients[-1].id)}")
        if clients:
            yield Topic(nomad, f"/v1/node/{segment(clients[-1].id)}/allocations")
