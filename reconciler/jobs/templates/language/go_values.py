"""Stand-ins for Go's structs, typed maps and integers, and how Go writes them as JSON.

Apart from these, a template only ever holds strings, numbers, lists and dicts. It can look up nothing but their fields.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from decimal import Decimal
from functools import wraps
from typing import Any

from gotpl.funcs.sprig import _values
from gotpl.runtime.gofmt import sprintf
from gotpl.runtime.values import UNTYPED_NIL

from reconciler.jobs.templates.language.query import FunctionError

missing_is_error: ContextVar[bool] = ContextVar("missing_is_error", default=False)
NIL = UNTYPED_NIL  # The word `nil`. None is a missing value.
NilSlice = _values.NilSlice
NOT_UTF8 = re.compile("[\ud800-\udfff]")


def to_bytes(text: str) -> bytes:
    """Go's strings are bytes, and a key may hold any."""
    return text.encode(errors="surrogateescape")


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def rejoined(value: object) -> object:
    """Bytes that were apart may now make a character. Equal strings must be equal to Python too."""
    if type(value) is str and not value.isascii() and NOT_UTF8.search(value):
        return to_text(to_bytes(value))
    return value


def on_whole_characters(function: Callable[..., str]) -> Callable[..., str]:
    """For a function that treats stray bytes otherwise than Go, or that puts U+FFFD in their place."""

    @wraps(function)
    def checked(*arguments: object) -> str:
        given, result = "".join(map(str, arguments)), function(*arguments)
        if NOT_UTF8.search(given) or ("\ufffd" in result and "\ufffd" not in given):
            raise FunctionError("the text or the result is not whole UTF-8 characters; slice and base64Decode take any")
        return result

    return checked


class Int64(int):
    """Go tells this from an int when it prints a type, and Sprig when it compares values."""

    @classmethod
    def wrapped(cls, number: int) -> "Int64":
        return cls((number + 2**63) % 2**64 - 2**63)


class Uint64(int):
    @classmethod
    def wrapped(cls, number: int) -> "Uint64":
        return cls(number % 2**64)


class Byte(Uint64):
    """What `index` takes from a string."""


class NoRecord(frozenset[object]):
    """A pointer to no record. Unlike `nil` it has a type, so Sprig takes it for a value, but an empty one."""


NO_RECORD = NoRecord()


class TypedList(list[Any]):
    """A list of records, tags or numbers. A plain list is Go's `[]interface {}`."""


class NilTypedList(TypedList, NilSlice):
    pass


class Strings(TypedList):
    """Go's `[]string`, which Sprig sorts in place. A slice of one shares its items."""

    def __init__(self, items: Iterable[str] = ()) -> None:
        super().__init__(items)
        self._whole, self._start = self, 0
        self._slices: list[Strings] = []

    def slice(self, start: int, length: int) -> "Strings":
        part = Strings(self[start : start + length])
        part._whole, part._start = self._whole, self._start + start
        self._whole._slices.append(part)
        return part

    def sort_in_place(self) -> None:
        whole = self._whole
        whole[self._start : self._start + len(self)] = sorted(self, key=to_bytes)
        for part in whole._slices:
            part[:] = whole[part._start : part._start + len(part)]


def sliced(whole: object, start: int, items: list[Any]) -> list[Any]:
    """Gives `items`, which begin at `start` in `whole`, its type."""
    if isinstance(whole, Strings):
        return whole.slice(start, len(items))
    return type(whole)(items) if isinstance(whole, list) else items


class YamlMap(dict[Any, Any]):
    """Go's `map[interface {}]interface {}`."""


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

    @property
    def is_pointer(self) -> bool:
        return self.kind not in {"NomadVarItem", "ServiceAddress", "Time", "Tuple", "Weights", "nanoTime"}

    def __eq__(self, other: object) -> bool:
        """Go's DeepEqual, for Sprig. Items of two variables differ."""

        def compared(record: GoStruct) -> object:
            return record.kind, record.fields, record.encoded, record.methods.get("Metadata")

        return isinstance(other, GoStruct) and compared(self) == compared(other)

    __hash__ = None  # type: ignore[assignment]


class TypedMap(dict[Any, Any]):
    """A map whose missing keys give its type's zero value. One made from None is Go's nil map."""

    def __init__(self, items: Mapping[Any, Any] | None, zero: object = "") -> None:
        super().__init__(items or {})
        self.zero, self.nil = zero, items is None
        self.methods: dict[str, object] = {}
        self.is_pointer = False  # As what nomadVar gives is.

    def __gotemplate_lookup__(self, name: str) -> object:
        if name in self.methods:
            return self.methods[name]
        return self[name] if missing_is_error.get() else self.get(name, self.zero)


def is_nil(value: object) -> bool:
    if isinstance(value, TypedMap):
        return value.nil
    return value is None or value is NIL or isinstance(value, NilSlice | NoRecord)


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


def _quoted_item(text: str) -> str:
    """consul-template writes a variable's item with `%q`, some of whose escapes JSON lacks."""
    quoted = sprintf("%q", text)
    try:
        json.loads(quoted)
    except ValueError:
        raise FunctionError("a variable's item holds a control character; take its .Value") from None
    return quoted


def _json(value: object, margin: str) -> str:
    """`json.dumps` has no hook for floats, which is what every number from parseJSON is."""
    inner = margin and margin + "  "

    def enclose(brackets: str, members: list[str]) -> str:
        return brackets[0] + inner + f",{inner}".join(members) + margin + brackets[1] if members else brackets

    def members(fields: Mapping[str, object]) -> str:
        colon = ": " if margin else ":"
        return enclose("{}", [_json(name, "") + colon + _json(item, inner) for name, item in fields.items()])

    match value:
        case _ if is_nil(value):
            return "null"
        case GoStruct(kind="NomadVarItem"):
            return _quoted_item(value.fields["Value"])
        case GoStruct() if value.encoded is not None:
            return _json(value.encoded, margin)
        case JsonNumber():
            return str(value)
        case GoStruct():
            return members(value.fields)
        case dict():
            return members({str(key): value[key] for key in sorted(value, key=lambda key: to_bytes(str(key)))})
        case list() | tuple():
            return enclose("[]", [_json(item, inner) for item in value])
        case float() if value == 0 or 1e-6 <= abs(value) < 1e21:
            return format(Decimal(repr(value)).normalize(), "f")
        case float():
            return json.dumps(value, allow_nan=False).replace("e-0", "e-")
        case str() | int():
            return json.dumps(value, ensure_ascii=False)
    raise FunctionError("the value cannot be written as JSON")
