"""Reads the checks of instances: the agent's, the catalog's and Nomad's own. It remembers since when each fails."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from reconciler.clients import consul_health
from reconciler.clients.consul import Consul
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_tasks import NomadCheck, nomad_checks
from reconciler.model.observation import ConsulNode
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.model.traffic import READINESS_CHECK, CheckState, FailingSince, Instance
from reconciler.plan.traffic.checks import SERF_HEALTH

Checks = FoundOrUnknown[list[CheckState]]
_STATUS = {"success": "passing"}  # Nomad's `pending` has no output, as a check of Consul's that has not run.


def share_out(
    checks: Checks, instances: Iterable[Instance]
) -> Iterable[tuple[Instance, FoundOrUnknown[Sequence[CheckState]]]]:
    """Gives each instance its own checks and its node's."""
    by_service = defaultdict[str, list[CheckState]](list)
    for check in checks.value if isinstance(checks, Found) else ():
        by_service[check.service_id].append(check)
    for instance in instances:
        own = [*by_service.get(instance.finding.id, ()), *by_service.get("", ())]
        yield instance, Found(own) if isinstance(checks, Found) else checks


class OwnNodeChecks:
    """While the agent's checks all pass and are as the pass saw them in the catalog, the servers are not asked."""

    def __init__(self, consul: Consul) -> None:
        self._consul = consul
        self._in_catalog: set[tuple[str, str]] | None = None

    def note(self, node: ConsulNode) -> None:
        if node.checks:
            self._in_catalog = {(check.check_id, check.status) for check in node.checks.in_catalog}

    async def read(self, node: ConsulNode) -> tuple[Checks, Checks]:
        """The agent's, and the catalog's."""
        on_agent = await consul_health.on_agent(self._consul)
        if isinstance(on_agent, Found) and node.failing == frozenset() and not node.lost_by_servers:
            passing = {(check.check_id, "passing") for check in on_agent.value}
            if passing == self._in_catalog == {(check.check_id, check.status) for check in on_agent.value}:
                return on_agent, on_agent
        in_catalog = await consul_health.of_node(self._consul, node.name)
        if isinstance(in_catalog, Found):
            self._in_catalog = {(c.check_id, c.status) for c in in_catalog.value if c.check_id != SERF_HEALTH}
        return on_agent, in_catalog


class NomadChecks:
    """Only an allocation's client has their results, and nothing tells of a change."""

    def __init__(self, nomad: Nomad, interval: float, audit: float) -> None:
        self._nomad, self._interval, self._audit = nomad, interval, audit
        self._reads: dict[str, tuple[float, FoundOrUnknown[list[NomadCheck]]]] = {}

    async def refresh(self, allocations: Iterable[str], most: int) -> int:
        """Asks about those that are due, the longest unasked first. Returns how many were never asked about."""
        now, wanted = time.monotonic(), set(allocations)
        reads = self._reads = {key: read for key, read in self._reads.items() if key in wanted}
        due = sorted(wanted - reads.keys())
        due += sorted((key for key in reads if now - reads[key][0] >= self._rest(key)), key=lambda key: reads[key][0])
        for key in due[:most]:
            reads[key] = now, (read := await nomad_checks(self._nomad, key))
            if isinstance(read, Unknown) and read.fault is Fault.UNREACHABLE:
                break
        return len(wanted - reads.keys())

    def _rest(self, allocation: str) -> float:
        read = self._reads[allocation][1]
        return self._audit if read == Found([]) else self._interval * 0.8  # Passes come a little early.

    def unread(self) -> Unknown | None:
        return next((read for _, read in self._reads.values() if isinstance(read, Unknown)), None)

    def failing(self) -> set[str]:
        found = ((key, read.value) for key, (_, read) in self._reads.items() if isinstance(read, Found))
        return {key for key, checks in found if any(check.status != "success" for check in checks)}

    def give(self, instance: Instance) -> None:
        finding = instance.finding
        if (known := self._reads.get(finding.allocation or "")) is None:
            return
        if isinstance(read := known[1], Unknown):
            instance.checks = read
            return
        names = {finding.service, instance.declared.written.name if instance.declared else finding.service}
        instance.checks = Found([_as_state(check, instance) for check in read.value if check.service in names])


def _as_state(check: NomadCheck, instance: Instance) -> CheckState:
    status, output = _STATUS.get(check.status, "critical"), "" if check.status == "pending" else check.output
    if check.status == "failure" and check.status_code:
        output = f"HTTP {check.status_code}: {output}"
    node, service = instance.finding.node, instance.finding.id
    return CheckState(node, check.id, status, check.check, "nomad", service_id=service, output=output)


class CheckTimes:
    """Consul keeps no times."""

    def __init__(self, stored: Mapping[str, FailingSince], *, watches: bool) -> None:
        self._stored, self._watches = stored, watches
        self._failing: dict[str, FailingSince] = {}  # By node and check.
        self._passed: dict[tuple[str, str], float] = {}  # By node and entry.
        self._first_look = True

    def note(self, instances: Iterable[Instance], clock: float) -> None:
        failing, passed = dict[str, FailingSince](), dict[tuple[str, str], float]()
        unread, seen = set[str](), set[str]()
        for instance in instances:
            if not isinstance(instance.checks, Found):
                unread.add(instance.finding.node)
                continue
            checks, key = instance.checks.value, (instance.finding.node, instance.finding.id)
            own = [c.status for c in checks if c.service_id and not c.check_id.startswith(READINESS_CHECK)]
            runs = instance.allocation is not None and instance.allocation.client_status == "running"
            if runs and own and "critical" not in own:
                passed[key] = clock
            elif key in self._passed:
                instance.passed_at = passed[key] = self._passed[key]
            seen |= {f"{key[0]}/{check.check_id}" for check in checks}
            since = {check.check_id: self._since(check, clock) for check in checks if check.status == "critical"}
            failing |= {f"{key[0]}/{check_id}": value for check_id, value in since.items()}
            instance.failing_since = since
            if any(self._stored.get(f"{key[0]}/{check_id}") is value for check_id, value in since.items()):
                instance.passed_at = passed[key] = clock  # A daemon has reported it, so it is not starting.
        # A check that could not be read has not passed.
        failing |= {key: at for key, at in self._failing.items() if key not in seen and key.partition("/")[0] in unread}
        self._failing, self._passed, self._first_look = failing, passed, False

    def _since(self, check: CheckState, clock: float) -> FailingSince:
        key = f"{check.node}/{check.check_id}"
        if known := self._failing.get(key):
            return known._replace(modify_index=check.modify_index)
        if (stored := self._stored.get(key)) and stored.modify_index == check.modify_index != 0:
            return stored
        return FailingSince(clock, self._watches and not self._first_look, check.modify_index)
