"""Signals a task whose files have changed. Each signal or script runs once; a restart replaces them all."""

from collections.abc import Collection

from reconciler.jobs.drivers.driver import Driver
from reconciler.model.jobs.declared_task import ChangeScript, Template
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown


async def signal_or_restart(driver: Driver, changed: Collection[Template]) -> tuple[list[str], Unknown | None]:
    """Returns the destinations whose change was delivered, and the first failure among the others."""
    everything = [template.destination for template in changed]
    running = await driver.running()
    if isinstance(running, Unknown):
        return [], running
    if not running.value:  # A stopped task reads the new files when it starts.
        return everything, None
    steps: dict[str | ChangeScript, list[str]] = {}
    for template in changed:
        if step := {"signal": template.change_signal, "script": template.change_script}.get(template.change_mode):
            steps.setdefault(step, []).append(template.destination)
    failures: dict[str, Unknown] = {}
    restart = any(template.change_mode == "restart" for template in changed)
    for step, destinations in () if restart else steps.items():
        result = await driver.signal(step) if isinstance(step, str) else await _run(driver, step)
        if isinstance(result, Unknown):
            failures |= dict.fromkeys(destinations, result)
            restart |= isinstance(step, ChangeScript) and step.fail_on_error
    if restart:
        result = await driver.restart()
        failures = dict.fromkeys(everything, result) if isinstance(result, Unknown) else {}
    return [path for path in everything if path not in failures], next(iter(failures.values()), None)


async def _run(driver: Driver, script: ChangeScript) -> FoundOrUnknown[None]:
    result = await driver.exec([script.command, *script.args], script.timeout)
    if isinstance(result, Unknown):
        return result
    # The message leaves out the script's output, which may quote the file.
    return Found(None) if result.value.ok else Unknown(Fault.LOCAL, f"{script.command} {result.value.ending}")
