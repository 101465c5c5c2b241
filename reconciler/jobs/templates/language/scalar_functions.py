"""consul-template's functions on strings and numbers. gotpl checks each call against the annotations here."""

import base64
import hashlib
import hmac
import json
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from reconciler.jobs.templates.language.go_values import (
    NOT_UTF8,
    Int64,
    Strings,
    TypedMap,
    Uint64,
    json_encoder,
    to_bytes,
    to_text,
)
from reconciler.jobs.templates.language.query import FunctionError

# Python's `strip` also takes the separators U+001C to U+001F.
_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_WORD = re.compile(r"\w+(?:['.:\u2019]\w+)*")


def trim(characters: str, text: str) -> str:
    return text.strip(characters)


def trim_space(text: str) -> str:
    return text.strip(_SPACE)


def trim_prefix(prefix: str, text: str) -> str:
    return text.removeprefix(prefix)


def trim_suffix(suffix: str, text: str) -> str:
    return text.removesuffix(suffix)


def replace_all(old: str, new: str, text: str) -> str:
    return text.replace(old, new)


def split(separator: str, text: str) -> list[str]:
    text = trim_space(text)
    return Strings(text.split(separator) if text and separator else text)


def split_to_map(between: str, within: str, text: str) -> TypedMap:
    return TypedMap(dict(pair.split(within, 1) for pair in split(between, text) if within in pair))


def join(separator: str, items: list[str]) -> str:
    if not all(isinstance(item, str) for item in items):
        raise FunctionError("it joins strings only; sprig_join takes any list")
    return separator.join(items)


def indent(spaces: int, text: str) -> str:
    if spaces < 0:
        raise FunctionError("the indent cannot be negative")
    return "\n".join(line and " " * spaces + line for line in text.split("\n"))


def to_title(text: str) -> str:
    def capitalise(word: re.Match[str]) -> str:
        return re.sub(r"[^\W\d_]", lambda letter: letter[0].title(), word[0], count=1)

    return _WORD.sub(capitalise, text)


def parse_bool(text: str) -> bool:
    if text in {"1", "t", "T", "true", "True", "TRUE"}:
        return True
    if text in {"", "0", "f", "F", "false", "False", "FALSE"}:
        return False
    raise FunctionError("the text is neither true nor false")


def parse_int(text: str) -> int:
    return Int64(_parse_integer(text, "[+-]?", range(-(2**63), 2**63)))


def parse_uint(text: str) -> int:
    return Uint64(_parse_integer(text, "", range(2**64)))


def _parse_integer(text: str, sign: str, allowed: range) -> int:
    if not re.fullmatch(f"{sign}[0-9]{{1,100}}", text or "0") or int(text or "0") not in allowed:
        raise FunctionError("the text is not a whole number of 64 bits; if it ends in a newline, use trimSpace first")
    return int(text or "0")


def parse_float(text: str) -> float:
    if not re.fullmatch(r"(?i)[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity|nan)", text or "0"):
        raise FunctionError("the text is not a number")
    return float(text or "0")


def parse_json(text: str) -> object:
    def refuse(_: str) -> None:
        raise FunctionError("the text is not JSON: it holds NaN or Infinity")

    try:
        value = json.loads(text or "{}", parse_int=float, parse_constant=refuse)
    except json.JSONDecodeError as error:
        raise FunctionError(f"the text is not JSON at its line {error.lineno}, column {error.colno}") from None
    if NOT_UTF8.search(json.dumps(value, ensure_ascii=False)):
        raise FunctionError("a string in the JSON is not UTF-8")
    return value


def hmac_sha256(message: str, key: str) -> str:
    return hmac.new(to_bytes(key), to_bytes(message), "sha256").hexdigest()


def _on_bytes(convert: Callable[[bytes], bytes]) -> Callable[[str], str]:
    def function(text: str) -> str:
        return to_text(convert(to_bytes(text)))

    return function


def _from_base64(alphabet: bytes) -> Callable[[str], str]:
    def decode(data: bytes) -> bytes:
        try:
            return base64.b64decode(data.translate(None, b"\r\n"), alphabet, validate=True)
        except ValueError:
            raise FunctionError("the text is not base64") from None

    return _on_bytes(decode)


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[..., object]:
    """The last argument comes first, so that `5 | subtract 2` is 3."""

    def function(right: int | float, left: int | float) -> object:
        if isinstance(left, float) or isinstance(right, float):
            return operation(left, right)
        kind = Uint64 if isinstance(left, Uint64) and isinstance(right, Uint64) else Int64
        return kind.wrapped(operation(kind.wrapped(left), kind.wrapped(right)))

    return function


def _chooser(prefers_left: Callable[[Any, Any], bool]) -> Callable[..., object]:
    compare = _arithmetic(prefers_left)

    def function(right: int | float, left: int | float) -> object:
        chosen = left if compare(right, left) else right
        return Int64(chosen) if type(chosen) is int else Uint64(chosen) if isinstance(chosen, Uint64) else chosen

    return function


def _divide(left: float, right: float) -> float:
    if isinstance(left, float) or isinstance(right, float):
        return left / right if right else left * math.inf
    if right == 0:
        raise FunctionError("division by zero")
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)  # Go rounds towards zero.


def _modulo(left: float, right: float) -> float:
    if isinstance(left, float) or isinstance(right, float):
        raise FunctionError("it takes whole numbers only")
    return left - right * _divide(left, right)


FUNCTIONS: dict[str, Callable[..., object]] = {
    "trim": trim,
    "trimSpace": trim_space,
    "trimPrefix": trim_prefix,
    "trimSuffix": trim_suffix,
    "replaceAll": replace_all,
    "split": split,
    "splitToMap": split_to_map,
    "join": join,
    "indent": indent,
    "toTitle": to_title,
    "parseBool": parse_bool,
    "parseInt": parse_int,
    "parseUint": parse_uint,
    "parseFloat": parse_float,
    "parseJSON": parse_json,
    "toJSON": json_encoder(pretty=False, html=True),
    "toJSONPretty": json_encoder(pretty=True, html=True),
    "toUnescapedJSON": json_encoder(pretty=False, html=False),
    "toUnescapedJSONPretty": json_encoder(pretty=True, html=False),
    "base64Encode": _on_bytes(base64.b64encode),
    "base64URLEncode": _on_bytes(base64.urlsafe_b64encode),
    "base64Decode": _from_base64(b"+/"),
    "base64URLDecode": _from_base64(b"-_"),
    "sha256Hex": _on_bytes(lambda data: hashlib.sha256(data).hexdigest().encode()),
    "md5sum": _on_bytes(lambda data: hashlib.md5(data, usedforsecurity=False).hexdigest().encode()),
    "hmacSHA256Hex": hmac_sha256,
    "add": _arithmetic(operator.add),
    "subtract": _arithmetic(operator.sub),
    "multiply": _arithmetic(operator.mul),
    "divide": _arithmetic(_divide),
    "modulo": _arithmetic(_modulo),
    "minimum": _chooser(operator.lt),
    "maximum": _chooser(operator.gt),
}
