"""What each token can and cannot see and do. Nothing is tried: Consul is asked, and Nomad's policies are read."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reconciler.clients.api import quoted
from reconciler.clients.consul import AGENT_READ, NODE_READ, SERVICE_READ, Consul, rule
from reconciler.clients.diagnosis import NomadToken, Rules, Token, nomad_rules
from reconciler.clients.nomad import NODE_READ as READ_NODES
from reconciler.clients.nomad import READ_JOB, Nomad
from reconciler.config.settings import Settings
from reconciler.core.entry import Owner, owner_of
from reconciler.core.finding import Reason
from reconciler.core.observation import PAUSE_KEY
from reconciler.core.policy import Scope
from reconciler.core.read import Fault, Found, Listing, Unknown
from reconciler.core.report import Report
from reconciler.doctor.check import Check, Status, fault, ok, skipped, some, warning

Right = tuple[str, str, str]  # Resource, name and access.
ANY = "?"  # No rule for one name matches it, only a rule for a prefix.
SERVICE_WRITE = 'service_prefix "" { policy = "write" }'
NODE_WRITE = 'node { policy = "write" }'
_AT_ONCE = 64  # Consul's limit.
_RULES_SHOWN = 10


@dataclass(frozen=True, slots=True)
class _Need:
    what: str
    rights: tuple[Right, ...]
    rule: str
    without: Status = Status.FAULT


def _add(rules: str) -> str:
    return f"add to its policy: {rules}"


def _needs(settings: Settings, node: str) -> Iterator[_Need]:
    cluster = settings.scope is Scope.CLUSTER
    yield _Need("read the agent", (("agent", node, "read"),), AGENT_READ)
    seen = ("every node", ANY) if cluster else ("this node", node)
    yield _Need(f"read {seen[0]}", (("node", seen[1], "read"),), NODE_READ)
    covered = tuple(("service", name, "read") for name in _covered_names(settings))
    yield _Need("read every service that it covers", covered, SERVICE_READ)
    yield _Need("see the pause key", (("key", PAUSE_KEY, "read"),), rule("key", PAUSE_KEY, "read"), Status.WARNING)
    if cluster:
        # Only the daemon takes the lock.
        key = settings.cluster.lock_key or f"consul-reconciler/leader/{ANY}"
        lock = rule("key", key, "write") if settings.cluster.lock_key else rule("key_prefix", key[:-1], "write")
        session = rule("session_prefix", "", "write")
        yield _Need("open the session that `run` needs", (("session", node, "write"),), session, Status.WARNING)
        yield _Need("take the lock that `run` needs", (("key", key, "write"),), lock, Status.WARNING)
    if settings.revoke_tokens:
        yield _Need("revoke tokens", (("acl", "", "write"),), 'acl = "write"')


def _covered_names(settings: Settings) -> list[str]:
    return [re.sub(r"[*?\[].*", ANY, pattern) for pattern in settings.include.services] or [ANY]


async def check_consul_rights(consul: Consul, settings: Settings, node: str, report: Report) -> list[Check]:
    name, needs = "consul rights", list(_needs(settings, node))
    # Without Nomad, only the declared names are ever written.
    owners = {Owner.DECLARED} if settings.no_nomad else set(Owner) - {Owner.OTHER}
    ours = (finding for finding in report.findings if owner_of(finding.id)[0] in owners)
    present = sorted({finding.service for finding in ours if finding.reason is not Reason.EXCLUDED})
    to_come = [] if settings.no_nomad else _covered_names(settings)
    writes = [("service", service, "write") for service in (*present, *to_come)]
    manage = ("acl", "", "write")
    read = await _granted(consul, [*(right for need in needs for right in need.rights), *writes, manage])
    if isinstance(read, Unknown):
        return [skipped(name, f"Consul would not say: {read.cause}")]
    granted = read.value

    held = [need.what for need in needs if granted.issuperset(need.rights)]
    checks = [Check(name, n.without, f"it cannot {n.what}", _add(n.rule)) for n in needs if n.what not in held]
    if granted.issuperset(writes):
        held += ["remove entries"] if writes else []
    else:
        refused = [service for service in present if ("service", service, "write") not in granted]
        checks.append(
            _cannot_remove(name, refused, settings.no_nomad or not granted.isdisjoint(writes), settings.dry_run)
        )
    if manage in granted and not (settings.revoke_tokens or settings.jobs):
        checks.append(_too_strong(name, "it may write ACLs, and so grant itself anything", f"consul-{settings.scope}"))
    return [ok(name, f"it can {', '.join(held)}"), *checks] if held else checks


async def _granted(consul: Consul, rights: Sequence[Right]) -> Listing[set[Right]]:
    granted = set()
    for start in range(0, len(rights), _AT_ONCE):
        asked = rights[start : start + _AT_ONCE]
        read = await consul.allowed(asked)
        if isinstance(read, Unknown):
            return read
        granted |= {right for right, allowed in zip(asked, read.value, strict=False) if allowed}
    return Found(granted)


def _cannot_remove(name: str, refused: Sequence[str], writes_some: bool, dry_run: bool) -> Check:
    status = Status.WARNING if dry_run else Status.FAULT
    if not writes_some:
        return Check(name, status, "it cannot remove any entry, so it only serves `plan`", _add(SERVICE_WRITE))
    if not refused:
        detail = "it can remove the entries that are here now, but not those of every service"
        return warning(name, detail, f"list the services in `include`, or {_add(SERVICE_WRITE)}")
    rules = " ".join(rule("service", s, "write") for s in refused) if len(refused) <= _RULES_SHOWN else SERVICE_WRITE
    return Check(name, status, f"it cannot remove entries of {some(refused)}", f"`exclude` them, or {_add(rules)}")


def _too_strong(name: str, detail: str, policy: str) -> Check:
    return warning(name, detail, f"no use needs that; give it the shipped policy {policy}.hcl instead")


async def check_nomad_rights(nomad: Nomad, token: Token, drains: bool) -> list[Check]:
    """`drains`: this host is set up to drain itself, or to restore its eligibility."""
    name = "nomad rights"
    if isinstance(token, NomadToken) and token.type == "management":
        return [_too_strong(name, "it is a management token", "nomad-drain" if drains else "nomad-read")]
    checks, held = [], []
    for what, read, needed in (
        ("read nodes", await nomad.nodes('ID == ""'), READ_NODES),
        ("read allocations", await nomad.reads_some_namespace(), READ_JOB),
    ):
        if isinstance(read, Found):
            held.append(what)
        elif read.fault is Fault.DENIED:
            checks.append(fault(name, f"it cannot {what}", _add(needed)))

    policies = await nomad_rules(nomad, token) if isinstance(token, NomadToken) else None
    if isinstance(policies, Found):
        checks += _namespaces(name, policies.value) if "read allocations" in held else ()
        node = {rules.node.policy for rules in policies.value if rules.node}
        if "write" in node and "deny" not in node:
            held.append("drain any node and restore its eligibility")
        elif drains:
            checks.append(fault(name, "it cannot drain this node or restore its eligibility", _add(NODE_WRITE)))
    elif drains:
        checks.append(skipped(name, f"its policies cannot be read; make sure that they have {NODE_WRITE}"))
    return [ok(name, f"it can {', '.join(held)}"), *checks] if held else checks


def _namespaces(name: str, policies: Sequence[Rules]) -> Iterator[Check]:
    """Nothing marks a list that Nomad has shortened, and the closest rule replaces all wider ones."""
    capabilities: defaultdict[str, set[str]] = defaultdict(set)
    for grant in (grant for rules in policies for grant in rules.namespaces):
        capabilities[grant.name].update(grant.capabilities)
    readable = [pattern for pattern, held in capabilities.items() if "read-job" in held and "deny" not in held]
    if "*" not in capabilities:
        detail = f"it reads only the namespaces {some(readable)}; entries of any other are held"
        yield warning(name, detail, _add(READ_JOB))
    for pattern in sorted(capabilities.keys() - set(readable)):
        detail = f"its rule for the namespace {pattern} replaces any wider one, and does not allow read-job"
        needed = f'namespace {quoted(pattern)} {{ capabilities = ["read-job"] }}'
        yield warning(
            name, detail, f"drop the `deny`, for {needed}" if "deny" in capabilities[pattern] else _add(needed)
        )
