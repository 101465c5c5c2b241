"""Plans the steps of `install-units`. They never touch an edited configuration, a token or the journal."""

import hashlib
import os
import pwd
import re
import shlex
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from reconciler.config.shipped import shipped
from reconciler.host.child_processes import child_environment
from reconciler.install.steps import InstallStep, back_up, delete, link, make_folder, run, write
from reconciler.model.errors import ConfigError

USER = "consul-reconciler"
DAEMON, HOOKS, DRAIN = (f"consul-reconciler{part}.service" for part in ("", "-hooks", "-drain"))
CREDENTIALS = "consul-reconciler-credentials.service"
# The targets that give the hooks and the daemon their place at shutdown.
HOOKS_ORDER, DAEMON_ORDER = (f"consul-reconciler-{part}-order.target" for part in ("hooks", "daemon"))
ORDER_OF = {HOOKS: HOOKS_ORDER, DAEMON: DAEMON_ORDER}
CONFIG = Path("/etc/consul-reconciler/config.toml")
STATE = Path("/var/lib/consul-reconciler")

_UNITS = Path("/etc/systemd/system")
_WANTS = _UNITS / "multi-user.target.wants"
_JOBS_DROP_IN = _UNITS / f"{DAEMON}.d/jobs.conf"
_TEMPLATES_DROP_IN = _UNITS / f"{DAEMON}.d/templates.conf"
_READINESS_DROP_IN = _UNITS / f"{DAEMON}.d/readiness.conf"
_CONTAINER_DROP_INS = tuple(_UNITS / f"{prefix}-.scope.d/consul-reconciler.conf" for prefix in ("docker", "libpod"))
_SYSUSERS = Path("/etc/sysusers.d/consul-reconciler.conf")
# The shipped files hold these real paths, so that they also work when copied by hand.
_SHIPPED_PROGRAM = "/opt/consul-reconciler/bin/consul-reconciler"
_SHIPPED_JOBS = "/etc/consul-reconciler/jobs"
# ProtectHome and PrivateTmp hide these from the units.
_HIDDEN = tuple(map(Path, ("/root", "/home", "/run/user", "/tmp", "/var/tmp")))
_NOBODY = 65534


def own_program() -> Path:
    return Path(sysconfig.get_path("scripts")) / "consul-reconciler"


def install_steps(program: Path, jobs: Path | None) -> list[InstallStep]:
    """Changes only what differs, so a second run does nothing and an upgrade keeps what the operator enabled."""
    steps = account_steps()
    if not os.path.lexists(CONFIG):
        steps.append(write(CONFIG, config_template()))
    return [*steps, *unit_steps(program, jobs)]


def account_steps(*, systemd: bool = True) -> list[InstallStep]:
    """The user, and the folders of its state and its configuration."""
    steps = [*_place(_SYSUSERS, _shipped("sysusers.conf"))] if systemd else []
    if not user_exists():
        useradd = ("useradd", "--system", "--user-group", f"--home-dir={STATE}", "--shell=/usr/sbin/nologin", USER)
        steps.append(run("systemd-sysusers", str(_SYSUSERS)) if systemd else run(*useradd))
    if not STATE.exists():
        steps.append(make_folder(STATE, 0o750, USER))
    return [*steps, *_folder(CONFIG.parent)]


def unit_steps(
    program: Path, jobs: Path | None = None, *, templates: bool = False, readiness: bool | None = None
) -> list[InstallStep]:
    """With `readiness` None, the host stays as it is in that."""
    units: list[InstallStep] = []
    for name in (HOOKS_ORDER, DAEMON_ORDER, CREDENTIALS, HOOKS, DAEMON, DRAIN):
        if name in (HOOKS, DAEMON) and not os.path.lexists(_UNITS / name) and not is_enabled(name):
            units += [*_folder(_WANTS), link(_WANTS / name, _UNITS / name)]
        units += _place(_UNITS / name, _shipped(name).replace(_SHIPPED_PROGRAM, _quoted(program)))
    for path in _CONTAINER_DROP_INS:
        units += _place(path, _shipped("containers.conf"))
    if jobs is not None:
        if jobs.exists() and not jobs.is_dir():
            raise ConfigError(f"--jobs {jobs} is not a folder; name the folder that holds the job files")
        units += [*_place(_JOBS_DROP_IN, _shipped("jobs.conf").replace(_SHIPPED_JOBS, _quoted(jobs))), *_folder(jobs)]
    if templates or _TEMPLATES_DROP_IN.exists():  # The same as for jobs, with no folder.
        units += _place(_TEMPLATES_DROP_IN, re.sub('(?m)^Environment="ARGUMENTS=.*\n', "", _shipped("jobs.conf")))
    # It makes Nomad wait for the daemon at boot. No host without readiness checks should pay for that.
    if _READINESS_DROP_IN.exists() if readiness is None else readiness:
        units += _place(_READINESS_DROP_IN, _shipped("readiness.conf"))
    elif _READINESS_DROP_IN.exists():
        units += [*_back_up_if_edited(_READINESS_DROP_IN), delete(_READINESS_DROP_IN)]
    return list(dict.fromkeys([*units, *(systemctl("daemon-reload") if units else ()), *_order_steps()]))


def _order_steps() -> list[InstallStep]:
    """A unit starts its own target. But one that runs since before an upgrade has not, and is never restarted."""
    needed = [target for name, target in ORDER_OF.items() if is_active(name) and not _is_masked(_UNITS / target)]
    idle = [target for target in needed if not is_active(target)]
    return systemctl("start", "--job-mode=ignore-dependencies", *idle) if idle else []


def is_enabled(name: str) -> bool:
    return os.path.lexists(_WANTS / name)


