"""Prints values as Go's `fmt` does. What would show a Go address, or a Go type that is not known here, is an error."""

import math
import re
from dataclasses import replace
from typing import Any

from gotime.go import Time
from gotpl import TemplateExecutionError
from gotpl._compat.gofmt._core import _Directive, _format_directive
from gotpl.funcs.sprig.semver import Version
from gotpl.runtime import sync_vm
from gotpl.runtime.gofmt import sprintf

from reconciler.jobs.templates.language.go_values import (
    NIL,
    NOT_UTF8,
    Byte,
    GoStruct,
    Int64,
    JsonNumber,
    NilSlice,
    NoRecord,
    Strings,
    TypedMap,
    Uint64,
    YamlMap,
    to_bytes,
)

TYPE_NAMES: dict[type, str] = {
    type(None): "<nil>",
    type(NIL): "<nil>",
    bool: "bool",
    str: "string",
    JsonNumber: "json.Number",
    int: "int",
    Int64: "int64",
    Uint64: "uint64",
    Byte: "uint8",
    float: "float64",
}
_COLLECTIONS: dict[type, str] = {
    dict: "map[string]interface {}",
    YamlMap: "map[interface {}]interface {}",
    list: "[]interface {}",
    NilSlice: "[]interface {}",
    Strings: "[]string",
}
_TEST_IT = "the value is nil; test it with `if` or `with` first"
_VERBS = {bool: "t", int: "dbcoOqxXU", float: "gbeEfFGxX", str: "sqxX"}  # The first is what %v means.
_PLAIN = _Directive("", None, None, "v")


class UnprintableError(TemplateExecutionError):
    """The value stands for no Go value that has a text."""


def type_name(value: object, *_: object) -> str:
    if type(value) in _COLLECTIONS and not _holds_records(value):
        return _COLLECTIONS[type(value)]
    if type(value) not in TYPE_NAMES:
        raise TemplateExecutionError("the Go type of this list, map or record is not known; use sprig_kindOf")
    return TYPE_NAMES[type(value)]


def _holds_records(value: object) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, GoStruct) or any(map(_holds_records, members))


def action_text(value: object, *_: object) -> str:
    """What `{{ value }}` writes."""
    if isinstance(value, str | int) and not isinstance(value, bool):
        return str(value)
    if value is NIL or isinstance(value, NoRecord):
        raise TemplateExecutionError(_TEST_IT)
    if isinstance(value, TypedMap):
        value = dict(value)  # An action follows a pointer.
    if isinstance(value, GoStruct) and "String" not in value.methods:
        return _fields(value)
    return "<no value>" if value is None else formatted(_PLAIN, value, nested=True)


def formatted(directive: _Directive, value: Any, *_: object, nested: bool = False) -> str:
    """Go applies a verb to each member of a list or map, and to the text of what has a String method."""

    def member(item: object) -> str:
        return "<nil>" if item is None or item is NIL else formatted(directive, item, nested=True)

    if directive.verb == "T" and value is not NIL:
        return _scalar(replace(directive, verb="s"), type_name(value))
    if directive.verb == "p":
        raise TemplateExecutionError("%p is not supported; to look at a value, use toJSON")
    if directive.verb == "v" and "#" in directive.flags:
        return _as_go_source(replace(directive, flags=directive.flags.replace("#", "")), value)
    match value:
        case NoRecord() if directive.verb == "v":
            return _scalar(replace(directive, verb="s", precision=None), "<nil>")
        case NoRecord():
            raise TemplateExecutionError(_TEST_IT)
        case TypedMap(is_pointer=True) if nested:
            raise TemplateExecutionError("a variable in a list or map prints as an address; take its .ItemsMap")
        case TypedMap(is_pointer=True):
            return "&" + formatted(directive, dict(value))
        case dict():
            keys = sync_vm._sorted_mapping_keys(list(value))
            return "map[" + " ".join(f"{member(key)}:{member(value[key])}" for key in keys) + "]"
        case list():
            return "[" + " ".join(map(member, value)) + "]"
        case GoStruct(methods={"String": text}) if directive.verb in "vsqxX":
            return _scalar(directive, text)
        case GoStruct() if directive == _PLAIN and not (nested and value.is_pointer):
            return f"&{_fields(value)}" if value.is_pointer else _fields(value)
        case GoStruct():
            raise _unprintable(value)
        case Version() | Time() if directive.verb in "vsq":
            return _scalar(directive, str(value))
    if type(value) not in TYPE_NAMES:
        raise UnprintableError("this kind of value cannot be printed")
    return _scalar(directive, value)


