"""`parseYAML` and `toYAML`. Go's yaml.v2 is a port of libyaml, so libyaml reads and lays out the text.

Which plain words are numbers or booleans, and the order of keys, are Go's own.
"""

import base64
import math
import re
from collections.abc import Iterator
from datetime import date
from functools import cmp_to_key
from typing import Any

import yaml
from gotpl.runtime.gofmt import sprintf

from reconciler.jobs.templates.language.go_values import NOT_UTF8, JsonNumber, YamlMap, not_encodable, to_bytes, to_text
from reconciler.jobs.templates.language.query import FunctionError

_TAG = "tag:yaml.org,2002:"
_PLAIN = "plain"
_WORDS: dict[str, object] = {
    spelling: value
    for value, words in (
        (True, "y yes true on"),
        (False, "n no false off"),
        (None, "~ null"),
        (math.inf, ".inf +.inf"),
        (-math.inf, "-.inf"),
    )
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None, ".nan": math.nan, ".NaN": math.nan, ".NAN": math.nan}
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|(?P<octal>0[0-7]*)|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_BASE_60 = re.compile(r"[-+]?[0-9][0-9_]*(?::[0-5]?[0-9])+(?:\.[0-9_]*)?")
_CLOCK = r"(?:[01]?\d|2[0-3]):[0-5]?\d:[0-5]?\d(?:[.,]\d+)?"
_TIME = re.compile(rf"(\d{{4}})-(\d\d?)-(\d\d?)(?:[Tt]{_CLOCK}(?:Z|[-+]\d\d:\d\d)| +{_CLOCK})?", re.ASCII)


def parse_yaml(text: str) -> object:
    if not text:
        return {}
    loader = yaml.CBaseLoader(to_bytes(text))
    loader.resolve = lambda kind, _, implicit: _PLAIN if kind is yaml.ScalarNode and implicit[0] else ""
    try:
        return _value(loader.get_node()) if loader.check_node() else None
    except yaml.YAMLError as error:  # Its own text may quote the input.
        mark = getattr(error, "problem_mark", None)
        where = f" at its line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise FunctionError(f"the text is not YAML{where}") from None


def _value(node: Any) -> object:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        found = YamlMap()
        for key, item in node.value:
            value = _value(item)
            if key.value != "<<" or key.tag != _PLAIN:
                name = _value(key)
                if name in found and any(type(other) is not type(name) for other in found if other == name):
                    raise FunctionError("keys such as 1, 1.0 and true cannot share a map; quote them")
                found[name] = value
                continue
            for merged in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise FunctionError("<< takes a map or a list of maps")
                found |= merged
        return found
    if node.tag == f"{_TAG}binary":
        return to_text(base64.b64decode(node.value))
    if node.tag == f"{_TAG}float":
        return float(_scalar(node.value))
    return _scalar(node.value) if node.tag in {_PLAIN, f"{_TAG}int", f"{_TAG}bool", f"{_TAG}null"} else node.value


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    digits = text if text.startswith("_") else text.replace("_", "")
    if match := _INTEGER.fullmatch(digits):
        number = int(digits, 8 if match["octal"] else 0)
        if -(2**63) <= number < 2**64:
            return number
    return float(digits) if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)) else text


def to_yaml(value: object) -> str:
    events = [yaml.StreamStartEvent(), yaml.DocumentStartEvent(), *_events(value), yaml.DocumentEndEvent()]
    # The stream is left open, because its end would add `...` after some texts.
    return str(yaml.emit(events, Dumper=yaml.CDumper, allow_unicode=True)).strip()


def _events(value: object) -> Iterator[object]:
    match value:
        case dict():
            yield yaml.MappingStartEvent(None, None, True)
            for key in sorted(value, key=cmp_to_key(_compare_keys)):
                yield from _events(key)
                yield from _events(value[key])
            yield yaml.MappingEndEvent()
        case list() | tuple():
            yield yaml.SequenceStartEvent(None, None, True)
            for item in value:
                yield from _events(item)
            yield yaml.SequenceEndEvent()
        case JsonNumber():
            yield from _events(value.number())
        case str():
            if NOT_UTF8.search(value):
                raise FunctionError("a text is not UTF-8; use base64Encode")
            ambiguous = not isinstance(_scalar(value), str) or _BASE_60.fullmatch(value) or _is_time(value)
            style = "|" if "\n" in value else '"' if ambiguous else None
            yield yaml.ScalarEvent(None, None, (True, True), str(value), style=style)
        case None | int() | float():
            text = "null" if value is None else sprintf("%v", value)
            text = {"+Inf": ".inf", "-Inf": "-.inf", "NaN": ".nan"}.get(text, text)
            yield yaml.ScalarEvent(None, None, (True, True), text)
        case _:
            raise not_encodable("YAML")


def _is_time(text: str) -> bool:
    try:
        match = _TIME.fullmatch(text)
        return bool(match and date(*map(int, match.groups())))
    except ValueError:
        return False


def _compare_keys(left: Any, right: Any) -> int:
    """Numbers come before texts. Within a text, digits count as a number, and letters come last."""
    if not (isinstance(left, str) and isinstance(right, str)):
        ranks = [(1, 0) if key is None else (2, 0) if isinstance(key, str) else (0, key) for key in (left, right)]
        return -1 if ranks[0] < ranks[1] else 1
    at = next((at for at, pair in enumerate(zip(left, right, strict=False)) if pair[0] != pair[1]), None)
    if at is None:
        return len(left) - len(right)
    # A zero within a number is no leading zero.
    carry = "1" if "0" in {left[at], right[at]} and re.search(r"[1-9][0-9]*\Z", left[:at]) else "0"

    def rank(key: str) -> tuple[bool, int, int, str]:
        digits = re.split("[^0-9]", key[at:], maxsplit=1)[0]
        return (True, 0, 0, key[at]) if key[at].isalpha() else (False, int(carry + digits), len(digits), key[at])

    return -1 if rank(left) < rank(right) else 1
