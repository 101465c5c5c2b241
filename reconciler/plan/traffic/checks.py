"""Compares the job's checks with the agent's and the catalog's, and describes one that fails."""

from collections.abc import Sequence

from reconciler.model.address import Address
from reconciler.model.duration import NANOSECONDS, format_duration
from reconciler.model.finding import Reason
from reconciler.model.jobs.detailed_allocation import AddressedCheck
from reconciler.model.jobs.job import Check
from reconciler.model.plural import plural
from reconciler.model.read import Found, Unknown
from reconciler.model.traffic import READINESS_CHECK, CheckState, Instance, Result, State
from reconciler.plan.traffic.results import alloc_command, changing, moment, not_checked, ok, one_line
from reconciler.plan.traffic.task import start_time_left, started_at, tasks_run

SERF_HEALTH = "serfHealth"
_TTL_EXPIRED = "TTL expired"  # Consul adds the last output, if there was one.


def checks_step(instance: Instance) -> Result | None:
    if not instance.listed and instance.finding.entry is None and not isinstance(instance.checks, Found):
        return None
    if isinstance(instance.checks, Unknown):
        return not_checked(instance.checks)
    in_catalog = instance.checks.value
    on_agent = instance.agent_checks.value if isinstance(instance.agent_checks, Found) else None
    if on_agent is not None and instance.listed and (contradiction := _contradiction(instance, on_agent, in_catalog)):
        return contradiction
    # The agent has the newest output. The servers keep `serfHealth`.
    checks = in_catalog if on_agent is None else [*on_agent, *(c for c in in_catalog if c.check_id == SERF_HEALTH)]
    critical = [check for check in checks if check.status == "critical" and check.type != "alias"]
    failing = [_failing(instance, check) for check in critical if _can_fail(check)]
    if failing:
        return min(failing, key=lambda result: result.state is not State.FAILS)
    if any(check.is_maintenance for check in critical):
        return changing("maintenance mode hides it")
    if any(
        check.status == "critical" and check.check_id.startswith(READINESS_CHECK) for check in [*checks, *in_catalog]
    ):
        return _hidden_by_readiness(instance)
    own = [check for check in checks if check.service_id and _can_fail(check)]
    if on_agent is not None and (lacking := _lacking(instance, own)):
        return lacking
    if warning := next((check for check in own if check.status == "warning"), None):
        return ok(f'check "{one_line(warning.name)}" warns, which hides it only from those who ask for passing ones')
    passing = [check for check in own if check.status == "passing"]
    return ok(f"{plural(len(passing), 'check passes', 'checks pass')}" if own else "it has no check")


def _can_fail(check: CheckState) -> bool:
    """The pass itself reports maintenance mode, and a readiness check only repeats the state of the task."""
    return not (check.is_maintenance or check.check_id.startswith(READINESS_CHECK))


def _hidden_by_readiness(instance: Instance) -> Result:
    """The check outlasts its cause if its daemon was killed while the port is UDP, or if its token was revoked."""
    closed = isinstance(instance.network, Found) and not instance.answers
    if closed or not tasks_run(instance) or start_time_left(instance):
        return changing("its readiness check hides it until its task has started")
    cure = "if the task serves, start the daemon on its host with a valid token, and it removes the check"
    return Result(
        State.FAILS, "its readiness check hides it, although Nomad says that its task runs", Reason.CHECK_FAILING, cure
    )


def _contradiction(
    instance: Instance, on_agent: Sequence[CheckState], in_catalog: Sequence[CheckState]
) -> Result | None:
    listed = {check.check_id: check for check in in_catalog if check.check_id != SERF_HEALTH}
    for check in on_agent:
        copy = listed.pop(check.check_id, None)
        differs = check.status != (copy.status if copy else None)
        # An agent that has just started calls a check critical until it has run.
        if differs and not check.check_id.startswith(READINESS_CHECK) and _has_run(instance, check):
            catalog = f"the catalog has it as {copy.status}" if copy else "the catalog lacks it"
            cause = f'the agent has check "{one_line(check.name)}" as {check.status}, but {catalog}'
            if check.status == "critical":
                cause += ", so it gets requests that it cannot serve"
            elif copy and copy.status == "critical":
                cause += ", so it gets no traffic"
            return _cannot_write(instance, cause, check.output if check.status == "critical" else "")
    for ghost in listed.values():
        if ghost.status == "critical" and not ghost.check_id.startswith(READINESS_CHECK):
            cause = f'the catalog has check "{one_line(ghost.name)}" as critical, but the agent does not run it'
            cure = "`plan` lists that check, and how to clear it"
            return Result(State.FAILS, cause, Reason.CATALOG_DISAGREES, cure)
    return None


def _cannot_write(instance: Instance, cause: str, output: str) -> Result:
    cure = "if it stays so for a minute, see in the Consul agent's log why it cannot reach its servers"
    if instance.agent.acls and instance.allocation:
        cure = "if it stays so for a minute, the token that registered it is gone or may not write it: "
        if instance.declared and instance.declared.service.identity:
            cure += f"replace the allocation with {alloc_command('stop', instance.allocation)}, which logs in again"
        else:
            cure += f"give Nomad a valid Consul token, restart it, and run {alloc_command('stop', instance.allocation)}"
    return Result(State.FAILS, cause, Reason.CATALOG_DISAGREES, cure, one_line(output))