def _as_go_source(directive: _Directive, value: object) -> str:
    def member(item: object) -> str:
        return "interface {}(nil)" if item is None or item is NIL else _as_go_source(directive, item)

    kind = type_name(value)
    match value:
        case dict():
            return kind + "{" + ", ".join(f"{member(key)}:{member(value[key])}" for key in sorted(value)) + "}"
        case list():
            return kind + ("(nil)" if isinstance(value, NilSlice) else "{" + ", ".join(map(member, value)) + "}")
        case Uint64():
            return _scalar(replace(directive, verb="x", flags=directive.flags + "#"), value)
    return _scalar(replace(directive, verb="q") if isinstance(value, str) else directive, value)


def _unprintable(record: GoStruct) -> TemplateExecutionError:
    return TemplateExecutionError(f"a {record.kind} cannot be printed here; print its fields, or use toJSON")


def _fields(record: GoStruct) -> str:
    if record.kind in {"HealthCheck", "NomadVariable"}:  # Go's have more fields.
        raise _unprintable(record)
    return "{" + formatted(_PLAIN, list(record.fields.values()))[1:-1] + "}"


def _scalar(directive: _Directive, value: object) -> str:
    verbs = next((verbs for kind, verbs in _VERBS.items() if isinstance(value, kind)), None)
    if verbs is None:
        return _format_directive(directive, NIL, "go")
    if directive.verb == "v":
        directive = replace(directive, verb=verbs[0], flags=directive.flags.replace("+", ""))
    if directive.verb not in verbs:
        return f"%!{directive.verb}({type_name(value)}={_scalar(replace(directive, verb=verbs[0]), value)})"
    if _gotpl_differs(directive, value):
        raise TemplateExecutionError("printf does not support this verb with these flags, or on this value")
    if isinstance(value, int) and directive.verb in "boOxX":
        directive = _with_digits(directive, value)
    text = _format_directive(directive, value, "go")
    # gotpl pads a float with zeros before its sign.
    return re.sub("^(0+)([-+ ])(?=[0-9])", r"\2\1", text) if isinstance(value, float) else text


def _with_digits(directive: _Directive, value: int) -> _Directive:
    """Go's zeros fill the width before a prefix such as `0x` is added, and a leading zero is octal's prefix."""
    flags, digits = set(directive.flags), directive.precision
    if digits is None and directive.width and flags & {"0", "-"} == {"0"}:
        digits = directive.width - (value < 0 or bool(flags & {"+", " "}))
    if directive.verb == "o" and (value == 0 or (digits or 0) > len(f"{abs(value):o}")):
        flags.discard("#")
    return replace(directive, flags="".join(flags), precision=digits)


def _gotpl_differs(directive: _Directive, value: object) -> bool:
    flags, verb = set(directive.flags), directive.verb
    match value:
        case str() if verb == "q":
            return bool(NOT_UTF8.search(value))
        case str():
            return verb in "xX" and ("#" in flags or (" " in flags and len(to_bytes(value)) > 1))
        case int() if verb == "U":
            return value < 0 or bool(flags & {"#", "0"}) or directive.precision in {1, 2, 3}
        case int():
            return ("#" in flags and verb == "O") or directive.precision == value == 0
        case float() if not math.isfinite(value):
            return bool(flags - {"-", "#"})
        case float() if verb in "bxX":
            too_large = verb == "b" and not 0 < abs(value) < 2**52
            return too_large or bool(flags - {"-", "0"}) or directive.precision is not None
        case float():
            return "#" in flags and (verb in "gG" or directive.precision == 0)
    return False


def printf(layout: str, *values: object) -> str:
    layout = re.sub("%[-+# 0-9.]*%", "%%", layout)  # gotpl takes a percent sign with flags for a verb.
    return sprintf(layout, *(NIL if value is None else value for value in values))


def print_values(*values: object) -> str:
    """A space goes between two values if neither is a string."""
    parts = []
    for at, value in enumerate(values):
        if at and not isinstance(value, str) and not isinstance(values[at - 1], str):
            parts.append(" ")
        parts.append(formatted(_PLAIN, value))
    return "".join(parts)


def print_line(*values: object) -> str:
    return " ".join(formatted(_PLAIN, value) for value in values) + "\n"


def js(*values: object) -> str:
    text = sync_vm._js(*values, format_mode="go")
    return "".join(c if c.isascii() or c.isprintable() or NOT_UTF8.match(c) else f"\\u{ord(c):04X}" for c in text)
