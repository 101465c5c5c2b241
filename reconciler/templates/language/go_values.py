"""Stand-ins for Go's structs and typed maps, and how Go prints and encodes them.

Apart from these, a template only ever holds strings, numbers, lists and dicts. It can look up nothing but their fields.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

from reconciler.templates.language.query import FunctionError

missing_is_error: ContextVar[bool] = ContextVar("missing_is_error", default=False)


def to_bytes(text: str) -> bytes:
    """Go's strings are bytes, and a key may hold any."""
    return text.encode(errors="surrogateescape")


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class JsonNumber(str):
    """Go's json.Number, as in Vault's secrets: a string to functions, and a number to encoders."""

    def number(self) -> int | float:
        return int(self) if re.fullmatch("-?[0-9]{1,19}", self) and abs(int(self)) < 2**63 else float(self)


class GoStruct:
    """Fields are in Go's order. `methods` are neither printed nor encoded. `encoded` replaces the fields in JSON."""

    def __init__(
        self, kind: str, fields: dict[str, Any], methods: Mapping[str, object] | None = None, encoded: object = None
    ) -> None:
        self.kind, self.fields, self.methods, self.encoded = kind, fields, methods or {}, encoded

    def field(self, name: str) -> object:
        if name in self.fields:
            return self.fields[name]
        if name in self.methods:
            return self.methods[name]
        raise FunctionError(f"{self.kind} has no field {name}; it has {', '.join([*self.fields, *self.methods])}")

    def __str__(self) -> str:
        if "String" in self.methods:
            return str(self.methods["String"])
        return "{" + " ".join(map(printed, self.fields.values())) + "}"


class TypedMap(dict[Any, Any]):
    """A map whose missing keys give its type's zero value. One made from None is Go's nil map."""

    def __init__(self, items: Mapping[Any, Any] | None, zero: object = "") -> None:
        super().__init__(items or {})
        self.zero, self.nil = zero, items is None
        self.methods: dict[str, object] = {}

    def __gotemplate_lookup__(self, name: str) -> object:
        if name in self.methods:
            return self.methods[name]
        return self[name] if missing_is_error.get() else self.get(name, self.zero)


def printed(value: object) -> str:
    """Formats a value as Go's `%v` does."""
    match value:
        case None:
            return "<nil>"
        case bool():
            return str(value).lower()
        case dict():
            return "map[" + " ".join(f"{key}:{printed(value[key])}" for key in sorted(value)) + "]"
        case list():
            return "[" + " ".join(map(printed, value)) + "]"
    return str(value)


def not_encodable(notation: str) -> FunctionError:
    fix = "pass a record through toJSON and parseJSON first, and take a variable's .ItemsMap"
    return FunctionError(f"only maps, lists and plain values can be written as {notation}; {fix}")


def json_encoder(*, pretty: bool, html: bool) -> Callable[[object], str]:
    special = re.compile("[\u2028\u2029\ud800-\udfff" + ("<>&]" if html else "]"))

    def escape(match: re.Match[str]) -> str:
        return r"\ufffd" if match[0] >= "\ud800" else f"\\u{ord(match[0]):04x}"

    def encode(value: object) -> str:
        return special.sub(escape, _json(value, "\n" if pretty else ""))

    return encode


def _json(value: object, margin: str) -> str:
    """`json.dumps` has no hook for floats, which is what every number from parseJSON is."""
    inner = margin and margin + "  "

    def enclose(brackets: str, members: list[str]) -> str:
        return brackets[0] + inner + f",{inner}".join(members) + margin + brackets[1] if members else brackets

    def members(fields: Mapping[str, object]) -> str:
        colon = ": " if margin else ":"
        return enclose("{}", [_json(name, "") + colon + _json(item, inner) for name, item in fields.items()])

    match value:
        case GoStruct(kind="NomadVarItem"):
            return _json(str(value), "")
        case GoStruct() if value.encoded is not None:
            return _json(value.encoded, margin)
        case JsonNumber():
            return str(value)
        case GoStruct():
            return members(value.fields)
        case TypedMap(nil=True):
            return "null"
        case dict():
            return members({str(key): value[key] for key in sorted(value, key=str)})
        case list() | tuple():
            return enclose("[]", [_json(item, inner) for item in value])
        case float() if value == 0 or 1e-6 <= abs(value) < 1e21:
            return format(Decimal(repr(value)).normalize(), "f")
        case float():
            return json.dumps(value, allow_nan=False).replace("e-0", "e-")
        case None | str() | int():
            return json.dumps(value, ensure_ascii=False)
    raise FunctionError("the value cannot be written as JSON")
