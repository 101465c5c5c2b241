"""Converts a `task` block's driver, restart policy and templates."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from reconciler.jobs.files.parse.blocks import Block
from reconciler.jobs.files.parse.errors import JobFileError, quoted
from reconciler.jobs.files.parse.syntax import Text
from reconciler.jobs.files.parse.values import text
from reconciler.model.duration import NANOSECONDS
from reconciler.model.jobs.declared_task import (
    ChangeScript,
    CommandConfig,
    DriverConfig,
    NomadConfig,
    Origin,
    SourceVariable,
    SystemdConfig,
    Template,
    Wait,
    in_task_folder,
)
from reconciler.model.jobs.environment import interpolate, interpolated, references
from reconciler.model.jobs.job import RestartPolicy

_CONFIG = {
    "systemd": {"unit": '"haproxy.service"'},
    "command": {"running": '["pgrep", "-x", "haproxy"]', "exec": "", "signal": "", "restart": ""},
    "nomad": {"job": '"edge"', "task": '"haproxy"', "namespace": "", "group": ""},
}
_UNIT = re.compile(r"[A-Za-z0-9:_.@\\-]{1,255}")  # systemctl would take `*` for a pattern.
_NEEDED_FOR = {"signal": "signal", "restart": "restart", "script": "exec"}
_SOURCES = ("source", "data", "source_key", "source_variable")
VARIABLE_PATH = re.compile(r"[A-Za-z0-9_~/-]{1,128}")


def driver_config(task: Block, known: Mapping[str, str]) -> DriverConfig:
    driver = task.require("driver", '"systemd"')
    block, keys = task.one("config") or Block("config", "", task.line), _CONFIG[driver]
    for name in block.values:
        if name not in keys:
            raise block.error(name, f"the {driver} driver has no {quoted(name)}; its config takes {', '.join(keys)}")
    for name, example in keys.items():
        if example:
            block.require(name, example)
    values = _resolved(block, known, *keys)
    if driver == "nomad":
        return NomadConfig(**values)
    if driver == "command":
        return CommandConfig(**values)
    if not _UNIT.fullmatch(values["unit"]):
        raise block.error("unit", f'{quoted(values["unit"])} is not the name of a unit; write it as "haproxy.service"')
    return SystemdConfig(**values)


def require_command(config: DriverConfig, name: str, line: int, what: str) -> None:
    if isinstance(config, CommandConfig) and not getattr(config, name):
        raise JobFileError(line, f"{what} needs the task's {quoted(name)} command; add {name} = [...] to its config")


def tasks_with_scripts(group: Block) -> Iterator[str]:
    for owner in (group, *group.all("task")):
        if any(template.values.get("change_mode") == "script" for template in owner.all("template")):
            yield owner.label
        for service in owner.all("service"):
            for check in service.all("check"):
                if check.values.get("type") == "script":
                    yield check.values.get("task") or service.values.get("task") or owner.label


def user_of(task: Block, config: DriverConfig, known: Mapping[str, str]) -> str:
    user = interpolate(text(task.nodes["user"], "user"), known)
    if not re.fullmatch(r"([\w.@-]+(:[\w.@-]+)?)?", user):
        raise task.error("user", f'{quoted(user)} is not a user; write it as "nobody" or "1000:1000"')
    # A container has its own users, and it may take root to enter one.
    if user and isinstance(config, CommandConfig) and config.exec and not _stays_on_host(config.exec):
        fix = "remove it, and name the user in that command, as with `docker exec --user`"
        raise task.error("user", f'"user" applies only with exec = ["env"]; {fix}')
    return user


def _stays_on_host(command: tuple[str, ...]) -> bool:
    return Path(command[0]).name == "env" and all("=" in word for word in command[1:])


def restart_policy(group: Block, task: Block) -> RestartPolicy:
    values: dict[str, Any] = {}
    for block in (*group.all("restart"), *task.all("restart")):
        values |= block.values
        if values.get("interval") == 0:
            raise block.error("interval", 'an interval of 0 would not limit restarts; write one such as "30m"')
    return RestartPolicy(**values)


def template_of(block: Block, config: DriverConfig, known: Mapping[str, str] | None, file: Path) -> Template:
    """`known` is None where each allocation has its own variables."""
    if block.values.get("env"):
        fix = 'render a file, name it in the unit\'s EnvironmentFile=, and use change_mode = "restart"'
        raise block.error("env", f"env = true is not supported, since no task is started here; {fix}")
    if block.values.get("once"):
        raise block.error("once", "once = true is not supported; remove it, or use the `render` command")
    if sum(name in block.values or name in block.blocks for name in _SOURCES) != 1:
        sources = ", ".join(map(quoted, _SOURCES))
        raise block.error("data", f"a template takes its text from {sources}; give exactly one")
    block.require("destination", '"/etc/haproxy/haproxy.cfg"')
    resolved = _resolved(block, known, "source", "destination", "validate")
    values = {name: value for name, value in resolved.items() if name not in {"env", "once"}}
    values["destination"] = _destination(block, values["destination"], config)
    if "source_key" in values:
        values["source_key"] = _source_key(block, known)
    if variable := block.one("source_variable"):
        values["source_variable"] = _source_variable(variable, known)
    if values["destination"] == os.path.normpath(file.absolute()):
        raise block.error("destination", "the template would overwrite this job file; name another file")
    if "source" in values:
        block.require("source", '"haproxy.cfg.tmpl"')
        values["source"] = str(file.absolute().parent / values["source"])
        if os.path.normpath(values["source"]) == values["destination"]:
            raise block.error("destination", "the template would overwrite its own source; name another file")
    for name in ("uid", "gid"):
        if values.get(name) == -1:
            del values[name]
    for name in values.keys() & {"left_delimiter", "right_delimiter"}:
        block.require(name, '"[["' if name == "left_delimiter" else '"]]"')
    if "splay" in values:
        values["splay"] /= NANOSECONDS
    if wait := block.one("wait"):
        values["wait"] = _wait(wait)
    script = _change_script(block, known)
    template = Template(**values, change_script=script, origin=_origin(block, file), given=frozenset(values))
    if template.change_mode == "signal":
        block.require("change_signal", '"SIGHUP"')
    if template.change_mode == "script" and isinstance(config, NomadConfig):
        raise block.error("change_mode", 'a script cannot be run in a task that Nomad runs; use "signal" or "restart"')
    if name := _NEEDED_FOR.get(template.change_mode, ""):
        require_command(config, name, block.line, f"change_mode = {quoted(template.change_mode)}")
    return template


def _origin(template: Block, file: Path) -> Origin:
    data = template.nodes.get("data")
    if data and isinstance(data.value, Text) and data.value.file:
        return Origin(str(data.value.file), 1)
    return Origin(str(file), (data or template).line)


def _destination(block: Block, written: str, config: DriverConfig) -> str:
    path = os.path.normpath(in_task_folder(written))
    in_allocation = os.path.normpath(f"task/{path}").split("/")
    if written.rpartition("/")[2] in {"", ".", ".."}:
        why = "it is a folder; add the file's name"
    elif path.startswith("/"):
        return path
    elif not isinstance(config, NomadConfig):
        why = "only a task that Nomad runs has a task folder; write the file's absolute path"
    elif in_allocation[0] == ".." or len(in_allocation) < 2:
        why = 'it leaves the allocation\'s folders; begin it with "local/", "secrets/" or "../alloc/"'
    elif path.startswith("${"):
        why = 'its first folder must be written out; begin it with "local/", "secrets/", "../alloc/" or "/"'
    else:
        return path
    raise block.error("destination", f"{quoted(written)} cannot be a destination: {why}")


def destination_warnings(templates: Iterable[Template]) -> Iterator[str]:
    """In a Nomad job these paths are the task's, so one that was copied from there is probably a mistake."""
    for template in templates:
        first, _, rest = template.destination.removeprefix("/").partition("/")
        if not template.in_task_folder and first in {"local", "secrets", "alloc"}:
            meant = quoted(f"{'../alloc' if first == 'alloc' else first}/{rest}")
            what = f"{quoted(template.destination)} is a path on the host"
            yield f"{template.origin}: {what}; for the folder of a task that Nomad runs, write {meant}"


