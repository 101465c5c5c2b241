"""HCL's values and types. A list or a set is a Python list, a tuple is a tuple, and a map or an object is a dict."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from reconciler.jobs.files.parse.syntax import as_text

MAX_SIZE = 4 * 1024 * 1024  # Characters and elements, in all the values that one file computes.
_NUMBER = re.compile(r"[+-]?[0-9]{1,40}(\.[0-9]{1,40})?([eE][+-]?[0-9]{1,2})?")
_KINDS = {bool: "bool", int: "number", float: "number", str: "string", list: "list", tuple: "tuple", dict: "object"}


class BadValueError(Exception):
    """The caller adds the line. The message never quotes a value, which may be a secret."""


class _Set(list[Any]):
    pass


@dataclass(frozen=True, slots=True)
class Type:
    kind: str
    parts: dict[Any, "Type"] = field(default_factory=dict)  # By name or position. A collection's element is at 0.


def kind_of(value: object) -> str:
    return next((kind for python, kind in _KINDS.items() if isinstance(value, python)), "null")


def members(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def type_of(value: object) -> Type:
    return Type(kind_of(value), {key: type_of(member) for key, member in members(value).items()})


def _wrong(value: object, wanted: str) -> BadValueError:
    return BadValueError(f"it needs {wanted}, and has a value of type {kind_of(value)}")


def to_string(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise _wrong(value, "a string")
    return value if isinstance(value, str) else as_text(value)


def to_number(value: object) -> int | float:
    if not isinstance(value, str):
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise _wrong(value, "a number")
        return value
    if not _NUMBER.fullmatch(value):
        raise BadValueError("it needs a number, as in 8080")
    exact = Decimal(value)
    if exact == int(exact):
        return int(exact)
    if Decimal(repr(float(exact))) != exact:
        raise BadValueError("a fraction may have at most 15 digits")
    return float(exact)


def to_whole_number(value: object) -> int:
    if not isinstance(number := to_number(value), int):
        raise BadValueError("only whole numbers are supported here")
    return number


def to_bool(value: object) -> bool:
    if isinstance(value, str):
        value = {"true": True, "1": True, "false": False, "0": False}.get(value, value)
    if not isinstance(value, bool):
        raise _wrong(value, "true or false")
    return value


def to_sequence(value: object) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise _wrong(value, "a list")
    return value


def to_map(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(value, "a map")
    return value


PRIMITIVES = {"string": to_string, "number": to_number, "bool": to_bool}


def convert(value: Any, wanted: Type) -> Any:
    kind, parts = wanted.kind, wanted.parts
    if value is None or kind == "null":
        return value
    if kind in PRIMITIVES:
        return PRIMITIVES[kind](value)
    if kind == "map":
        return {key: convert(member, parts[0]) for key, member in to_map(value).items()}
    if kind == "object":
        if missing := parts.keys() - to_map(value).keys():
            raise BadValueError(f"it lacks the attribute {min(missing)}")
        return {key: convert(value[key], part) for key, part in parts.items()}
    if kind == "tuple":
        if len(to_sequence(value)) != len(parts):
            raise BadValueError(f"its length must be {len(parts)}; for any length, write type = list(string)")
        return tuple(convert(value[index], part) for index, part in parts.items())
    elements = [convert(element, parts[0]) for element in to_sequence(value)]
    if kind == "set" and (None in elements or parts[0].kind not in PRIMITIVES):
        raise BadValueError("a set may hold only strings, numbers or bools here")
    return _Set(sorted(set(elements))) if kind == "set" else elements


def unified(values: Sequence[Any]) -> Sequence[Any]:
    """Gives values one type, as HCL does with the two results of a condition."""
    kinds = {kind_of(part) for part in _parts(values)} & PRIMITIVES.keys()
    if len(kinds) <= 1 or all(type_of(value) == type_of(values[0]) for value in values):
        return values
    if "string" not in kinds or any(isinstance(value, list | tuple | dict) for value in values):
        raise BadValueError("its values have different types; give them the same one")
    return [convert(value, Type("string")) for value in values]


def result_of_condition(chosen: object, other: object) -> Any:
    has_tuple = any(isinstance(part, tuple) and len(part) > 1 for part in _parts(chosen))
    if has_tuple and any(isinstance(part, _Set) for part in _parts(other)):
        raise BadValueError("its other result is a set, so Nomad would sort this one; declare that as a list")
    return unified([chosen, other])[0]


def _parts(value: object) -> Iterator[object]:
    yield value
    for member in members(value).values():
        yield from _parts(member)


def equal(left: object, right: object) -> bool:
    if all(isinstance(value, list | tuple | dict) for value in (left, right)):  # To HCL, no list equals [].
        raise BadValueError("comparing two lists or maps is not supported; compare their length()")
    return kind_of(left) == kind_of(right) and left == right


def check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise BadValueError(
            f"this file computes more than {MAX_SIZE // 2**20} MiB of values; move long text to `source`"
        )
