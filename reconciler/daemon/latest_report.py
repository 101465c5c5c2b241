"""The daemon's latest findings on every node, where each pass has judged only some."""

from collections import defaultdict
from dataclasses import replace

from reconciler.model.finding import Finding, Kind
from reconciler.model.observation import ConsulNode
from reconciler.model.registry import Registry
from reconciler.model.report import MAX_PROBLEMS, Report


class LatestReport:
    def __init__(self) -> None:
        self._last: Report | None = None
        self._joined: Report | None = None  # Built when asked for: a fleet has many passes a second.
        self._nodes: dict[str, tuple[ConsulNode, list[Finding]]] = {}
        self._token_warnings: tuple[str, ...] = ()
        # Nomad's own registry belongs to no node, and few passes judge it.
        self._registry: Registry | None = None
        self._records: tuple[Finding, ...] = ()

    @property
    def report(self) -> Report | None:
        if self._joined is None and (last := self._last) and last.observation:
            nodes = [self._nodes[name] for name in sorted(self._nodes)]
            observation = replace(last.observation, others=None, registry=self._registry)
            self._joined = _about(replace(last, observation=observation), nodes, self._records)
        return self._joined

    def add(self, report: Report) -> tuple[Report | None, Report]:
        """Returns what was reported on this pass's nodes before, and what is now."""
        before, observation = self._last, report.observation
        registry = observation.registry if observation else None
        if observation is None or observation.others is None:
            before, self._joined, self._nodes = self.report, report, {}
            self._registry, self._records = None, ()
            own = registry.warning if registry else ""
            self._token_warnings = tuple(w for w in report.warnings if w != own) if report.tokens else ()
        elif before is None:  # The lock was lost during the pass, and a whole one follows.
            return None, report
        else:
            # Only a whole pass judges tokens, and shows that a failed read is over.
            problems = tuple(dict.fromkeys(before.problems + report.problems))[:MAX_PROBLEMS]
            unread = [last.warning] if (last := registry or self._registry) and last.warning else []
            warnings = tuple(dict.fromkeys([*self._token_warnings, *unread, *report.warnings]))
            report = replace(report, problems=problems, warnings=warnings, tokens=before.tokens)
            judged = [self._nodes.pop(name) for name in sorted(self._nodes.keys() - report.unjudged)]
            before = replace(before, observation=before.observation or observation)
            before = _about(before, judged, self._records if registry else ())
            self._joined = None
        findings = defaultdict[str, list[Finding]](list)
        for finding in (*report.findings, *(f for f in report.leftovers if f.kind is not Kind.NOMAD_SERVICE)):
            findings[finding.node].append(finding)
        if registry:
            self._registry, self._records = registry, tuple(f for f in report.leftovers if f.kind is Kind.NOMAD_SERVICE)
        self._nodes |= {node.name: (node, findings[node.name]) for node in (observation.nodes if observation else ())}
        self._last = report
        return before, report


def _about(report: Report, nodes: list[tuple[ConsulNode, list[Finding]]], records: tuple[Finding, ...]) -> Report:
    """Returns the report with these nodes, their findings and these records in place of its own."""
    assert report.observation is not None
    return replace(
        report,
        findings=tuple(f for _, on in nodes for f in on if f.kind is Kind.SERVICE),
        leftovers=(*(f for _, on in nodes for f in on if f.kind is not Kind.SERVICE), *records),
        observation=replace(report.observation, nodes=tuple(node for node, _ in nodes)),
    )
