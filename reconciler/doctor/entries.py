"""What a pass finds: where Nomad, the agent and the catalog disagree and why, and what holds removals back."""

import asyncio
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from reconciler.clients.consul import rule
from reconciler.doctor.access.versions import before, release_of
from reconciler.doctor.check import CheckResult, Severity, fault, ok, skipped, warning
from reconciler.doctor.links import OWN_TOKEN, check_links, cut_off_from_consul
from reconciler.model.allocation import Allocation
from reconciler.model.entry import Layer
from reconciler.model.finding import NO_TRAFFIC, NOT_AS_DECLARED, Finding, Kind, Outcome, Reason, Verdict
from reconciler.model.jobs.desired import registration_of
from reconciler.model.mode import Mode
from reconciler.model.observation import PAUSE_KEY
from reconciler.model.plural import few_of
from reconciler.model.policy import Scope
from reconciler.model.read import Found
from reconciler.model.report import Report
from reconciler.plan.evidence import Evidence
from reconciler.sweep.sweep import Sweep

_SETTLE_TIME = 1.0  # Longer than a registration takes to travel from Nomad to the catalog.


async def confirmed_disagreements(sweep: Sweep) -> tuple[Report, list[Finding]]:
    """Runs a read-only pass. Returns its report, and the disagreements that a second pass confirms."""
    report = await sweep.run(Mode(read_only=True))
    if not (first := _disagreements(report)):
        return report, []
    await asyncio.sleep(_SETTLE_TIME)
    report = await sweep.run(Mode(read_only=True))
    return report, [finding for key, finding in _disagreements(report).items() if key in first]


def check_entries(
    report: Report, confirmed: Sequence[Finding], nodes: Sequence[Evidence], consul_release: str, *, acls: bool
) -> Iterator[CheckResult]:
    if report.observation is None or not any(evidence.node.whole for evidence in nodes):
        yield skipped("entries", "Consul's entries could not be read")
        return
    if isinstance(report.observation.nomad.nodes, Found):
        yield from check_links(nodes)
    else:
        yield skipped("link", "Nomad's nodes were not read")
    if report.scope is Scope.CLUSTER:
        yield skipped("ghosts", "only node scope can compare an agent with the catalog and with Nomad")
    else:
        [here] = nodes
        for check in (
            *_ghosts(confirmed, here, report, consul_release, acls),
            *_registrations(confirmed, here, report, acls),
        ):
            partial = check.status is Severity.OK and not report.complete  # Then finding nothing proves nothing.
            yield skipped(check.name, "not everything could be seen") if partial else _qualified(check, report)
    yield from _not_as_declared(report)
    yield from (_qualified(check, report) for check in _removals(report))
    if report.namespace_limit:
        fix = "look for stale entries there yourself, as with `consul catalog services -namespace NAME`"
        yield warning("namespaces", report.namespace_limit, fix)


def _qualified(check: CheckResult, report: Report) -> CheckResult:
    limited = check.status is Severity.OK and report.namespace_limit
    return ok(check.name, f"in the default namespace, {check.detail}") if limited else check


def _disagreements(report: Report) -> dict[str, Finding]:
    """The services that Nomad, the agent or the catalog lacks, by ID. Any change looks like this for a moment."""
    if report.scope is not Scope.NODE or report.observation is None:
        return {}
    [node] = report.observation.nodes
    return {
        f.id: f
        for f in report.entries
        if f.verdict is Verdict.MISSING
        # Consul's servers put their own `consul` entry straight into the catalog.
        or (f.entry and node.agent_lacks(f.id) and f.id != "consul")
        or (f.entry and node.whole and Layer.CATALOG not in f.entry.layers and not f.stale)
    }


def _ghosts(
    confirmed: Sequence[Finding], evidence: Evidence, report: Report, consul_release: str, acls: bool
) -> Iterator[CheckResult]:
    entries = [f for f in confirmed if f.entry and Layer.AGENT not in f.entry.layers]
    checks = report.of_kind(Kind.CHECK)
    why, fix = _why_not_deleted(evidence.node.name, consul_release, acls)
    for what, ghosts in (("entries", entries), ("checks", checks)):
        if ghosts:
            names = few_of(f.service or "the node" for f in ghosts)
            detail = f"the catalog has {what} of {names} that the agent lacks: {why}"
            yield fault("ghosts", detail, "; ".join([*_how_to_clear(ghosts), fix]))
    if entries or checks:
        return
    lists = evidence.node.checks
    if lists and isinstance(lists.on_agent, Found) and not lists.on_agent.filtered:
        yield ok("ghosts", "the catalog has nothing that the agent lacks")
    else:
        yield ok("ghosts", "the catalog has no service that the agent lacks; its checks could not all be compared")


def _how_to_clear(ghosts: Sequence[Finding]) -> list[str]:
    manual = [f.id for f in ghosts if not f.stale and f.reason not in {Reason.ALLOCATION_LIVE, *NOT_AS_DECLARED}]
    steps = ["`sync` removes those that are stale"] if any(f.stale for f in ghosts) else []
    if manual:
        steps.append(f"clear each that no longer runs, as in `consul-reconciler remove {shlex.quote(manual[0])}`")
    return steps


def _not_as_declared(report: Report) -> Iterator[CheckResult]:
    for reason in sorted(NOT_AS_DECLARED.difference(NO_TRAFFIC)):
        if kept := [f for f in report.notable if f.verdict is Verdict.KEEP and f.reason is reason]:
            cause, _, cure = kept[0].detail.rpartition("; ")
            yield warning("services", f"{reason} for {few_of(f.service for f in kept)}: {cause}", cure)


