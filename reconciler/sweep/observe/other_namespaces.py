"""Only Consul's default namespace is reconciled. A report says so where there are others, and calls nothing missing."""

from dataclasses import replace

from reconciler.clients.consul import Consul, node_services_path
from reconciler.clients.consul_self import ConsulAgent
from reconciler.model.entry import Owner, owner_of
from reconciler.model.finding import Finding, Reason, Verdict
from reconciler.model.jobs.desired import registration_of
from reconciler.model.observation import Difference
from reconciler.model.payload import Payload, Slice
from reconciler.model.plural import few_of
from reconciler.model.policy import Scope
from reconciler.model.read import Found, Unknown
from reconciler.model.report import Report

_READ_ALL = 'namespace_prefix "" { node_prefix "" { policy = "read" } service_prefix "" { policy = "read" } }'
DEFAULT = frozenset({"", "default"})


class _Service(Payload):
    id: str
    namespace: str = ""


class _NodeServices(Payload):
    services: Slice[_Service] = ()


async def note_other_namespaces(consul: Consul, agent: ConsulAgent, report: Report) -> Report:
    listed, unseen = await _read(consul, agent, report.scope)
    missing = [finding for finding in report.findings if finding.verdict is Verdict.MISSING]
    # The job names its namespace at once, also while its service does not yet count as missing.
    unsettled = report.observation.unsettled if report.observation else {}
    lacking: list[Finding | Difference] = [*missing, *(d for d in unsettled if d.reason is Reason.NOT_REGISTERED)]
    elsewhere = {**{f.id: name for f in lacking if (name := _named_by_job(report, f))}, **listed}
    if not elsewhere and not unseen:
        return report
    unjudged = {finding.id: finding.service for finding in missing if unseen or finding.id in elsewhere}
    parts = [f"Nomad also registers in {few_of(elsewhere.values())}" if elsewhere else "", unseen]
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


async def _read(consul: Consul, agent: ConsulAgent, scope: Scope) -> tuple[dict[str, str], str]:
    """Returns the namespace of each entry outside the default one, by ID, and why there may be more."""
    # Only Consul Enterprise has namespaces. The others answer 400 to `ns`.
    if not agent.config.enterprise:
        return {}, ""
    if scope is Scope.CLUSTER:  # No request lists the services of every namespace on every node.
        return {}, "this is Consul Enterprise, and cluster scope does not look for others"
    path = node_services_path(agent.config.node_name)
    read = await consul.get(path, _NodeServices, needs=_READ_ALL, query={"ns": "*"})
    if isinstance(read, Unknown):
        return {}, f"the others could not be read ({read})"
    nomads = (s for s in read.value.services if owner_of(s.id)[0] in {Owner.ALLOCATION, Owner.NOMAD_AGENT})
    hidden = f"the token cannot see this node's entries in every namespace (that takes {_READ_ALL})"
    return {s.id: s.namespace for s in nomads if s.namespace not in DEFAULT}, hidden if read.filtered else ""
