"""Ends the removal of checks, nodes or Nomad's records: the outcome, the log and the journal."""

import logging
from collections.abc import Iterable

from reconciler.model.finding import Finding, Outcome
from reconciler.model.read import Unknown
from reconciler.state.journal import Journal

log = logging.getLogger(__name__)


def finish(journal: Journal, tried: Iterable[tuple[Finding, Unknown | str | None]], message: str) -> list[Finding]:
    """`tried` has each finding with its failure, if any. `message` is logged for each that is gone."""
    results = []
    for finding, failure in tried:
        results.append(finding.ended(Outcome.FAILED, str(failure)) if failure else finding.ended(Outcome.REMOVED))
        if not failure:
            fields = {"node": finding.node, "id": finding.id, "reason": finding.reason, "detail": finding.detail}
            log.info(message, extra={**fields, "record": finding.record})
    journal.finish(results)
    return results
