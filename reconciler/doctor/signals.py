"""Whether templates can signal and restart their tasks. No task is signalled to find out."""

import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from reconciler.clients.api import quoted
from reconciler.clients.diagnosis import NomadToken, Rules, nomad_rules, own_token
from reconciler.clients.nomad import Nomad
from reconciler.doctor.check import CheckResult, add_rules, failed, fault, ok, skipped, warning
from reconciler.jobs.drivers.driver import Driver
from reconciler.jobs.drivers.factory import driver_for
from reconciler.jobs.drivers.nomad import NomadDriver
from reconciler.jobs.templates.render.outputs import OutputFile
from reconciler.model.jobs.declared_task import CommandConfig, DeclaredTask, NomadConfig
from reconciler.model.plural import few_of
from reconciler.model.read import Absent, Fault, Found, Unknown

_NAME = "signals"
_CAPABILITY = "alloc-lifecycle"
_NO_TASK = "no/task"  # Nomad allows no slash in a task's name. An empty name would mean every task.
_NO_SIGNAL = "NO_SIGNAL"


async def check_signals(
    tasks: Collection[DeclaredTask], outputs: Collection[OutputFile], nomad: Nomad | None
) -> list[CheckResult]:
    checks, by_namespace = [], defaultdict[str, list[str]](list)
    for task in tasks:
        if modes := {template.change_mode for template in task.templates} - {"noop"}:
            if isinstance(task.config, NomadConfig):
                by_namespace[task.config.namespace].append(task.key)
            elif isinstance(task.config, CommandConfig):
                checks.append(_commands(task, task.config, modes))
            else:
                checks.append(await _unit(task))
    if nomad:
        drivers = [target.driver for output in outputs for target in output.targets]
        checks += [await check_namespace(nomad, name, keys, drivers) for name, keys in by_namespace.items()]
    return checks


def _commands(task: DeclaredTask, config: CommandConfig, modes: Collection[str]) -> CheckResult:
    commands = {"signal": config.signal, "restart": config.restart, "script": config.exec}
    for program, *_ in (config.running, *(commands[mode] for mode in sorted(modes))):
        if not shutil.which(program, path=task.env.get("PATH")):
            return fault(_NAME, f"{task.key}: {program} cannot be run", "install it, or correct the task's `config`")
    return skipped(_NAME, f"{task.key}: its commands exist; only running them would show whether they work")


async def _unit(task: DeclaredTask) -> CheckResult:
    if isinstance(state := await driver_for(task).running(), Unknown):
        return fault(_NAME, f"{task.key}: {state.cause}", state.fix or "check that systemctl works on this host")
    if os.geteuid() == 0:
        return ok(_NAME, f"root can signal and restart {task.key}")
    detail = f"{task.key}: without a polkit rule, systemd lets only root signal and restart a unit"
    return warning(_NAME, detail, "run the daemon as root, as `install-units --jobs` sets up, and doctor too")


async def check_namespace(nomad: Nomad, namespace: str, tasks: list[str], drivers: Sequence[Driver]) -> CheckResult:
    rule = f'namespace {quoted(namespace)} {{ capabilities = ["read-job", "{_CAPABILITY}"] }}'
    what, fix = f"signal and restart {few_of(tasks)}", add_rules(rule)
    token = await own_token(nomad, NomadToken)
    if isinstance(token, Absent) or (isinstance(token, Found) and token.value.type == "management"):
        allowed = True
    elif isinstance(token, Found) and isinstance(policies := await nomad_rules(nomad, token.value), Found):
        held = _capabilities(policies.value, namespace)
        allowed = _CAPABILITY in held and "deny" not in held
        fix = f"drop the `deny`, for {rule}" if "deny" in held else fix
    elif driver := next((d for d in drivers if isinstance(d, NomadDriver) and d.config.namespace == namespace), None):
        # A workload identity cannot read its policies. Nomad checks the right before it looks for the task.
        answer = await replace(driver, config=replace(driver.config, task=_NO_TASK)).signal(_NO_SIGNAL)
        allowed = not isinstance(answer, Unknown) or "Task not found" in answer.cause
        if isinstance(answer, Unknown) and not allowed and answer.fault is not Fault.DENIED:
            return failed(_NAME, answer)
    else:
        return skipped(_NAME, f"the Nomad token's policies cannot be read; to {what}, they need {rule}")
    return ok(_NAME, f"Nomad lets it {what}") if allowed else fault(_NAME, f"the Nomad token cannot {what}", fix)


def _capabilities(policies: Sequence[Rules], namespace: str) -> set[str]:
    """Only the closest rule counts: the namespace's own, else the pattern with the most letters."""
    matching = [grant for rules in policies for grant in rules.namespaces if fnmatchcase(namespace, grant.name)]
    names = {grant.name for grant in matching}
    closest = min(names, key=lambda name: (name != namespace, -len(name.replace("*", "")), name), default=None)
    return {capability for grant in matching if grant.name == closest for capability in grant.capabilities}
