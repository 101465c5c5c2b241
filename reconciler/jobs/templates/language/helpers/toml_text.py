"""`toTOML`, in the layout of Go's BurntSushi/toml. Python's writers order, indent and wrap differently."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from reconciler.jobs.templates.language.go_values import JsonNumber, is_nil, not_encodable
from reconciler.jobs.templates.language.query import FunctionError


def to_toml(value: object) -> str:
    return "\n".join(_table((), value)).strip() if isinstance(value, dict) else _inline(value)


def _table(path: tuple[str, ...], table: dict[Any, Any]) -> Iterator[str]:
    margin = "  " * len(path)
    for key, value in _members(table):
        name = ".".join((*path, key))
        if not _is_table(value):
            yield f"{margin}{key} = {_inline(value)}"
        elif isinstance(value, dict):
            yield f"{margin}[{name}]" if path else f"\n[{name}]"
            yield from _table((*path, key), value)
        else:
            for item in value:
                yield f"\n{margin}[[{name}]]"
                yield from _table((*path, key), item)


def _members(table: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Plain values come before tables. TOML has no null, so those are left out."""
    if not all(isinstance(key, str) for key in table):
        raise FunctionError("a key in TOML must be a string")
    for key in sorted(table, key=lambda key: (_is_table(table[key]), key)):
        value = table[key]
        if not is_nil(value):
            yield key if re.fullmatch("[A-Za-z0-9_-]+", key) else _inline(key), value


def _is_table(value: object) -> bool:
    tables = value if isinstance(value, list) else [value]
    return bool(tables) and all(isinstance(table, dict) for table in tables)


def _inline(value: object) -> str:
    match value:
        case dict():
            return "{" + ", ".join(f"{key} = {_inline(item)}" for key, item in _members(value)) + "}"
        case list():
            return "[" + ", ".join(map(_inline, value)) + "]"
        case JsonNumber():
            return _inline(value.number())
        case float() if math.isfinite(value):
            text = format(Decimal(repr(value)), "f")
            return text if "." in text else f"{text}.0"
        case float():
            return str(value)
        case str() | int():
            return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
        case None:
            raise FunctionError("TOML has no null")
    raise not_encodable("TOML")
