"""What the Nomad token can and cannot see and do. Reads are tried; for the rest, its policies are read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from reconciler.clients.api import quoted
from reconciler.clients.diagnosis import NomadToken, OwnToken, Rules, nomad_rules
from reconciler.clients.nomad import DELETE_RECORDS, NODE_READ, READ_JOB, Nomad
from reconciler.clients.nomad_drain import NODE_WRITE
from reconciler.doctor.check import CheckResult, add_rules, fault, ok, skipped, warning
from reconciler.model.plural import few_of
from reconciler.model.read import Fault, Found

_NAME = "nomad rights"


async def check_nomad_rights(nomad: Nomad, token: OwnToken, *, drains: bool, sweeps: bool) -> list[CheckResult]:
    """`drains` says that this host is set up to drain itself, or to restore its eligibility.

    `sweeps` says that records are to be removed from Nomad's own registry.
    """
    if isinstance(token, NomadToken) and token.type == "management":
        shipped = "nomad-drain.hcl" if drains else "nomad-read.hcl"
        if sweeps:
            shipped += " with nomad-registry.hcl"
        fix = f"no command needs one; give it the shipped policy {shipped} instead"
        return [warning(_NAME, "it is a management token", fix)]
    checks, held = [], []
    nodes, allocations = await nomad.nodes('ID == ""'), await nomad.reads_some_namespace()
    for what, read, needed in (("read nodes", nodes, NODE_READ), ("read allocations", allocations, READ_JOB)):
        if isinstance(read, Found):
            held.append(what)
        elif read.fault is Fault.DENIED:
            checks.append(fault(_NAME, f"it cannot {what}", add_rules(needed)))

    policies = await nomad_rules(nomad, token) if isinstance(token, NomadToken) else None
    if isinstance(policies, Found):
        if isinstance(allocations, Found):
            checks += _namespaces(policies.value)
        node = {rules.node.policy for rules in policies.value if rules.node}
        if "write" in node and "deny" not in node:
            held.append("drain any node and restore its eligibility")
        elif drains:
            fix = f"run `consul-reconciler setup` if that made the token, or {add_rules(NODE_WRITE)}"
            checks.append(fault(_NAME, "it cannot drain this node or restore its eligibility", fix))
        if sweeps and _deletes_records(policies.value):
            held.append("remove records from Nomad's registry")
        elif sweeps:
            checks.append(fault(_NAME, "it cannot remove records from every namespace", add_rules(DELETE_RECORDS)))
    elif drains or sweeps:
        needed = NODE_WRITE if drains else DELETE_RECORDS
        checks.append(skipped(_NAME, f"its policies cannot be read; make sure that they have {needed}"))
    return [ok(_NAME, f"it can {', '.join(held)}"), *checks] if held else checks


def _capabilities(policies: Sequence[Rules]) -> dict[str, set[str]]:
    capabilities: defaultdict[str, set[str]] = defaultdict(set)
    for grant in (grant for rules in policies for grant in rules.namespaces):
        capabilities[grant.name].update(grant.capabilities)
    return capabilities


def _deletes_records(policies: Sequence[Rules]) -> bool:
    """Whether it may wherever it sees them."""
    readable = [held for held in _capabilities(policies).values() if "read-job" in held and "deny" not in held]
    return bool(readable) and all(held & {"delete-service-registration", "submit-job"} for held in readable)


def _namespaces(policies: Sequence[Rules]) -> Iterator[CheckResult]:
    """Warns of hidden namespaces. Nomad filters lists silently, and the closest rule replaces all wider ones."""
    capabilities = _capabilities(policies)
    readable = [pattern for pattern, held in capabilities.items() if "read-job" in held and "deny" not in held]
    if "*" not in capabilities:
        detail = f"it reads only the namespaces {few_of(readable)}; entries of any other are held"
        yield warning(_NAME, detail, add_rules(READ_JOB))
    for pattern in sorted(capabilities.keys() - set(readable)):
        detail = f"its rule for the namespace {pattern} replaces any wider one, and does not allow read-job"
        needed = f'namespace {quoted(pattern)} {{ capabilities = ["read-job"] }}'
        fix = f"drop the `deny`, for {needed}" if "deny" in capabilities[pattern] else add_rules(needed)
        yield warning(_NAME, detail, fix)
