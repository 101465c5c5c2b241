"""Decides whether the `remove` command may remove an entry or a check, and whether a sidecar goes with it."""

from dataclasses import replace

from reconciler.entries.lookup import DryPass
from reconciler.entries.restore_requests import loses_target
from reconciler.model.entry import SIDECAR_SUFFIX, Checks, Entry, Layer, Owner
from reconciler.model.errors import ReconcilerError
from reconciler.model.finding import Finding, Kind, Reason, Verdict
from reconciler.model.observation import PAUSE_KEY
from reconciler.model.policy import Patterns
from reconciler.model.read import Absent, Unknown
from reconciler.plan.planner import plan
from reconciler.plan.result import Removal

_LIVE = {
    *(Reason.ALLOCATION_LIVE, Reason.TASK_RUNNING, Reason.STILL_SERVING),
    *(Reason.NOT_IN_CATALOG, Reason.IN_MAINTENANCE, Reason.SERVICE_DIFFERS, Reason.SERVICE_UNDECLARED),
}


def removals(dry_pass: DryPass, finding: Finding, *, force: bool) -> list[Removal]:
    """Returns the entry's removal and its sidecar's, which the agent would remove anyway. Raises if they must stay."""
    if finding.kind is Kind.CHECK:  # A pass finds a check only when the agent lacks it.
        if (paused := _paused(dry_pass)) and not force:
            raise ReconcilerError(f"{finding.id!r} is not removed: {paused}; --force overrides this")
        detail = _by_an_operator(finding, forced=bool(paused))
        return [Removal(replace(finding, verdict=Verdict.REMOVE, reason=Reason.OPERATOR, detail=detail, outcome=None))]
    node = dry_pass.evidence(finding).node
    if finding.entry is None:
        raise ReconcilerError(f"{finding.id!r} is not in Consul: {finding.detail}")
    if not node.whole or isinstance(node.on_agent.get(finding.id), Unknown):
        # A delete from the wrong layer would be undone.
        unseen = [str(problem) for problem in dry_pass.report.problems if problem.source == "consul"]
        cause = f"cannot tell whether the agent or the catalog holds {finding.id!r}"
        raise ReconcilerError("\n".join([cause, *unseen]))

    # Judge it on the evidence alone: naming an entry overrides `exclude`.
    policy = replace(dry_pass.policy, include=Patterns(), exclude=Patterns())
    judged = plan(replace(dry_pass.observation, pause=Absent()), policy).findings
    results = []
    for candidate in judged:
        if (entry := candidate.entry) and entry.node == node.name and _is_entry_or_sidecar(entry, finding.id):
            objection = _objection(entry, candidate) or _paused(dry_pass)
            if objection and not force:
                raise ReconcilerError(f"{entry.id!r} is not removed: {objection}; --force overrides this")
            detail = _by_an_operator(candidate, forced=bool(objection))
            results.append(Removal(Finding.on(entry, Verdict.REMOVE, Reason.OPERATOR, detail)))
    return results


def what_restore_would_lack(entry: Entry, checks: Checks) -> list[str]:
    """Returns a warning if `restore` could not put the entry's checks back as they are."""
    if entry.key not in checks:
        return [f"the checks of {entry.id} could not be read, so `restore` would bring it back critical"]
    lost = [check["CheckID"] for check in checks[entry.key] if loses_target(entry.registration.whole, check)]
    if lost and Layer.AGENT in entry.layers:
        cause = f"Consul does not reveal what an agent's check tests, so `restore` would bring {entry.id} back critical"
        return [f"{cause}; keep your own definition of {', '.join(lost)}"]
    return []


def _by_an_operator(finding: Finding, *, forced: bool) -> str:
    return f"{'forced by' if forced else 'by'} an operator ({finding.reason}: {finding.detail})"


def _is_entry_or_sidecar(entry: Entry, entry_id: str) -> bool:
    return entry.id == entry_id or (entry.id == entry_id + SIDECAR_SUFFIX and entry.parent_service is not None)


def _objection(entry: Entry, judged: Finding) -> str:
    """Returns why the entry must stay, or "". A task's entry counts as live until a rule proves otherwise."""
    if entry.id == "consul":
        return "it is a Consul server's own entry"
    if entry.owner in {Owner.OTHER, Owner.NOMAD_AGENT} or judged.verdict is Verdict.REMOVE:
        return ""
    live = judged.reason in _LIVE
    return f"it {'is' if live else 'may be'} live ({judged.reason}: {judged.detail})"


def _paused(dry_pass: DryPass) -> str:
    return f"removals are paused by the key {PAUSE_KEY}" if dry_pass.report.paused else ""
