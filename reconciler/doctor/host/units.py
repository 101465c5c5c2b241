"""Whether the shipped units are armed, and stop in the order that the hooks rely on."""

import os
from collections.abc import Iterator
from pathlib import Path

from reconciler.config.loading import VARIABLES
from reconciler.config.settings import Settings
from reconciler.doctor.check import CheckResult, fault, ok, skipped, warning
from reconciler.doctor.host.systemd import Units, edit_unit
from reconciler.install.units import DAEMON, DRAIN, HOOKS, HOOKS_ORDER, ORDER_OF, may_read, user_exists
from reconciler.model.plural import few_of
from reconciler.model.read import Absent, Read, Unknown

_NAME = "units"
_ENGINES = ("docker.service", "containerd.service", "podman.service")


def check_units(read: Read[Units], settings: Settings, *, before_start: bool = False) -> list[CheckResult]:
    """With `before_start`, the hooks and the daemon need only be enabled."""
    if isinstance(read, Absent):
        return [skipped(_NAME, "this host does not run systemd")]
    if isinstance(read, Unknown):
        return [skipped(_NAME, str(read))]
    units = read.value
    if HOOKS not in units.by_name:
        detail = f"{HOOKS} is not installed, so nothing clears this host's entries at shutdown or boot"
        return [warning(_NAME, detail, "run `consul-reconciler install-units`")]
    checks = [*_armed(units, before_start), *_order(units), *_files(units, settings)]
    state = "enabled" if before_start else "armed"
    return checks or [ok(_NAME, f"the hooks are {state}, and stop after Nomad and before Consul")]


def _armed(units: Units, before_start: bool) -> Iterator[CheckResult]:
    for name, effect, report in (
        (HOOKS, "the shutdown hook will not run", fault),
        (DAEMON, "stale entries stay until the next boot", warning),
        (DRAIN, "this host will not drain at shutdown", fault),
    ):
        unit = units.by_name.get(name)
        if unit is None or (name == DRAIN and not units.drains):
            continue
        waits_for_start = before_start and unit.enabled and name != DRAIN
        if not unit.active and not waits_for_start:
            yield report(_NAME, f"{name} is not active, so {effect}", f"systemctl enable --now {name}")
        elif not unit.enabled:
            yield warning(_NAME, f"{name} will not start at the next boot", f"systemctl enable {name}")
    for name, target in ORDER_OF.items():
        unit, order = units.by_name.get(name), units.by_name.get(target)
        if unit and unit.active and order and not order.active:
            detail = f"{target} is not active, so {name} may stop out of order at shutdown"
            yield fault(_NAME, detail, f"systemctl start {target}")


def _order(units: Units) -> Iterator[CheckResult]:
    """Units stop in the reverse of the order in which they start."""
    if units.starts_after(HOOKS, HOOKS):
        cycle = [name for name in units.by_name if units.starts_after(name, HOOKS) and units.starts_after(HOOKS, name)]
        fix = "drop the After= or Before= that starts Nomad ahead of Consul or of the hooks"
        yield fault(
            _NAME, f"{few_of(cycle)} are ordered in a cycle, so systemd drops one of them at boot or shutdown", fix
        )
        return

    consuls, nomads = ([unit.name for unit in units.running(program)] for program in ("consul", "nomad"))
    # On the hooks themselves, `After=` would make Nomad wait for Consul's unit at boot.
    ordered = HOOKS_ORDER if HOOKS_ORDER in units.by_name else HOOKS
    for consul in consuls:
        if not units.starts_after(HOOKS, consul):
            detail = f"{consul} may stop before the shutdown hook has run"
            yield fault(_NAME, detail, edit_unit(ordered, f"After={consul}"))
    for unit in sorted(units.by_name[HOOKS].after.intersection([*consuls, *_ENGINES])) if ordered != HOOKS else ():
        fix = f"move After={unit} from the drop-in of {HOOKS} to one of {HOOKS_ORDER}"
        yield warning(_NAME, f"at boot, Nomad waits for {unit} without a limit", fix)
    for nomad in nomads:
        if not units.starts_after(nomad, HOOKS):
            detail = f"{nomad} may still run after the shutdown hook, and register its services again"
            yield fault(_NAME, detail, edit_unit(HOOKS, f"Before={nomad}"))
    for agent in (*consuls, *nomads) if units.drains else ():
        if not units.starts_after(DRAIN, agent):
            yield fault(_NAME, f"{agent} may stop before the drain has ended", edit_unit(DRAIN, f"After={agent}"))


def _files(units: Units, settings: Settings) -> Iterator[CheckResult]:
    """Root can read any token, so a run by root would miss that the units cannot. They lack its variables."""
    user = units.by_name[HOOKS].user
    if os.geteuid() != 0 or not user_exists(user):
        return
    used = (settings.consul, not settings.no_consul), (settings.nomad, not settings.no_nomad)
    agents = [agent for agent, is_used in (*used, (settings.vault, settings.jobs)) if is_used]
    named = (path for agent in agents for path in (agent.token_file, agent.ca_file, agent.cert_file, agent.key_file))
    of_this_shell = {Path(os.environ[name].strip()) for name in VARIABLES.keys() & os.environ.keys()}
    for path in dict.fromkeys(named):
        if path and path not in of_this_shell and path.exists() and not may_read(user, path):
            fix = f"chgrp {user} {path} && chmod g+r {path}, and let that user enter its folder"
            yield fault(_NAME, f"the units' user {user} may not read {path}", fix)
