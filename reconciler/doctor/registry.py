"""What a pass finds in Nomad's own registry."""

from collections.abc import Iterator

from reconciler.doctor.check import CheckResult, ok, skipped, warning
from reconciler.model.finding import NO_TRAFFIC, Kind, Reason, Verdict
from reconciler.model.plural import few_of, plural
from reconciler.model.report import Report

_NAME = "nomad registry"


def check_registry(report: Report) -> Iterator[CheckResult]:
    if report.observation is None or (registry := report.observation.registry) is None:
        return
    findings = report.of_kind(Kind.NOMAD_SERVICE)
    stale = [f for f in findings if f.leaked]
    held = [f for f in findings if f.verdict is Verdict.HOLD and f.reason in {Reason.STILL_SERVING, Reason.UNCONFIRMED}]
    if stale:
        detail = f"it has {plural(len(stale), 'stale record')} of {few_of(f.service for f in stale)}"
        yield warning(_NAME, detail, "`plan` shows them; `sync` or the daemon removes them with --sweep-nomad-registry")
    if held:
        detail = f"records of {few_of(f.service for f in held)} are held: {held[0].detail}"
        yield warning(_NAME, detail, "`plan --scope cluster` shows the cause of each")
    if not registry.whole:
        yield skipped(_NAME, registry.warning or "not all of it could be read")
    elif not stale and not held and not any(f.reason in NO_TRAFFIC for f in findings):
        yield ok(_NAME, f"it has {plural(len(findings), 'record')}, and nothing is stale")