def _source_key(block: Block, known: Mapping[str, str] | None) -> str:
    block.require("source_key", '"config/haproxy.cfg"')
    key = _fixed(block, known, "source_key").removeprefix("/")
    if {"", ".", ".."}.intersection(key.split("/")) or not key.isprintable():
        raise block.error("source_key", f'{quoted(key)} is not the name of a key; write it as "config/haproxy.cfg"')
    return key


def _source_variable(block: Block, known: Mapping[str, str] | None) -> SourceVariable:
    block.require("path", '"config/edge"')
    block.require("item", '"haproxy_cfg"')
    path = _fixed(block, known, "path").strip("/")
    if not VARIABLE_PATH.fullmatch(path) or "//" in path:
        fix = "use at most 128 letters, digits and the characters - _ ~ /"
        raise block.error("path", f"{quoted(path)} is not the path of a variable; {fix}")
    return SourceVariable(path, _fixed(block, known, "item"))


def _fixed(block: Block, known: Mapping[str, str] | None, name: str) -> str:
    """Whoever may submit the Nomad job sets an allocation's variables, and must not choose the template's text."""
    if known is None and references(block.values[name]):
        raise block.error(name, f"{quoted(name)} cannot use an allocation's variables; write it out")
    value: str = _resolved(block, known, name)[name]
    return value


def _wait(block: Block) -> Wait:
    least = block.values.get("min", 5 * NANOSECONDS) / NANOSECONDS
    most = block.values["max"] / NANOSECONDS if "max" in block.values else 4 * least
    if most < least:
        raise block.error("max", '"max" is less than "min"; raise it')
    return Wait(least, most)


def _change_script(template: Block, known: Mapping[str, str] | None) -> ChangeScript | None:
    block = template.one("change_script")
    if block is None:
        if template.values.get("change_mode") == "script":
            raise template.error("change_mode", 'there is no script to run; add change_script { command = "..." }')
        return None
    block.require("command", '"/usr/local/bin/reload"')
    values = _resolved(block, known, "command", "args")
    values["timeout"] = values.get("timeout", 0) / NANOSECONDS or 5.0
    return ChangeScript(**values)


def _resolved(block: Block, known: Mapping[str, str] | None, *names: str) -> dict[str, Any]:
    """A copy of the block's values, with those of `names` interpolated."""
    if known is None:
        return dict(block.values)
    block.check_variables(known, *names)
    return block.values | {name: interpolated(block.values[name], known) for name in block.values.keys() & names}
