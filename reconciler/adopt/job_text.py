"""Writes HCL, laid out as `nomad fmt` would."""

import re
from collections.abc import Mapping
from typing import TypeAlias

from reconciler.clients.api import quoted

Attributes: TypeAlias = Mapping[str, "str | int | bool | Attributes"]


def block(kind: str, label: str = "", attributes: Attributes | None = None, *children: str) -> str:
    width = max(map(len, attributes or ()), default=0)
    lines = "\n".join(f"{name:{width}} = {_value(value)}" for name, value in (attributes or {}).items())
    body = re.sub("(?m)^(?=.)", "  ", "\n\n".join(filter(None, [lines, *children])))
    return f"{kind} {_value(label) + ' ' if label else ''}{{\n{body}\n}}"


def _value(value: "str | int | bool | Attributes") -> str:
    if isinstance(value, str):
        return re.sub(r"([$%])\{(?!(?<=\$\{)NOMAD_\w+\})", r"\1\1{", quoted(value))
    if isinstance(value, int):
        return str(value).lower()
    return f"{{ {', '.join(f'{name} = {_value(each)}' for name, each in value.items())} }}"
