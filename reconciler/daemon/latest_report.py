"""The daemon's latest findings on every node, where each pass has judged only some."""

from collections import defaultdict
from dataclasses import replace

from reconciler.model.finding import Finding
from reconciler.model.observation import ConsulNode
from reconciler.model.report import MAX_PROBLEMS, Report


class LatestReport:
    def __init__(self) -> None:
        self._last: Report | None = None
        self._joined: Report | None = None  # Built when asked for: a fleet has many passes a second.
        self._nodes: dict[str, tuple[ConsulNode, list[Finding]]] = {}
        self._token_warnings: tuple[str, ...] = ()

    @property
    def report(self) -> Report | None:
        if self._joined is None and (last := self._last) and last.observation:
            nodes = [self._nodes[name] for name in sorted(self._nodes)]
            observation = replace(last.observation, nodes=tuple(node for node, _ in nodes), others=None)
            self._joined = replace(last, findings=tuple(f for _, on in nodes for f in on), observation=observation)
        return self._joined

    def add(self, report: Report) -> tuple[Report | None, Report]:
        """Returns what was reported on this pass's nodes before, and what is now."""
        before, observation = self._last, report.observation
        if observation is None or observation.others is None:
            before, self._joined, self._nodes = self.report, report, {}
            self._token_warnings = report.warnings if report.tokens else ()
        elif before is None:  # The lock was lost during the pass, and a whole one follows.
            return None, report
        else:
            # Only a whole pass judges tokens, and shows that a failed read is over.
            problems = tuple(dict.fromkeys(before.problems + report.problems))[:MAX_PROBLEMS]
            warnings = tuple(dict.fromkeys(self._token_warnings + report.warnings))
            report = replace(report, problems=problems, warnings=warnings, tokens=before.tokens)
            judged = [self._nodes.pop(name) for name in sorted(self._nodes.keys() - report.unjudged)]
            seen = replace(before.observation or observation, nodes=tuple(node for node, _ in judged))
            before = replace(before, findings=tuple(f for _, on in judged for f in on), observation=seen)
            self._joined = None
        findings = defaultdict[str, list[Finding]](list)
        for finding in report.findings:
            findings[finding.node].append(finding)
        self._nodes |= {node.name: (node, findings[node.name]) for node in (observation.nodes if observation else ())}
        self._last = report
        return before, report
