"""Checks that only the catalog still has. Nothing runs them, so a critical one stays critical."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import msgspec

from reconciler.model.entry import HealthCheck, Owner, owner_of
from reconciler.model.finding import Kind, Reason, Verdict
from reconciler.model.observation import ConsulNode, Difference
from reconciler.model.read import Found
from reconciler.plan.evidence import Evidence, Pass
from reconciler.plan.judge import AT_ONCE, Facts, Identity, Observed, Proof, Stay, Subject, Wait

_NOMAD_PREFIX = "_nomad-check-"


class F(Enum):
    AGENT_LACKS = auto()  # For longer than a change takes to reach the catalog.
    NOMADS = auto()


@dataclass
class CatalogCheck(Subject):
    kind = Kind.CHECK
    proofs = (Proof(Reason.CHECK_GHOST, {F.AGENT_LACKS, F.NOMADS}, AT_ONCE),)

    evidence: Evidence
    check: HealthCheck

    @classmethod
    def subjects(cls, this: Pass) -> Iterator[Subject]:
        checks = (cls(this, evidence, check) for evidence in this.nodes for check in only_in_catalog(evidence.node))
        return (check for check in checks if check.observed()[F.AGENT_LACKS])

    def identity(self) -> Identity:
        node, check = self.evidence.node.name, self.check
        allocation = owner_of(check.service_id)[1]
        return Identity(node, check.check_id, check.service_name, allocation, msgspec.to_builtins(check))

    def names(self) -> tuple[Sequence[str], Sequence[str]]:
        names = (entry.names for entry in self.evidence.node.entries if entry.id == self.check.service_id)
        return [self.evidence.node.name], next(names, [self.check.service_name])

    def said(self) -> str:
        said = f"the agent does not have this check, and the catalog has it as {self.check.status}"
        if self.check.status != "critical":
            return said
        return f"{said}, which keeps traffic from {'its service' if self.check.service_id else 'the whole node'}"

    def observed(self) -> Observed:
        check = self.check
        on_nomads_entry = owner_of(check.service_id)[0] in {Owner.ALLOCATION, Owner.NOMAD_AGENT}
        return {
            F.AGENT_LACKS: self.evidence.lasting.get(check.check_id) == as_difference(check),
            F.NOMADS: on_nomads_entry and check.check_id.startswith(_NOMAD_PREFIX),
        }

    def why_it_stays(self, facts: Facts, wait: Wait | None) -> Stay:
        cure = f"`remove {shlex.quote(self.check.check_id)}` clears it"
        return Stay(Verdict.KEEP, Reason.NOT_OURS, f"{self.said()}; {cure}")


def only_in_catalog(node: ConsulNode) -> list[HealthCheck]:
    """The checks that the agent lacks. Those of a service that it lacks too are left out: they go with the service."""
    lists = node.checks
    if lists is None or not node.whole or not isinstance(lists.on_agent, Found) or lists.on_agent.filtered:
        return []
    # Older releases filter silently. An agent that shows a service to the token has also listed its checks.
    return [
        check
        for check in lists.in_catalog
        if check.check_id not in lists.on_agent.value
        and (not check.service_id or isinstance(lists.services.get(check.service_id), Found))
    ]


def as_difference(check: HealthCheck) -> Difference:
    return Difference(check.check_id, None, Reason.CHECK_GHOST, version=check.create_index)
