"""The verdicts on checks that only the catalog still has. Nothing runs them, so a critical one stays critical."""

import shlex
from collections.abc import Iterator

from reconciler.model.entry import HealthCheck, Owner, owner_of
from reconciler.model.finding import Finding, Kind, Reason, Verdict
from reconciler.model.observation import ConsulNode, Difference
from reconciler.model.read import Found
from reconciler.plan.evidence import Evidence

_NOMAD_PREFIX = "_nomad-check-"


def only_in_catalog(node: ConsulNode) -> list[HealthCheck]:
    """The checks that the agent lacks. Those of a service that it lacks too are left out: they go with the service."""
    lists = node.checks
    if lists is None or not node.whole or not isinstance(lists.on_agent, Found) or lists.on_agent.filtered:
        return []
    # Older releases filter silently. An agent that shows a service to the token has also listed its checks.
    return [
        check
        for check in lists.in_catalog
        if check.check_id not in lists.on_agent.value
        and (not check.service_id or isinstance(lists.services.get(check.service_id), Found))
    ]


def as_difference(check: HealthCheck) -> Difference:
    return Difference(check.check_id, None, Reason.CHECK_GHOST, version=check.create_index)


def judge_checks(evidence: Evidence) -> Iterator[Finding]:
    for check in only_in_catalog(evidence.node):
        if evidence.lasting.get(check.check_id) == as_difference(check):
            allocation, record = owner_of(check.service_id)[1], check.model_dump(by_alias=True)
            subject = (evidence.node.name, check.check_id, check.service_name, allocation)
            yield Finding(*subject, *_decide(check, evidence), kind=Kind.CHECK, record=record)


def _decide(check: HealthCheck, evidence: Evidence) -> tuple[Verdict, Reason, str]:
    detail = f"the agent does not have this check, and the catalog has it as {check.status}"
    if check.status == "critical":
        detail += f", which keeps traffic from {'its service' if check.service_id else 'the whole node'}"
    of_nomad = owner_of(check.service_id)[0] in {Owner.ALLOCATION, Owner.NOMAD_AGENT}
    if not (of_nomad and check.check_id.startswith(_NOMAD_PREFIX)):
        return Verdict.KEEP, Reason.NOT_OURS, f"{detail}; `remove {shlex.quote(check.check_id)}` clears it"
    if not evidence.policy.covers(evidence.node.name, check.service_name):
        return Verdict.KEEP, Reason.EXCLUDED, f"{detail}; left out by the `include` or `exclude` setting"
    return Verdict.REMOVE, Reason.CHECK_GHOST, detail
