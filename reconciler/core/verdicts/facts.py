"""From what the witnesses said to the facts about one entry. The grace periods advance here."""

from reconciler.core.allocation import Standing
from reconciler.core.entry import Entry
from reconciler.core.read import Found
from reconciler.core.verdicts.evidence import Evidence
from reconciler.core.verdicts.proofs import TIMED, Fact, Facts

_SETTLED = {Standing.FINISHED: frozenset({Fact.FINISHED}), Standing.LIVE: frozenset({Fact.LIVE})}


def facts_of(entry: Entry, allocation: str, evidence: Evidence) -> Facts:
    node, standing = evidence.node, evidence.observation.nomad.standing(allocation)
    if not evidence.local and standing in _SETTLED:  # Nearly all of a fleet's entries.
        return Facts(_SETTLED[standing], {})
    desired = evidence.desired.get(allocation)
    observed = {
        Fact.HOST_STOPPING: evidence.local and evidence.policy.host_stopping,
        Fact.FROM_AFAR: not evidence.local,
        Fact.STOPPING: evidence.stopping(allocation),
        Fact.GIVEN_UP: evidence.given_up(allocation),
        Fact.UNDECLARED: desired
        and not desired.unresolved
        and all(entry.id not in r.names for r in desired.registrations),
        Fact.AGENT_LACKS: node.agent_lacks(entry.id),
        Fact.CLIENT_LACKS: evidence.client_has(allocation) == Found(False),
        Fact.HOST_GONE: evidence.dead_in is not None,
    }
    facts = frozenset(fact for fact, holds in observed.items() if holds) | _SETTLED.get(standing, frozenset())
    if allocation in evidence.in_doubt:
        facts |= evidence.host.facts(allocation)
    left = {
        fact: evidence.timers.left(f"{fact.name}/{node.name}/{allocation}") for fact in facts & TIMED - {Fact.HOST_GONE}
    }
    return Facts(facts, left if evidence.dead_in is None else left | {Fact.HOST_GONE: evidence.dead_in})
