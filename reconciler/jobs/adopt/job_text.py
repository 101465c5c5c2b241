"""Writes HCL, laid out as `nomad fmt` would."""

import re
from collections.abc import Mapping
from typing import TypeAlias

from reconciler.clients.api import quoted

Attributes: TypeAlias = Mapping[str, "str | int | bool | Attributes"]
# What HCL would evaluate or unescape. A reference to one of Nomad's variables stays as it is.
_OPENING = re.compile(r"(?!\$\{(?:NOMAD_|node\.|attr\.|meta\.)\w+(?:\.\w+)*\})[$%](?=[$%]*\{)")


def block(kind: str, label: str = "", attributes: Attributes | None = None, *children: str) -> str:
    width = max(map(len, attributes or ()), default=0)
    lines = "\n".join(f"{name:{width}} = {_value(value)}" for name, value in (attributes or {}).items())
    body = re.sub("(?m)^(?=.)", "  ", "\n\n".join(filter(None, [lines, *children])))
    return f"{kind} {_value(label) + ' ' if label else ''}{{\n{body}\n}}"


def _value(value: "str | int | bool | Attributes") -> str:
    if isinstance(value, str):
        return _OPENING.sub(lambda match: f"\\u{ord(match[0]):04x}", quoted(value))
    if isinstance(value, int):
        return str(value).lower()
    return f"{{ {', '.join(f'{name} = {_value(each)}' for name, each in value.items())} }}"
