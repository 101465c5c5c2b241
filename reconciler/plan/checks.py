"""The verdicts on checks that only the catalog still has."""

from collections.abc import Iterator

from reconciler.model.finding import Finding
from reconciler.plan.evidence import Evidence


def judge_checks(evidence: Evidence) -> Iterator[Finding]:
    yield from ()
