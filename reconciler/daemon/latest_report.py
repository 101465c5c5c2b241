"""Merges passes that each judged a part of the fleet into the daemon's latest report on all of it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from reconciler.model.finding import ON_NO_NODE, Finding, Kind
from reconciler.model.observation import ConsulNode
from reconciler.model.report import MAX_PROBLEMS, Report

_OnNode = tuple[ConsulNode, list[Finding]]


class LatestReport:
    def __init__(self) -> None:
        self._last: Report | None = None
        self._joined: Report | None = None  # Built when asked for: a fleet has many passes a second.
        self._nodes: dict[str, _OnNode] = {}
        self._on_no_node: dict[Kind, list[Finding]] = {}
        self._registry_warning = ""  # Few passes read the registry.

    @property
    def report(self) -> Report | None:
        if self._joined is None and (last := self._last) and last.observation:
            whole = replace(last, observation=replace(last.observation, others=None), skipped=frozenset())
            self._joined = _about(whole, [self._nodes[name] for name in sorted(self._nodes)], self._on_no_node.values())
        return self._joined

    @property
    def has_observation(self) -> bool:
        return self._last is not None and self._last.observation is not None

    def add(self, report: Report) -> tuple[Report | None, Report]:
        """Returns what was reported before on all that this pass judged, and what is now."""
        before, observation = self._last, report.observation
        if observation and observation.registry:
            self._registry_warning = observation.registry.warning
        if observation is None or observation.others is None:
            before, self._joined, self._nodes, self._on_no_node = self.report, report, {}, {}
        elif before is None:  # The lock was lost during the pass, and a whole one follows.
            return None, report
        else:
            # Only a whole pass shows that a failed read is over.
            problems = tuple(dict.fromkeys(before.problems + report.problems))[:MAX_PROBLEMS]
            warnings = tuple(filter(None, dict.fromkeys([self._registry_warning, *report.warnings])))
            report = replace(report, problems=problems, warnings=warnings)
            nodes = [self._nodes.pop(name) for name in sorted(self._nodes.keys() - report.unjudged)]
            others = [self._on_no_node.pop(kind) for kind in sorted(self._on_no_node.keys() - report.skipped)]
            before = _about(replace(before, observation=before.observation or observation), nodes, others)
            self._joined = None
        by_node = defaultdict[str, list[Finding]](list)
        for finding in report.findings:
            if finding.kind in ON_NO_NODE:
                self._on_no_node.setdefault(finding.kind, []).append(finding)
            else:
                by_node[finding.node].append(finding)
        self._nodes |= {node.name: (node, by_node[node.name]) for node in (observation.nodes if observation else ())}
        self._last = report
        return before, report


def _about(report: Report, nodes: list[_OnNode], on_no_node: Iterable[list[Finding]]) -> Report:
    """Returns the report with these nodes and findings in place of its own."""
    assert report.observation is not None
    groups = [*(findings for _, findings in nodes), *on_no_node]
    return replace(
        report,
        findings=tuple(finding for findings in groups for finding in findings),
        observation=replace(report.observation, nodes=tuple(node for node, _ in nodes)),
    )
