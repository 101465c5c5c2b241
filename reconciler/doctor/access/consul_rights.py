"""What the Consul token can and cannot see and do. It asks Consul about each right, and tries none."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from reconciler.clients.consul import (
    ACL_WRITE,
    AGENT_READ,
    NODE_READ,
    NODE_WRITE,
    OPERATOR_WRITE,
    SERVICE_READ,
    Consul,
    rule,
)
from reconciler.config.settings import Settings
from reconciler.doctor.check import CheckResult, Severity, add_rules, ok, skipped, warning
from reconciler.model.entry import Owner, owner_of
from reconciler.model.finding import Reason
from reconciler.model.observation import PAUSE_KEY
from reconciler.model.plural import few_of
from reconciler.model.policy import Scope
from reconciler.model.read import Unknown
from reconciler.model.report import Report

_Right = tuple[str, str, str]  # Resource, name and access.
_NAME = "consul rights"
_ANY = "?"  # No rule for one name matches it, only a rule for a prefix.
_SERVICE_WRITE = rule("service_prefix", "", "write")
_MANAGE: _Right = ("acl", "", "write")
_RULES_SHOWN = 10


@dataclass(frozen=True, slots=True)
class _Need:
    what: str
    rights: tuple[_Right, ...]
    rule: str
    without: Severity = Severity.FAULT


def _needs(settings: Settings, node: str) -> Iterator[_Need]:
    cluster = settings.scope is Scope.CLUSTER
    yield _Need("read the agent", (("agent", node, "read"),), AGENT_READ)
    what, name = ("read every node", _ANY) if cluster else ("read this node", node)
    yield _Need(what, (("node", name, "read"),), NODE_READ)
    covered = tuple(("service", name, "read") for name in _covered_names(settings))
    yield _Need("read every service that it covers", covered, SERVICE_READ)
    yield _Need("see the pause key", (("key", PAUSE_KEY, "read"),), rule("key", PAUSE_KEY, "read"), Severity.WARNING)
    if cluster:
        # Only the daemon takes the lock.
        key = settings.cluster.lock_key or f"consul-reconciler/leader/{_ANY}"
        lock = rule("key", key, "write") if settings.cluster.lock_key else rule("key_prefix", key[:-1], "write")
        session = rule("session_prefix", "", "write")
        yield _Need("open the session that `run` needs", (("session", node, "write"),), session, Severity.WARNING)
        yield _Need("take the lock that `run` needs", (("key", key, "write"),), lock, Severity.WARNING)
        if settings.revoke_tokens:
            yield _Need("revoke tokens", (_MANAGE,), ACL_WRITE)
        if settings.prune_nodes:
            rights = (("node", _ANY, "write"), ("operator", "", "write"))
            yield _Need("prune nodes", rights, f"{NODE_WRITE} {OPERATOR_WRITE}")


def _covered_names(settings: Settings) -> list[str]:
    return [re.sub(r"[*?\[].*", _ANY, pattern) for pattern in settings.include.services] or [_ANY]


async def check_consul_rights(
    consul: Consul, settings: Settings, node: str | None, report: Report
) -> list[CheckResult]:
    """`node` is the agent's node name, if the token may read that."""
    needs = list(_needs(settings, node or _ANY))
    # Without Nomad, only the declared names are ever written.
    owners = {Owner.DECLARED} if settings.no_nomad else set(Owner) - {Owner.OTHER}
    ours = (finding for finding in report.entries if owner_of(finding.id)[0] in owners)
    present = sorted({finding.service for finding in ours if finding.reason is not Reason.EXCLUDED})
    future = [] if settings.no_nomad else _covered_names(settings)
    writes = [("service", service, "write") for service in (*present, *future)]
    needed = [right for need in needs for right in need.rights]
    asked = [*needed, *writes, _MANAGE]
    read = await consul.allowed(asked)
    if isinstance(read, Unknown):
        return [skipped(_NAME, f"Consul did not list the token's rights: {read.cause}")]
    granted = set(compress(asked, read.value))

    held = [need.what for need in needs if granted.issuperset(need.rights)]
    lacking = [need for need in needs if need.what not in held]
    checks = [CheckResult(_NAME, need.without, f"it cannot {need.what}", add_rules(need.rule)) for need in lacking]
    if not granted.issuperset(writes):
        refused = [service for service in present if ("service", service, "write") not in granted]
        checks.append(_cannot_remove(refused, settings, writes_some=not granted.isdisjoint(writes)))
    elif writes:
        held.append("remove entries")
    if _MANAGE in granted and _MANAGE not in needed:
        policy = "declared" if settings.no_nomad and settings.jobs else settings.scope
        fix = f"only `identities` and revoking tokens need that; give it the shipped policy consul-{policy}.hcl instead"
        checks.append(warning(_NAME, "it may write ACLs, and so grant itself anything", fix))
    return [ok(_NAME, f"it can {', '.join(held)}"), *checks] if held else checks


def _cannot_remove(refused: Sequence[str], settings: Settings, *, writes_some: bool) -> CheckResult:
    status = Severity.WARNING if settings.dry_run else Severity.FAULT
    if not writes_some and not settings.no_nomad:
        detail = "it cannot remove any entry, so it only serves `plan`"
        return CheckResult(_NAME, status, detail, add_rules(_SERVICE_WRITE))
    if not refused:
        detail = "it can remove the entries that are here now, but not those of every service"
        return warning(_NAME, detail, f"list the services in `include`, or {add_rules(_SERVICE_WRITE)}")
    rules = " ".join(rule("service", s, "write") for s in refused) if len(refused) <= _RULES_SHOWN else _SERVICE_WRITE
    detail = f"it cannot remove entries of {few_of(refused)}"
    return CheckResult(_NAME, status, detail, f"`exclude` them, or {add_rules(rules)}")
