"""Whether the shipped units are armed, and stop in the order that the hooks rely on."""

import os
import pwd
import subprocess
from collections.abc import Iterator
from pathlib import Path

from reconciler.config.loading import VARIABLES
from reconciler.config.settings import Settings
from reconciler.doctor.check import CheckResult, fault, ok, skipped, warning
from reconciler.doctor.host.systemd import Units, edit_unit
from reconciler.lifecycle.units import DAEMON, DRAIN, HOOKS
from reconciler.model.plural import few_of
from reconciler.model.read import Absent, Read, Unknown

_NAME = "units"


def check_units(read: Read[Units], settings: Settings) -> list[CheckResult]:
    if isinstance(read, Absent):
        return [skipped(_NAME, "this host does not run systemd")]
    if isinstance(read, Unknown):
        return [skipped(_NAME, str(read))]
    units = read.value
    if HOOKS not in units.by_name:
        detail = f"{HOOKS} is not installed, so nothing clears this host's entries at shutdown or boot"
        return [warning(_NAME, detail, "run `consul-reconciler install-units`")]
    checks = [*_armed(units), *_order(units), *_files(units, settings)]
    return checks or [ok(_NAME, "the hooks are armed, and stop after Nomad and before Consul")]


def _armed(units: Units) -> Iterator[CheckResult]:
    for name, effect, report in (
        (HOOKS, "the shutdown hook will not run", fault),
        (DAEMON, "stale entries stay until the next boot", warning),
        (DRAIN, "this host will not drain at shutdown", fault),
    ):
        unit = units.by_name.get(name)
        if unit is None or (name == DRAIN and not units.drains):
            continue
        if not unit.active:
            yield report(_NAME, f"{name} is not active, so {effect}", f"systemctl enable --now {name}")
        elif not unit.enabled:
            yield warning(_NAME, f"{name} will not start at the next boot", f"systemctl enable {name}")


def _order(units: Units) -> Iterator[CheckResult]:
    """Units stop in the reverse of the order in which they start."""
    if units.starts_after(HOOKS, HOOKS):
        cycle = [name for name in units.by_name if units.starts_after(name, HOOKS) and units.starts_after(HOOKS, name)]
        fix = "drop the After= or Before= that starts Nomad ahead of Consul or of the hooks"
        yield fault(_NAME, f"{few_of(cycle)} are ordered in a cycle, so systemd drops one of them at boot", fix)
        return

    consuls, nomads = ([unit.name for unit in units.running(program)] for program in ("consul", "nomad"))
    for consul in consuls:
        if not units.starts_after(HOOKS, consul):
            detail = f"{consul} may stop before the shutdown hook has run"
            yield fault(_NAME, detail, edit_unit(HOOKS, f"After={consul}"))
    for nomad in nomads:
        if not units.starts_after(nomad, HOOKS):
            detail = f"{nomad} may still run after the shutdown hook, and register its services again"
            yield fault(_NAME, detail, edit_unit(HOOKS, f"Before={nomad}"))
    for agent in (*consuls, *nomads) if units.drains else ():
        if not units.starts_after(DRAIN, agent):
            yield fault(_NAME, f"{agent} may stop before the drain has ended", edit_unit(DRAIN, f"After={agent}"))


def _files(units: Units, settings: Settings) -> Iterator[CheckResult]:
    """Root can read any token, so a run by root would miss that the units cannot. They lack its variables."""
    try:
        user = pwd.getpwnam(units.by_name[HOOKS].user)
    except KeyError:
        return
    if os.geteuid() != 0:
        return
    used = (settings.consul, not settings.no_consul), (settings.nomad, not settings.no_nomad)
    agents = [agent for agent, is_used in (*used, (settings.vault, settings.jobs)) if is_used]
    named = (path for agent in agents for path in (agent.token_file, agent.ca_file, agent.cert_file, agent.key_file))
    of_this_shell = {Path(os.environ[name].strip()) for name in VARIABLES.keys() & os.environ.keys()}
    for path in dict.fromkeys(named):
        if path and path not in of_this_shell and path.exists() and not _may_read(user, path):
            fix = f"chgrp {user.pw_name} {path} && chmod g+r {path}, and let that user enter its folder"
            yield fault(_NAME, f"the units' user {user.pw_name} may not read {path}", fix)


def _may_read(user: pwd.struct_passwd, path: Path) -> bool:
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    argv = ["/bin/sh", "-c", 'test -r "$0"', str(path)]
    return not subprocess.run(
        argv, user=user.pw_uid, group=user.pw_gid, extra_groups=groups, env={}, check=False
    ).returncode
