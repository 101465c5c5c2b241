"""The functions and operators that give exactly Nomad's result. Each raises BadValueError."""

import base64
import json
import operator
import re
from collections.abc import Callable
from typing import Any

from reconciler.jobs.files.parse.hcl.conversions import (
    BadValueError,
    check_size,
    equal,
    to_bool,
    to_map,
    to_number,
    to_sequence,
    to_string,
    to_whole_number,
    unified,
)

_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))  # Go's.


def _each_letter(change: Callable[[str], str]) -> Callable[[Any], str]:
    def function(text: Any) -> str:
        changed = "".join(map(change, to_string(text)))
        if len(changed) != len(to_string(text)):  # Python makes two letters of one, and Go does not.
            raise BadValueError("a letter in it is not supported; write the result out")
        return changed

    return function


def _replace(text: Any, old: Any, new: Any) -> str:
    text, old, new = map(to_string, (text, old, new))
    check_size(text.count(old) * len(new))
    return str(text.replace(old, new))


def _split(separator: Any, text: Any) -> list[str]:
    return to_string(text).split(to_string(separator)) if to_string(separator) else list(to_string(text))


def _join(separator: Any, first: Any, *more: Any) -> str:
    words = [to_string(word) for each in (first, *more) for word in to_sequence(each)]
    check_size(len(words) * len(to_string(separator)))
    return to_string(separator).join(words)


def _concat(first: Any, *more: Any) -> object:
    elements = [element for each in (first, *more) for element in to_sequence(each)]
    return list(unified(elements)) if all(isinstance(each, list) for each in (first, *more)) else tuple(elements)


def _format(pattern: Any, *values: Any) -> str:
    verbs = re.findall("%.?", to_string(pattern).replace("%%", ""), re.S)
    if not {"%s", "%d"}.issuperset(verbs) or len(verbs) != len(values):
        raise BadValueError("only %s, %d and %% are supported, with one value for each %s or %d")
    pairs = zip(verbs, values, strict=True)
    return to_string(pattern) % tuple(to_string(v) if verb == "%s" else to_whole_number(v) for verb, v in pairs)


def _json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_json(key)}:{_json(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_json, value)) + "]"
    if isinstance(value, str):
        return re.sub("[<>&\u2028\u2029]", lambda c: f"\\u{ord(c[0]):04x}", json.dumps(value, ensure_ascii=False))
    return "null" if value is None else to_string(value)


FUNCTIONS: dict[str, Callable[..., object]] = {
    "base64encode": lambda text: base64.b64encode(to_string(text).encode()).decode(),
    "chomp": lambda text: to_string(text).rstrip("\r\n"),
    "concat": _concat,
    "contains": lambda elements, value: any(equal(element, value) for element in to_sequence(elements)),
    "format": _format,
    "join": _join,
    "jsonencode": _json,
    "keys": lambda value: tuple(sorted(to_map(value))),
    "length": lambda value: len(value if isinstance(value, dict) else to_sequence(value)),
    "lower": _each_letter(str.lower),
    "merge": lambda *maps: {key: value for each in maps if each is not None for key, value in to_map(each).items()},
    "replace": _replace,
    "split": _split,
    "trimprefix": lambda text, prefix: to_string(text).removeprefix(to_string(prefix)),
    "trimspace": lambda text: to_string(text).strip(_SPACE),
    "trimsuffix": lambda text, suffix: to_string(text).removesuffix(to_string(suffix)),
    "upper": _each_letter(str.upper),
}


def _on(kind: Callable[[object], Any], function: Callable[..., object]) -> Callable[..., object]:
    return lambda *operands: function(*map(kind, operands))


def _divide(left: int, right: int) -> int:
    if right == 0 or left % right:
        raise BadValueError("only a division that gives a whole number is supported")
    return left // right


def _remainder(left: int, right: int) -> int:
    if left < 0 or right <= 0:
        raise BadValueError("only the remainder of positive numbers is supported")
    return left % right


# HCL computes fractions with 512 bits, so Python's would give other digits.
BINARY: dict[str, Callable[..., object]] = {
    "+": _on(to_whole_number, operator.add),
    "-": _on(to_whole_number, operator.sub),
    "*": _on(to_whole_number, operator.mul),
    "/": _on(to_whole_number, _divide),
    "%": _on(to_whole_number, _remainder),
    "<": _on(to_number, operator.lt),
    "<=": _on(to_number, operator.le),
    ">": _on(to_number, operator.gt),
    ">=": _on(to_number, operator.ge),
    "&&": _on(to_bool, operator.and_),
    "||": _on(to_bool, operator.or_),
    "==": equal,
    "!=": lambda left, right: not equal(left, right),
}
UNARY = {"-": _on(to_number, operator.neg), "!": _on(to_bool, operator.not_)}
