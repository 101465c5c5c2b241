"""Only Consul's default namespace is reconciled. A report says so where there are others, and calls nothing missing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.jobs.desired import registration_of
from reconciler.model.observation import Difference
from reconciler.model.plural import few_of
from reconciler.model.read import Found
from reconciler.model.report import Report

DEFAULT = frozenset({"", "default"})


@dataclass(frozen=True, slots=True)
class OtherNamespaces:
    """What Consul showed of a node outside the default namespace."""

    entries: Mapping[str, str] = field(default_factory=dict)  # Namespaces, by entry ID.
    unseen: str = ""  # Why there may be more.


def with_namespace_limit(report: Report, others: OtherNamespaces) -> Report:
    missing = [finding for finding in report.findings if finding.verdict is Verdict.MISSING]
    # The job names its namespace at once, also while its service does not yet count as missing.
    absent = (
        d for d in (report.observation.unsettled if report.observation else ()) if d.reason is Reason.NOT_REGISTERED
    )
    lacking: list[Finding | Difference] = [*missing, *absent]
    elsewhere = {**{f.id: name for f in lacking if (name := _named_by_job(report, f))}, **others.entries}
    if not elsewhere and not others.unseen:
        return report
    unjudged = {finding.id: finding.service for finding in missing if others.unseen or finding.id in elsewhere}
    parts = [f"Nomad also registers in {few_of(elsewhere.values())}" if elsewhere else "", others.unseen]
    if unjudged:
        parts.append(f"not in the default one, and not judged: {few_of(unjudged.values())}")
    limit = f"only Consul's default namespace is checked and cleaned: {'; '.join(filter(None, parts))}"
    findings = tuple(f for f in report.findings if f.id not in unjudged) if unjudged else report.findings
    return replace(report, findings=findings, warnings=(*report.warnings, limit), namespace_limit=limit)


def _named_by_job(report: Report, finding: Finding | Difference) -> str:
    """The job need not say: Nomad's `consul.namespace` and the registering token can choose a namespace too."""
    if report.observation is None or finding.allocation is None:
        return ""
    read = (nomad := report.observation.nomad).allocation(finding.allocation)
    registration = registration_of(finding.id, read.value, nomad.known_nodes) if isinstance(read, Found) else None
    return registration.namespace if registration and registration.namespace not in DEFAULT else ""
