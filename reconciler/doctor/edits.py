"""Whether the daemon can follow edits to the templates of Nomad tasks, and take its turn in a rollout."""

from reconciler.clients.agents import Agents
from reconciler.clients.nomad_tasks import client_set_up
from reconciler.clients.nomad_variables import read_variable, write_variable
from reconciler.config.settings import Settings
from reconciler.doctor.check import CheckResult, failed, fault, ok, skipped
from reconciler.doctor.host.systemd import Units
from reconciler.doctor.signals import check_namespace
from reconciler.install.units import DAEMON
from reconciler.jobs.templates.rollout import store
from reconciler.model.allocation import NomadNode
from reconciler.model.read import Fault, Unknown

_NAME = "edits"
_NO_SUCH_INDEX = 2**62


async def check_edits(
    settings: Settings, agents: Agents, node: NomadNode | None, units: Units | None
) -> list[CheckResult]:
    nomad = agents.nomad
    if nomad is None or node is None:
        return [skipped(_NAME, "this host's Nomad client was not found")]
    # A write with an index that no record has is checked for its right, and changes nothing.
    places = store.rollout_place("default", "any"), store.client_place(node.id)
    reads: list[object] = [await write_variable(nomad, place, "{}", _NO_SUCH_INDEX) for place in places]
    checks = []
    if settings.templates:
        reads += [await read_variable(nomad, store.edit_place("default", "any")), await client_set_up(nomad, node)]
        checks.append(await check_namespace(nomad, "default", ["tasks"], []))
        daemon = units.by_name.get(DAEMON) if units else None
        if daemon and daemon.user not in {"", "root", "0"}:
            detail = f"the daemon runs as {daemon.user}, and only root can write in a task's folder"
            checks.append(fault(_NAME, detail, "run `consul-reconciler setup --templates`"))
    for read in (read for read in reads if isinstance(read, Unknown)):
        is_fault = read.fault is not Fault.UNREACHABLE
        checks.append(failed(_NAME, read) if is_fault else skipped(_NAME, read.cause))
    if not any(check.name == _NAME for check in checks):
        checks.append(ok(_NAME, "it can take turns and report"))
    return checks
