"""What was read about one instance of a service, and what each step of a request's way to it found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from reconciler.model.address import Address, Dial
from reconciler.model.agent_settings import AgentSettings
from reconciler.model.allocation import Allocation, NomadNode, Port
from reconciler.model.entry import HealthCheck
from reconciler.model.finding import Finding, Kind, Reason, Verdict
from reconciler.model.jobs.desired import Registration
from reconciler.model.network import NOT_READ, Network
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.model.report import Report

READINESS_CHECK = "_reconciler-ready-"  # The start of the ID of a check that the daemon adds.
ONLY_ON_ITS_HOST = Unknown(Fault.LOCAL, "only node scope on its host can see this")
TASK_WAS_DOWN = Unknown(Fault.LOCAL, "its port is not tried while its task is not running")
Key = tuple[Kind, str, str]  # With the node and the ID.


def key_of(finding: Finding) -> Key:
    return finding.kind, finding.node, finding.id


class CheckState(HealthCheck):
    output: str = ""  # It may hold secrets.


class FailingSince(NamedTuple):
    time: float
    exact: bool  # The daemon saw it begin. Else it was failing already.
    modify_index: int  # The catalog's for the check. If that has moved unwatched, the check may have passed in between.


@dataclass(slots=True)
class Instance:
    """One registration, whether or not it exists yet."""

    finding: Finding  # The pass's.
    agent: AgentSettings
    clock: float  # Unix time.
    judged: bool = True  # False if the pass has no finding on it, and `finding` only names it.
    address: Address | None = None
    listed: bool | None = None  # Whether the catalog, or Nomad's registry, has it. None if that was not read.
    allocation: Allocation | None = None  # A DetailedAllocation once it is in doubt.
    client: NomadNode | None = None
    declared: Registration | None = None
    checks: FoundOrUnknown[Sequence[CheckState]] = NOT_READ  # The catalog's, with its node's; or Nomad's own.
    agent_checks: FoundOrUnknown[Sequence[CheckState]] = ONLY_ON_ITS_HOST
    failing_since: Mapping[str, FailingSince] = field(default_factory=dict)  # By check ID.
    passed_at: float = 0.0  # When all its checks were last seen to pass.
    network: FoundOrUnknown[Network] = ONLY_ON_ITS_HOST
    resolves: FoundOrUnknown[bool] = ONLY_ON_ITS_HOST
    sidecar: "Instance | None" = None

    @property
    def in_consul(self) -> bool:
        return self.finding.kind is Kind.SERVICE

    @property
    def mapping(self) -> Port | None:
        """The allocation's port that it advertises."""
        ports = self.allocation.ports if self.allocation else ()
        return next((port for port in ports if (port.host_ip, port.value) == self.address), None)

    @property
    def inner_port(self) -> int:
        """Where its task should listen."""
        mapping = self.mapping
        return mapping.to if mapping and mapping.to > 0 else self.address.port if self.address else 0

    @property
    def answers(self) -> bool:
        """Whether its port was seen to accept TCP, or to have a UDP socket."""
        if not (isinstance(self.network, Found) and self.address):
            return False
        dial, _, host, tasks, _ = self.network.value
        in_a_task = any(self.inner_port in space.udp for space in tasks or filter(None, [host]))
        return dial is Dial.ACCEPTED or in_a_task or (host is not None and self.address.port in host.udp)


class State(StrEnum):
    OK = "ok"
    FAILS = "fails"
    CHANGING = "changing"  # It takes no traffic, as is right for what starts or stops.
    NOT_CHECKED = "not checked"


class Result(NamedTuple):
    """Of one step."""

    state: State
    text: str
    reason: Reason | None = None  # Set if it fails.
    cure: str = ""
    output: str = ""  # A check's.
    certain: bool = False  # No ordinary change looks like this, so it need not be seen to last.


@dataclass(frozen=True)
class Diagnosis:
    """The findings on live services that get no traffic. The planner never sees them."""

    findings: Mapping[Key, Finding] = field(default_factory=dict)
    without_traffic: frozenset[str] = frozenset()  # The services of which no instance takes any.
    warnings: tuple[str, ...] = ()

    def added_to(self, report: Report) -> Report:
        """They only ever take the place of a finding that has nothing to say, or no cause to give."""
        if not (self.findings or self.warnings) or report.observation is None:
            return report
        rest, findings = dict(self.findings), []
        for finding in report.findings:
            own = rest.pop(key_of(finding), None) if rest else None
            if own and may_be_diagnosed(finding) and own.verdict is finding.verdict:
                findings.append(replace(finding, reason=own.reason, detail=own.detail, output=own.output))
            else:
                findings.append(finding)
        # The pass has no finding on what is not registered yet, nor in node scope on Nomad's own registry.
        findings += [own for own in rest.values() if own.entry is None and own.record is None]
        return replace(report, findings=tuple(findings), warnings=(*report.warnings, *self.warnings))


def may_be_diagnosed(finding: Finding) -> bool:
    plain = {(Verdict.KEEP, Reason.ALLOCATION_LIVE), (Verdict.MISSING, Reason.NOT_REGISTERED)}
    return (finding.verdict, finding.reason) in plain and finding.allocation is not None
