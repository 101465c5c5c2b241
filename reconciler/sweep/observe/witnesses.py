"""Asks the second witnesses (the hosts' Nomad clients and Consul's gossip), and only about what is in doubt."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from reconciler.clients.consul import SERVICE_READ, Consul
from reconciler.clients.consul_self import ConsulAgent
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_client import ask_client, for_each_client
from reconciler.model.allocation import AllocationState, NomadNode
from reconciler.model.observation import Observation, WorkloadTokens
from reconciler.model.read import Fault, Found, Unknown
from reconciler.plan.evidence import Evidence
from reconciler.plan.kinds import agent_entries
from reconciler.plan.kinds.nodes import down_in_nomad
from reconciler.plan.links import may_be_renamed
from reconciler.sweep.observe.shared_reads import ReadProblems

_PURGE_TIME = 2.0


class ClientAsker:
    """A client logs errors when asked about an allocation that it lacks, as it does at once after a job's purge.

    It then removes the entries itself. So a pass that follows a change leaves the question to one a moment later.
    """

    def __init__(self) -> None:
        self._unknown_since: dict[str, dict[str, float]] = {}  # By Consul node and allocation.

    async def with_answers(
        self, nomad: Nomad, observation: Observation, nodes: Sequence[Evidence], *, may_wait: bool
    ) -> Observation:
        clients: dict[str, NomadNode] = {}
        unknown_to_servers, waits = defaultdict[str, list[str]](list), dict[str, float]()
        for evidence in nodes:
            name = evidence.node.name
            before = self._unknown_since.pop(name, {})
            for allocation in sorted(evidence.in_doubt):
                to_ask = evidence.clients_to_ask(allocation)
                clients |= {client.id: client for client in to_ask}
                if not to_ask or observation.nomad.state_of(allocation) is not AllocationState.NOT_FOUND:
                    continue
                since = before.get(allocation, observation.now) if may_wait else -math.inf
                self._unknown_since.setdefault(name, {})[allocation] = since
                if (left := since + _PURGE_TIME - observation.now) > 0:
                    waits[name] = min(left, waits.get(name, left))
                    continue
                for client in to_ask:
                    unknown_to_servers[client.id].append(allocation)
        answers = await for_each_client(clients, lambda key: ask_client(nomad, clients[key], unknown_to_servers[key]))
        return replace(observation, clients=answers, ask_clients_in=waits)


async def with_renamed_nodes(consul: Consul, observation: Observation) -> Observation:
    """Without the member list a renamed node stays unlinked, which its entries' findings report."""
    return replace(observation, members=await consul.living_members()) if may_be_renamed(observation) else observation


async def with_departed_hosts(
    consul: Consul, observation: Observation, nodes: Sequence[Evidence], problems: ReadProblems
) -> Observation:
    """A host can stay in the catalog with no `serfHealth`. It is dead if it is no living member either."""
    suspects = [e.node.name for e in nodes if e.node.dead_since is None and e.node.whole and _may_have_left(e)]
    if not suspects:
        return observation
    members = observation.members if isinstance(observation.members, Found) else await consul.living_members()
    if isinstance(members, Unknown):
        problems.warnings.append(f"could not check for hosts that have left Consul: {members}")
        return observation
    checked = await for_each((name for name in suspects if name not in members.value), consul.serf_health)
    departed = {name for name, read in checked.items() if problems.note(read) == Found("")}
    marked = tuple(replace(n, dead_since=0) if n.name in departed else n for n in observation.nodes)
    return replace(observation, nodes=marked)


async def with_checks_beside_marks(consul: Consul, observation: Observation, nodes: Sequence[Evidence]) -> Observation:
    """They tell a full sync from a check's change. Without them a removal only waits longer."""
    marked = [
        evidence.node.name
        for evidence in nodes
        if evidence.in_doubt
        and any(entry.allocation in evidence.in_doubt and entry.registration.mark for entry in evidence.node.entries)
    ]
    if not marked:
        return observation
    indexes = {
        name: {check.service_id: check.modify_index for check in sorted(read.value, key=lambda c: c.modify_index)}
        for name, read in (await for_each(marked, consul.node_checks)).items()
        if isinstance(read, Found)
    }
    read_nodes = tuple(replace(n, check_indexes=indexes[n.name]) if n.name in indexes else n for n in observation.nodes)
    return replace(observation, nodes=read_nodes)


async def with_members_for_pruning(
    consul: Consul, agent: ConsulAgent, observation: Observation, nodes: Sequence[Evidence], problems: ReadProblems
) -> Observation:
    dead = {node.name for node in observation.nodes if node.dead_since is not None}
    if not dead or not any(_may_be_pruned(evidence) for evidence in nodes if evidence.node.name in dead):
        return observation
    if agent.config.enterprise:
        unseen = Unknown(Fault.LOCAL, "it may have services in other namespaces", "run `consul force-leave -prune`")
        return replace(observation, for_pruning=unseen)
    # The pass itself asks only about the services that `include` names.
    if isinstance(reads_all := await consul.allowed([("service", "?", "read")]), Unknown):
        return replace(observation, for_pruning=reads_all)
    if problems.entries_may_be_hidden or reads_all.value != [True]:
        return replace(observation, for_pruning=consul.denied(SERVICE_READ, "cannot see every service"))
    return replace(observation, for_pruning=problems.note(await consul.members()))


async def with_hosts_of_tokens(consul: Consul, observation: Observation, tokens: WorkloadTokens) -> Observation:
    nomad = observation.nomad
    certain = nomad.uncertain.isdisjoint(token.allocation for token in tokens.identities)
    if certain and all(nomad.is_up(token.node_id) for token in tokens.logins):
        return observation
    return replace(observation, members=await consul.living_members())


def _may_be_pruned(evidence: Evidence) -> bool:
    return evidence.policy.prune_nodes is not None and not evidence.node.entries and down_in_nomad(evidence)


def _may_have_left(evidence: Evidence) -> bool:
    if _may_be_pruned(evidence):
        return True
    nomad, node = evidence.observation.nomad, evidence.node
    doubtful = nomad.uncertain and nomad.uncertain.intersection(entry.allocation for entry in node.entries)
    return any(map(evidence.given_up, doubtful)) or any(agent_entries.given_up(e, evidence) for e in node.agent_entries)