def _lacking(instance: Instance, own: Sequence[CheckState]) -> Result | None:
    entry, declared, allocation = instance.finding.entry, instance.declared, instance.allocation
    if not (entry and declared and allocation) or entry.parent_service or len(own) >= len(declared.service.checks):
        return None
    names = {check.name for check in own}
    lacks = min(declared.service.checks, key=lambda check: check.name in names)
    cause = f'its job declares check "{one_line(lacks.name)}", but the agent does not have it'
    if start_time_left(instance):
        return changing(cause)
    token = "check Nomad's Consul token, and " if instance.agent.acls else ""
    cure = f"if it stays so for a minute, {token}see in Nomad's log why Consul refuses the check"
    return Result(State.FAILS, cause, Reason.CHECK_MISSING, cure)


def _has_run(instance: Instance, check: CheckState) -> bool:
    """A failure always leaves output, but the catalog gets that only minutes later if the status stays the same."""
    if check.status != "critical" or check.output or check.type == "ttl" or not check.type:
        return True
    from_catalog = instance.in_consul and not isinstance(instance.agent_checks, Found)
    return instance.agent.discard_check_output or (from_catalog and check.create_index == check.modify_index)


def _failing(instance: Instance, check: CheckState) -> Result:
    if check.check_id == SERF_HEALTH:
        cause = f"Consul's servers have lost the agent of {check.node}, and so hide all its services"
        return Result(State.FAILS, cause, Reason.CHECK_FAILING, "start Consul on that host, or mend its network")
    written = _as_written(instance, check)
    kind = " ".join(filter(None, (written.type if written else check.type, _target(instance, written))))
    whose = "" if check.service_id else "its node's "
    what = f'{whose}check "{one_line(check.name)}"' + (f" ({kind})" if kind else "")
    if not _has_run(instance, check):
        return changing(f"{what} has not run yet")
    output = one_line(check.output)
    slack = written.interval * max(1, written.success_before_passing) / NANOSECONDS if written else 0
    if check.service_id and start_time_left(instance, slack):
        return changing(f"{what} does not pass yet, and its task may still be starting")._replace(output=output)
    if instance.finding.allocation and instance.allocation is None and _never_changed(instance, check):
        return changing(f"{what} has never passed, and its task may still be starting")
    cause, cure = f"{what} {_age(instance, check)}", "mend what it tests, or the check in the job"
    if check.type == "ttl" and output in {"", _TTL_EXPIRED} and _never_changed(instance, check):
        cause = f"nothing has ever reported to {what}, or a script fails with no output"
        cure = "see that Nomad's client runs, and in its log why it cannot run or report the script"
    elif check.type == "ttl" and output.startswith(_TTL_EXPIRED):
        cause += ", because nothing reports to it any more"
        cure = "see that Nomad's client runs, and in its log why it cannot run or report the script"
    if not check.service_id:
        cause, cure = f"{cause}, which hides all its services", "mend what it tests, or the check on that agent"
    if not instance.in_consul:
        cause += ", but Nomad's registry hands out an instance whatever its checks say"
        cure += ", or add `check_restart`"
    return Result(State.FAILS, cause, Reason.CHECK_FAILING, cure, output, certain=True)


def _in_catalog(instance: Instance, check: CheckState) -> CheckState | None:
    listed = instance.checks.value if isinstance(instance.checks, Found) and instance.in_consul else ()
    return next((copy for copy in listed if copy.check_id == check.check_id), None)


def _never_changed(instance: Instance, check: CheckState) -> bool:
    copy = _in_catalog(instance, check)
    return copy is not None and copy.create_index == copy.modify_index


def _age(instance: Instance, check: CheckState) -> str:
    """Consul keeps no times, so only a daemon can know when a check began to fail."""
    since, began = instance.failing_since.get(check.check_id), started_at(instance) if check.service_id else 0
    of_task = f"its task started at {moment(began)}, {format_duration(round(instance.clock - began))} ago"
    if began and _never_changed(instance, check):
        return f"has never passed, and {of_task}"
    if since and since.exact:
        return f"has failed since {moment(since.time)}, for {format_duration(round(instance.clock - since.time))}"
    if since and instance.clock - since.time > 1:
        return f"has failed since before {moment(since.time)}"
    return f"has failed since some time after {of_task}" if began else "fails"


def _as_written(instance: Instance, check: CheckState) -> Check | None:
    entry = instance.finding.entry
    own = instance.declared and check.service_id and not (entry and entry.parent_service)
    checks = instance.declared.service.checks if instance.declared and own else ()
    return next((written for written in checks if written.name == check.name), None)


def _target(instance: Instance, check: Check | None) -> str:
    """Without a query or arguments, which may hold secrets."""
    allocation, declared = instance.allocation, instance.declared
    if not (check and allocation and declared):
        return ""
    if check.type == "script":
        return one_line(check.command)
    label = check.port_label or declared.service.port_label
    port = next((port for port in allocation.ports if port.label == label), None)
    mode = check.address_mode if isinstance(check, AddressedCheck) else ""
    if mode == "alloc" and allocation.network_status:
        where = f"{allocation.network_status.address}:{(port.to if port.to > 0 else port.value) if port else label}"
    elif port and mode in {"", "host"}:
        where = str(Address((not mode and declared.service.address) or port.host_ip, port.value))
    else:
        where = f"port {label}"
    return one_line(where + (check.path.partition("?")[0] if check.type == "http" else ""))
