"""The live services that get no traffic, as `plan` shows them."""

import shlex
from collections.abc import Iterator

from reconciler.doctor.check import CheckResult, warning
from reconciler.model.finding import NO_TRAFFIC
from reconciler.model.plural import few_of
from reconciler.model.report import Report


def check_traffic(report: Report, *, with_output: bool) -> Iterator[CheckResult]:
    """They are warnings: the fault is not the reconciler's, and must not fail its `setup`."""
    for reason in NO_TRAFFIC:
        if found := [finding for finding in report.notable if finding.reason is reason]:
            first, names = found[0], {finding.service for finding in found}
            cause, _, cure = first.detail.rpartition("; ")
            whose = f"{first.service}: " if len(names) > 1 else ""
            output = f" (output: {first.output})" if first.output and with_output else ""
            fix = f"{cure}; `consul-reconciler explain {shlex.quote(first.service)}` shows each step"
            yield warning("traffic", f"{reason} for {few_of(names)}: {whose}{cause}{output}", fix)
