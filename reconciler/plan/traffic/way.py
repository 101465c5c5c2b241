"""The way of a request, as one list of steps, and the finding that it leads to."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from reconciler.model.finding import NO_TRAFFIC, Finding, Reason
from reconciler.model.read import Found, Unknown
from reconciler.model.traffic import Instance, Result, State, may_be_diagnosed
from reconciler.plan.traffic.checks import checks_step
from reconciler.plan.traffic.network import network_step
from reconciler.plan.traffic.registration import registration_step
from reconciler.plan.traffic.results import changing, not_checked, ok
from reconciler.plan.traffic.task import task_step


def sidecar_step(instance: Instance) -> Result | None:
    if instance.sidecar is None:
        return None
    way, name = follow(instance.sidecar), f"its sidecar {instance.sidecar.finding.service}"
    if failure := next(iter(way.failures), None):
        text = f"{name} takes no traffic: {way.describe(failure)}"
        return failure._replace(text=text, reason=Reason.SIDECAR_DOWN)
    for state in (State.FAILS, State.CHANGING):
        if result := next((result for result in way.steps.values() if result.state is state), None):
            return Result(state, f"{name}: {result.text}")
    port = way.steps.get("network") or not_checked("it has no address")
    return Result(port.state, f"{name}: {port.text}")


def dns_step(instance: Instance) -> Result | None:
    entry, agent = instance.finding.entry, instance.agent
    if not (entry and entry.parent_service is None and is_offered(instance)):
        return None
    if isinstance(instance.resolves, Unknown):
        return not_checked(instance.resolves)
    name = f"{entry.service}.service.{agent.dns_domain.strip('.')}"
    if instance.resolves.value:
        return ok(f"the agent resolves {name}")
    cause = f"the catalog offers it, but the agent's DNS does not resolve {name}"
    if not agent.acls:
        return Result(State.FAILS, cause, Reason.DNS_UNRESOLVED, "see `dns_config` on the agent, and its log")
    cause += ": DNS reads with the agent's `dns` or `default` token, or else as anonymous, and that may not read it"
    rules = 'service_prefix "" { policy = "read" } and node_prefix "" { policy = "read" }'
    cure = (
        f"give `consul acl set-agent-token dns` (`default` before Consul 1.17) a token with {rules}, "
        "or set `ports.dns = -1` if nothing uses DNS"
    )
    return Result(State.FAILS, cause, Reason.DNS_UNRESOLVED, cure)


def is_offered(instance: Instance) -> bool:
    """Whether those who look the service up are given this instance."""
    if not instance.in_consul:
        return bool(instance.listed)
    checks = instance.checks
    return bool(instance.listed) and isinstance(checks, Found) and all(c.status != "critical" for c in checks.value)


# A step gives None where it does not apply.
STEPS: dict[str, Callable[[Instance], Result | None]] = {
    "task": task_step,
    "network": network_step,
    "checks": checks_step,
    "registration": registration_step,
    "sidecar": sidecar_step,
    "dns": dns_step,
}


@dataclass(frozen=True, slots=True)
class Way:
    instance: Instance
    steps: dict[str, Result]

    @property
    def in_doubt(self) -> bool:
        return any(result.state in {State.FAILS, State.CHANGING} for result in self.steps.values())

    @property
    def takes_traffic(self) -> bool | None:
        """None if it is offered, but nothing was seen to answer at its address."""
        if self.in_doubt:
            return False
        last_hop = self.steps.get("sidecar") or self.steps.get("network")
        seen = last_hop and last_hop.state is State.OK and self.steps["registration"].state is State.OK
        return True if seen and is_offered(self.instance) else None

    @property
    def failures(self) -> list[Result]:
        """Those that may make a finding, the likeliest cause first."""
        task = self.steps["task"]
        if task.state is State.CHANGING or (task.state is State.NOT_CHECKED and self.instance.allocation):
            return []
        found = {result.reason: result for result in self.steps.values() if result.reason}
        return [found[reason] for reason in NO_TRAFFIC if reason in found]

    def describe(self, failure: Result) -> str:
        """With the failing check, which is what an operator sees elsewhere."""
        check = self.steps.get("checks")
        also = check and check is not failure and check.reason is Reason.CHECK_FAILING
        return f"{failure.text}, and {check.text}" if check and also else failure.text

    def finding(self, failure: Result) -> Finding | None:
        finding, check = self.instance.finding, self.steps.get("checks")
        if not (failure.reason and may_be_diagnosed(finding)):
            return None
        output = failure.output or (check.output if check else "")
        cause = self.describe(failure).replace("`", "'")  # It has a job's words, and backticks mark a command to copy.
        return replace(finding, reason=failure.reason, detail=f"{cause}; {failure.cure}", output=output)


def follow(instance: Instance) -> Way:
    steps = {name: result for name, step in STEPS.items() if (result := step(instance))}
    task, network = steps["task"], steps.get("network")
    if network and network.reason is Reason.PORT_CLOSED and task.state is not State.OK:
        steps["network"] = changing(f"nothing answers at {instance.address} while its task is not up")
    return Way(instance, steps)
