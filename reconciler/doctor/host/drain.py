"""Finds set-ups in which `drain_on_shutdown` will not drain the node properly, or a drained node stays empty."""

import signal
from collections.abc import Iterator

from reconciler.clients.diagnosis import NOMAD_AGENT_READ, DrainOnShutdown, NomadAgentConfig, nomad_agent
from reconciler.clients.nomad import Nomad
from reconciler.config.settings import Settings
from reconciler.doctor.access.versions import before, parse_version, release_of
from reconciler.doctor.check import CheckResult, fault, ok, skipped, warning
from reconciler.doctor.host.systemd import Unit, Units, edit_unit
from reconciler.install.units import DAEMON, DRAIN
from reconciler.model.allocation import NomadNode
from reconciler.model.duration import format_duration, parse_duration
from reconciler.model.read import Fault, Unknown

_NAME = "drain_on_shutdown"
_INSTEAD = f"or drop drain_on_shutdown and enable {DRAIN}"
_DEFAULT_DEADLINE = "1h"
_NOMAD_MARGIN = 5.0  # What the agent waits beyond the deadline.


async def check_drain(nomad: Nomad, client: NomadNode, units: Units | None, *, restores: bool) -> list[CheckResult]:
    agent = await nomad_agent(nomad)
    if isinstance(agent, Unknown):
        lacks = f"the Nomad token lacks {NOMAD_AGENT_READ}; to check it, run doctor with a NOMAD_TOKEN that has that"
        return [skipped(_NAME, lacks if agent.fault is Fault.DENIED else agent.cause)]
    config = agent.value.config
    if agent.value.node_id != client.id or config.client is None:
        return [skipped(_NAME, f"the Nomad agent that was asked is not this host's client, {client.http_addr}")]
    if config.client.drain is None:
        return [ok(_NAME, "not used")]
    unit = next(iter(units.running("nomad")), None) if units else None
    checks = [*_signal(config, unit), *_release(client), *_settings(config.client.drain, unit, restores)]
    if units and unit:
        checks += _order(units, unit)
    return checks or [ok(_NAME, "it will drain this node when Nomad stops")]


def check_return(units: Units | None, settings: Settings) -> Iterator[CheckResult]:
    """Whether anything undoes the drain unit's drain. The token's right to do so is checked with its other rights."""
    if units is None or not units.drains:
        return
    name, effect = "drain", "so no job comes back to this node after a reboot"
    if settings.restore_eligibility is False:
        fix = "delete that setting, or run `nomad node eligibility -self -enable` after each boot"
        yield warning(name, f"restore_eligibility is false, {effect}", fix)
    elif DAEMON not in units.by_name or not units.by_name[DAEMON].enabled:
        yield fault(name, f"{DAEMON} is not enabled, {effect}", f"systemctl enable --now {DAEMON}")


def _signal(config: NomadAgentConfig, unit: Unit | None) -> Iterator[CheckResult]:
    """Nomad drains only when it leaves gracefully."""
    if not (config.leave_on_int or config.leave_on_term):
        detail = "it never runs, since neither leave_on_interrupt nor leave_on_terminate is set"
        yield fault(_NAME, detail, "set both to true in Nomad's configuration")
        return
    for sent, leaves, setting in (
        (signal.SIGINT, config.leave_on_int, "leave_on_interrupt"),
        (signal.SIGTERM, config.leave_on_term, "leave_on_terminate"),
    ):
        fix = f"set {setting} = true in Nomad's configuration"
        if not leaves and unit and unit.kill_signal == str(sent.value):
            yield fault(_NAME, f"it never runs, since {unit.name} stops Nomad with {sent.name}", fix)
        elif not leaves and not unit and sent is signal.SIGINT:
            yield warning(_NAME, "it does not run on SIGINT, which HashiCorp's own unit sends", fix)


def _release(client: NomadNode) -> Iterator[CheckResult]:
    text = release_of(client)
    if before(text, (1, 10, 1)):
        detail = f"Nomad {text} exits 5s into the drain, whatever the deadline, and leaves its services registered"
        yield fault(_NAME, detail, f"upgrade to 1.10.3 or later, {_INSTEAD}")
    elif before(text, (1, 10, 3)):
        detail = f"Nomad {text} can stop waiting for the drain when journald closes its log"
        yield warning(_NAME, detail, f"upgrade to 1.10.3 or later, {_INSTEAD}")
    elif parse_version(text) == (1, 11, 0):
        yield fault(_NAME, f"Nomad {text} refuses a node's drain of itself", f"upgrade to 1.11.1 or later, {_INSTEAD}")


def _settings(drain: DrainOnShutdown, unit: Unit | None, restores: bool) -> Iterator[CheckResult]:
    if drain.force:
        yield warning(_NAME, "Nomad ignores its `force`", "use a short `deadline` instead")
    try:
        needed = parse_duration((drain.deadline or _DEFAULT_DEADLINE).removeprefix("+")) + _NOMAD_MARGIN
    except ValueError:  # A negative one.
        needed = _NOMAD_MARGIN
    if unit and unit.stop_timeout < needed:
        detail = f"systemd kills Nomad after {format_duration(unit.stop_timeout)}, before the drain's deadline"
        yield warning(_NAME, detail, f"set TimeoutStopSec={round(needed) + 10} in {unit.name}, or shorten `deadline`")
    if not restores:
        fix = "set restore_eligibility = true in the reconciler's configuration"
        yield warning(_NAME, "the node comes back ineligible, and nothing makes it eligible again", fix)


def _order(units: Units, nomad: Unit) -> Iterator[CheckResult]:
    for consul in units.running("consul"):
        if not units.starts_after(nomad.name, consul.name):
            fix = edit_unit(nomad.name, f"After={consul.name}")
            yield fault(_NAME, f"{consul.name} may stop during the drain, and Nomad then cannot deregister", fix)