def not_started() -> list[str]:
    """Those of the hooks and the daemon that are enabled, and do not run."""
    return [name for name in (HOOKS, DAEMON) if is_enabled(name) and not is_active(name)]


def is_active(name: str) -> bool:
    argv = ["systemctl", "is-active", name]
    if not _systemd_runs():
        return False
    return not subprocess.run(argv, env=child_environment(), capture_output=True, check=False).returncode


def config_template() -> str:
    return _shipped("config.toml")


def uninstall_steps() -> tuple[list[InstallStep], list[Path]]:
    """Returns the steps, and the folders that stay because they hold the operator's files."""
    units = [name for name in (DRAIN, DAEMON, HOOKS, CREDENTIALS, *ORDER_OF.values()) if (_UNITS / name).is_file()]
    steps: list[InstallStep] = systemctl("stop", *units) if units else []
    steps += [delete(_WANTS / name) for name in (DRAIN, DAEMON, HOOKS) if is_enabled(name)]
    for path in (
        *(_UNITS / name for name in units),
        *_CONTAINER_DROP_INS,
        _JOBS_DROP_IN,
        _TEMPLATES_DROP_IN,
        _READINESS_DROP_IN,
        _SYSUSERS,
    ):
        if path.is_file():
            steps += [*_back_up_if_edited(path), delete(path)]
    if units:
        steps += systemctl("daemon-reload")
    if CONFIG.is_file() and _read(CONFIG) == config_template():
        steps.append(delete(CONFIG))

    # Other programs may have drop-ins there too.
    steps += [delete(path.parent) for path in _CONTAINER_DROP_INS if _is_emptied(path.parent, steps)]

    kept = []
    for folder in filter(Path.is_dir, (_JOBS_DROP_IN.parent, CONFIG.parent, STATE)):
        if _is_emptied(folder, steps):
            steps.append(delete(folder))
        else:
            kept.append(folder)
    # Keep the user while its files remain: a new user could get its ID, and read the tokens.
    if user_exists() and not {CONFIG.parent, STATE}.intersection(kept):
        steps.append(run("userdel", USER))
    return steps, kept


def _is_emptied(folder: Path, steps: list[InstallStep]) -> bool:
    if not os.access(folder, os.R_OK):
        return False
    return all(delete(path) in steps and back_up(path) not in steps for path in folder.iterdir())


def why_not_runnable(program: Path) -> str:
    """Returns why the units could not run this installation, or the empty string."""
    for path in (program, program.resolve(), Path(sys.executable).resolve(), Path(__file__).resolve()):
        if not path.exists():
            return f"{path} does not exist"
        if hidden := next((folder for folder in _HIDDEN if path.is_relative_to(folder)), None):
            return f"{path} is under {hidden}, which the units cannot see"
        if closed := next((part for part in (path, *path.parents) if not _open_to_others(part)), None):
            return f"{closed} is closed to the user {USER}"
    return ""


def user_can_read(path: Path) -> bool:
    """Whether the units can. Until their user exists, an ID that owns nothing stands in for it."""
    if any(place.is_relative_to(folder) for place in (path, path.resolve()) for folder in _HIDDEN):
        return False
    return may_read(USER, path)


def may_read(user: str, path: Path) -> bool:
    test = ["/bin/sh", "-c", 'test -r "$0"', str(path)]
    return not subprocess.run(test, **as_user(user), env={}, check=False).returncode


def as_user(name: str = USER) -> dict[str, Any]:
    """The arguments that make a child process that user."""
    if not user_exists(name):
        return {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
    user = pwd.getpwnam(name)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": os.getgrouplist(name, user.pw_gid)}


def _open_to_others(path: Path) -> bool:
    return bool(path.stat().st_mode & (stat.S_IXOTH if path.is_dir() else stat.S_IROTH))


def _place(path: Path, body: str) -> Iterator[InstallStep]:
    if not _is_masked(path) and not (path.exists() and _read(path) == _with_checksum(body)):
        yield from _folder(path.parent)
        yield from _back_up_if_edited(path)
        yield replace(write(path, _with_checksum(body)), writes_unit=True)


def _is_masked(path: Path) -> bool:
    return path.resolve() == Path(os.devnull)


def _back_up_if_edited(path: Path) -> Iterator[InstallStep]:
    if path.exists():
        text = _read(path)
        if text != _with_checksum(text.partition("\n")[2]):
            yield back_up(path)


def _with_checksum(body: str) -> str:
    """The checksum tells a file of another version from one that somebody edited."""
    checksum = hashlib.sha256(body.encode()).hexdigest()[:8]
    return f"# Written by `consul-reconciler install-units` ({checksum}). Put changes in a drop-in.\n{body}"


def _folder(path: Path) -> list[InstallStep]:
    return [] if path.is_dir() else [make_folder(path)]


def systemctl(*arguments: str) -> list[InstallStep]:
    return [run("systemctl", *arguments)] if _systemd_runs() else []


def _systemd_runs() -> bool:
    """It does not while an image is being built."""
    return Path("/run/systemd/system").is_dir()


def _quoted(path: Path) -> str:
    """Quotes a path for a unit's command line."""
    if not str(path).isprintable() or re.search(r"""["'\\$]""", str(path)):
        raise ConfigError(f"a unit cannot name {str(path)!r}; use a path without quotes, `\\`, `$` or control codes")
    return shlex.quote(str(path)).replace("%", "%%")


def _shipped(name: str) -> str:
    return _read(shipped("systemd") / name)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def user_exists(name: str = USER) -> bool:
    try:
        pwd.getpwnam(name)
    except KeyError:
        return False
    return True
