"""Finds an entry by its ID, or by a part of it, in a pass that changes nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product

from reconciler.clients.agents import Agents
from reconciler.config.settings import Settings
from reconciler.model.errors import ConfigError, ReconcilerError
from reconciler.model.finding import Finding, Kind
from reconciler.model.mode import Mode
from reconciler.model.observation import Observation
from reconciler.model.policy import Policy, Scope
from reconciler.model.read import require
from reconciler.model.report import Report
from reconciler.plan.evidence import Evidence
from reconciler.plan.planner import gather_evidence
from reconciler.sweep.sweep import Sweep

_MAX_LISTED = 20
SweepWith = Callable[[Settings], Sweep]


@dataclass(frozen=True, slots=True)
class DryPass:
    report: Report
    observation: Observation
    settings: Settings  # With the scope that was used.

    @property
    def policy(self) -> Policy:
        return self.settings.policy

    def find(self, text: str, node: str | None, *kinds: Kind) -> Finding | None:
        """A whole ID comes before a part of one, and an earlier kind before a later one."""
        for matches, kind in product((str.__eq__, str.__contains__), kinds):
            found = [f for f in self.report.of_kind(kind) if node in {None, f.node} and matches(f.id, text)]
            if len(found) > 1:
                raise ambiguous(text, {(finding.id, finding.node) for finding in found})
            if found:
                return found[0]
        return None

    def evidence(self, finding: Finding) -> Evidence:
        return next(e for e in gather_evidence(self.observation, self.policy) if e.node.name == finding.node)

    def service_like(self, text: str) -> str:
        """The name of a service that `text` may be a slip for, or ""."""
        names = {finding.service for finding in self.report.findings} - {text}
        return next(iter(get_close_matches(text.casefold().partition(".service.")[0], names, n=1, cutoff=0.7)), "")

    def not_found(self, text: str, node: str | None, *sources: str) -> ReconcilerError:
        """A failed read of Consul, or of one of `sources`, may have hidden it."""
        if unseen := [str(problem) for problem in self.report.problems if problem.source in {"consul", *sources}]:
            return ReconcilerError("\n".join([f"no entry that could be seen has {text!r} in its ID", *unseen]))
        names = [known.name for known in self.observation.nodes]
        if node and node not in names:
            return ReconcilerError(f"Consul's catalog has no node {node!r}; `consul catalog nodes` lists them")
        if self.policy.scope is Scope.NODE:
            fix = "for other nodes, add --scope cluster"
            return ReconcilerError(f"no entry on {names[0]} has {text!r} in its ID; {fix}")
        return ReconcilerError(f"no entry on {node or 'any node'} has {text!r} in its ID; `plan --json` lists them")


def ambiguous(text: str, matches: set[tuple[str, str]]) -> ConfigError:
    """`matches` are pairs of ID and node."""
    fix = "give more of the ID" if len({key for key, _ in matches}) > 1 else "name one with --node"
    lines = [f"  {ascii(key)[1:-1]} on {ascii(node)[1:-1]}" for key, node in sorted(matches)[:_MAX_LISTED]]
    return ConfigError("\n".join([f"{text!r} matches {len(matches)} entries; {fix}", *lines]))


async def own_node(agents: Agents) -> str:
    if agents.consul is None:
        raise ConfigError("this command needs Consul; unset no_consul")
    return require(await agents.consul.agent()).config.node_name


async def run_dry_pass(settings: Settings, scope: Scope, sweep_with: SweepWith) -> DryPass:
    if scope is Scope.CLUSTER and settings.no_nomad:
        raise ConfigError("another node's entries need cluster scope, and that needs Nomad; run this on that node")
    scoped = settings.model_copy(update={"scope": scope, "jobs": settings.jobs if scope is Scope.NODE else None})
    report = await sweep_with(scoped).run(Mode(read_only=True))
    if report.observation is None:
        raise ReconcilerError("\n".join(map(str, report.problems)))
    return DryPass(report, report.observation, scoped)