def _why_not_deleted(node: str, consul_release: str, acls: bool) -> tuple[str, str]:
    """Which token the agent deletes with depends on its release. Only its log has the refusal itself."""
    if not acls:
        why = "they were written straight into the catalog, or the agent's delete did not reach the servers"
        return why, "the agent's next full sync should drop them; if not, see its log"
    logged = "the agent logs `Service deregistration blocked by ACLs`"
    agent_token = f"give the agent's own token (acl.tokens.agent) {rule('node', node, 'write')}"
    if not before(consul_release, (1, 15)):
        return f"the agent deletes with its own token, which is gone or may not write this node ({logged})", agent_token
    why = f"the agent deletes with the token that registered each, which was probably revoked ({logged})"
    return why, "to prevent it, revoke a token only after its services are gone, or upgrade Consul to 1.15"


def _registrations(
    confirmed: Sequence[Finding], evidence: Evidence, report: Report, acls: bool
) -> Iterator[CheckResult]:
    name = "registrations"
    missing = sorted(
        (f for f in confirmed if f.reason is Reason.NOT_REGISTERED and f.verdict is Verdict.MISSING),
        key=lambda f: f.service,
    )
    unsynced = [f for f in confirmed if f.entry and Layer.CATALOG not in f.entry.layers]
    diagnosed = {f.id: f for f in report.entries if f.verdict is Verdict.MISSING and f.reason in NO_TRAFFIC}
    if refused := [diagnosed[f.id] for f in missing if f.id in diagnosed]:
        cause, _, cure = refused[0].detail.rpartition("; ")
        yield fault(name, f"Nomad has not registered {few_of(f.service for f in refused)}: {cause}", cure)
    if missing := [finding for finding in missing if finding.id not in diagnosed]:
        fix = _fix_for_missing(missing, evidence, report) if acls else "Nomad's log has Consul's refusal"
        yield fault(name, f"Nomad runs {few_of(f.service for f in missing)} and has not registered it", fix)
    by_fix = defaultdict(list)
    for finding in unsynced:
        by_fix[_owner_of_stored_token(finding, evidence) is not None].append(finding)
    for findings in by_fix.values():
        detail = f"the agent holds {few_of(f.service for f in findings)} and has not put it in the catalog"
        fix = "the token that registered it is probably gone; register it again with a valid one, or restart Nomad"
        allocation = _owner_of_stored_token(findings[0], evidence)
        fix = _replace(allocation) if allocation else fix
        yield fault(name, detail, fix if acls else "see in the Consul agent's log why it cannot reach its servers")
    if not (missing or unsynced or diagnosed):
        yield ok(name, "every expected service is registered")


def _fix_for_missing(missing: Sequence[Finding], evidence: Evidence, report: Report) -> str:
    if cut_off_from_consul(evidence):
        return f"repair {OWN_TOKEN}, and restart Nomad"
    fix = f"check that {OWN_TOKEN}, or the workload's, is valid and has {rule('service', missing[0].service, 'write')}"
    clients = evidence.link.ready if evidence.link else ()
    if any(before(release_of(client), (1, 9, 1)) for client in clients) and any(f.stale for f in report.entries):
        return f"run `sync`: before 1.9.1, one entry that Nomad cannot remove blocks the rest; or {fix}"
    fix += "; Nomad's log has Consul's refusal"
    allocation = next(filter(None, (_owner_of_stored_token(finding, evidence) for finding in missing)), None)
    return f"{fix}; {_replace(allocation)}" if allocation else fix


def _owner_of_stored_token(finding: Finding, evidence: Evidence) -> Allocation | None:
    """From 1.10.5 a client stores a workload identity's token, and reuses it after a restart without checking it."""
    nomad = evidence.observation.nomad
    read = nomad.allocation(finding.allocation or "")
    if not isinstance(read, Found) or not (found := registration_of(finding.id, read.value, nomad.known_nodes)):
        return None
    client = nomad.known_nodes[read.value.node_id]
    return read.value if found.service.identity and not before(release_of(client), (1, 10, 5)) else None


def _replace(allocation: Allocation) -> str:
    return (
        "if its workload identity's token was revoked, only a new allocation gets another, since Nomad reuses it "
        f"after a restart: as in `nomad alloc stop -namespace {shlex.quote(allocation.namespace)} {allocation.id}`"
    )


def _removals(report: Report) -> Iterator[CheckResult]:
    name = "entries"
    if stale := [f for f in report.entries if f.stale]:
        detail = f"{len(stale)} of {len(report.entries)} are stale: {few_of(f.service for f in stale)}"
        yield warning(name, detail, "`plan` shows them; `sync` or the daemon removes them")
    elif report.complete:
        yield ok(name, f"none of {len(report.entries)} is stale")
    if held := [f for f in report.held if f.reason in {Reason.STILL_SERVING, Reason.UNCONFIRMED}]:
        detail = f"entries of {few_of(f.service for f in held)} are held; {held[0].service}: {held[0].detail}"
        yield warning("holds", detail, f"see `consul-reconciler explain {shlex.quote(held[0].id)}`")
    if returned := [f for f in report.entries if f.outcome is Outcome.RETURNED]:
        yield fault(name, f"entries of {few_of(f.service for f in returned)} keep coming back", returned[0].detail)
    if report.paused:
        yield warning("brakes", "removals are paused", f"to resume: consul kv delete {PAUSE_KEY}")
    if report.breaker:
        cause, _, fix = report.breaker.rpartition("; ")
        yield warning("brakes", f"the breaker is open: {cause}", fix)
