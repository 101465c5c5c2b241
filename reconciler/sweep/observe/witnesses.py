"""Asks the second witnesses (the hosts' Nomad clients and Consul's gossip), and only about what is in doubt."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reconciler.clients.consul import SERVICE_READ, Consul, ConsulAgent
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_client import ask_client
from reconciler.model.allocation import AllocationState
from reconciler.model.observation import IdentityTokens, Observation
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.plan import nomad_agents
from reconciler.plan.evidence import Evidence
from reconciler.plan.leftovers.dead_nodes import down_in_nomad
from reconciler.plan.links import may_be_renamed
from reconciler.sweep.observe.shared_reads import ReadProblems

ClientAnswers = dict[str, FoundOrUnknown[Mapping[str, FoundOrUnknown[bool]]]]


async def ask_clients(nomad: Nomad, nodes: Sequence[Evidence]) -> ClientAnswers:
    clients, unknown_to_servers = {}, defaultdict[str, list[str]](list)
    for evidence in nodes:
        for allocation in sorted(evidence.in_doubt):
            for client in evidence.clients_to_ask(allocation):
                clients[client.id] = client
                if evidence.observation.nomad.state_of(allocation) is AllocationState.NOT_FOUND:
                    unknown_to_servers[client.id].append(allocation)
    answers: ClientAnswers = {}

    async def ask(key: str) -> None:  # Returns nothing, so that clients which are down do not end the round.
        answers[key] = await ask_client(nomad, clients[key], unknown_to_servers[key])

    await for_each(clients, ask)
    return answers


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


async def with_hosts_of_tokens(consul: Consul, observation: Observation, tokens: IdentityTokens) -> Observation:
    nomad = observation.nomad
    if all(nomad.is_up(t.node_id) for t in tokens.logins) and nomad.uncertain.isdisjoint(
        t.allocation for t in tokens.listed
    ):
        return observation
    return replace(observation, members=await consul.living_members())


def _may_be_pruned(evidence: Evidence) -> bool:
    return evidence.policy.prune_nodes is not None and not evidence.node.entries and down_in_nomad(evidence)


def _may_have_left(evidence: Evidence) -> bool:
    if _may_be_pruned(evidence):
        return True
    nomad, node = evidence.observation.nomad, evidence.node
    doubtful = nomad.uncertain and nomad.uncertain.intersection(entry.allocation for entry in node.entries)
    return any(map(evidence.given_up, doubtful)) or any(nomad_agents.given_up(e, evidence) for e in node.agent_entries)
