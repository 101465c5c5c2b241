"""Adds settings to the configuration file, and keeps the operator's lines and comments."""

import itertools
import os
import stat
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from reconciler.config.files import read_text
from reconciler.host.atomic_write import replace_file
from reconciler.install.steps import InstallStep
from reconciler.install.units import CONFIG, config_template
from reconciler.model.errors import ConfigError, ReconcilerError

_NEW = "# After a change: consul-reconciler doctor && systemctl reload consul-reconciler\n"
_LIMIT = 1024 * 1024


def config_steps(changes: Mapping[str, Any]) -> Iterator[InstallStep]:
    """`changes` has the shape of the file."""
    old = _text()
    own = old not in ("", config_template())
    expected = _merge(tomllib.loads(old), changes)
    if CONFIG.exists() and expected == tomllib.loads(old):
        return
    new = tomlkit.dumps(_merge(tomlkit.parse(old if own else _NEW), changes, _item))
    shown = tomlkit.dumps(_merge({}, changes, _item))  # Not the whole file, which may hold a token.
    if not _means(new, expected):
        raise ConfigError(f"{CONFIG} is laid out in a way that setup cannot add to; add this yourself:\n{shown}")

    def write() -> None:
        if _text() != old:
            raise ReconcilerError("it has changed since setup read it")
        _write_like(CONFIG, CONFIG.resolve(), new.encode())

    if own:
        yield from keep_old(CONFIG)
    yield InstallStep(f"{'add to' if own else 'write'} {CONFIG}", write, shown)


def keep_old(path: Path) -> Iterator[InstallStep]:
    """Saves the file under the first free name, unless an earlier run has saved the same."""
    for number in itertools.count(1):
        copy = path.with_name(f"{path.name}.old{number}")
        if not os.path.lexists(copy):
            break
        if copy.is_file() and copy.read_bytes() == path.read_bytes():
            return
    yield InstallStep(f"save {path} as {copy.name}", lambda: _write_like(path, copy, path.read_bytes()))


def _write_like(model: Path, path: Path, content: bytes) -> None:
    """With the owner and mode of `model`, which may be closed to others because it holds a token."""
    if model.exists():
        status = model.stat()
        replace_file(path, content, stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid))
    else:
        replace_file(path, content, 0o644)


def _text() -> str:
    return read_text(CONFIG, _LIMIT) if CONFIG.exists() else ""


def _merge(document: Any, changes: Mapping[str, Any], convert: Callable[[Any], Any] = lambda value: value) -> Any:
    for key, value in changes.items():
        if not isinstance(value, dict):
            document[key] = convert(value)
        elif value:
            _merge(document.setdefault(key, {}), value, convert)
    return document


def _item(value: Any) -> Any:
    """Writes a list of addresses one to a line."""
    if not isinstance(value, list):
        return value
    array = tomlkit.array()
    for address in value:
        array.append(_merge(tomlkit.inline_table(), address))
    return array.multiline(True)


def _means(text: str, expected: Mapping[str, Any]) -> bool:
    try:
        return tomllib.loads(text) == expected
    except tomllib.TOMLDecodeError:
        return False
