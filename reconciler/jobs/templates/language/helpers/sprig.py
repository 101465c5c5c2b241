"""gotpl's Sprig functions, corrected where they differ from Nomad's."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterator
from functools import reduce, wraps
from typing import Any

from gotpl.funcs.sprig import hermetic_text_func_map
from gotpl.funcs.sprig.semver import Version
from gotpl.runtime.results import unwrap_function_result

from reconciler.jobs.templates.language import collection_functions, scalar_functions
from reconciler.jobs.templates.language.go_values import (
    NOT_UTF8,
    GoStruct,
    Int64,
    NilSlice,
    NilTypedList,
    NoRecord,
    Strings,
    TypedList,
    TypedMap,
    Uint64,
    YamlMap,
    on_whole_characters,
    sliced,
    to_bytes,
)
from reconciler.jobs.templates.language.helpers.printing import TYPE_NAMES, type_name
from reconciler.jobs.templates.language.query import FunctionError

Function = Callable[..., Any]

# These need packages that may be missing, or give another text on each run, which would signal the task each time.
_LEFT_OUT = re.compile("gen.*|.*cryptAES|bcrypt|htpasswd|buildCustomCert|derivePassword|randInt|shuffle")
_RESULT_TYPES: dict[str, Function] = {
    "add add1 sub div mod mul max min biggest int64 toDecimal": Int64,
    "int": int,
    "mulf divf": lambda number: number + 0.0,  # Sprig's decimals have no negative zero.
    "splitList keys": Strings,
    "until untilStep chunk mustChunk": TypedList,
    "split splitn": TypedMap,
    "regexFindAll mustRegexFindAll": lambda found: Strings(found) if found else NilTypedList(),
}
_ON_CHARACTERS = (
    "upper lower title untitle swapcase camelcase substr trunc abbrev abbrevboth wrap wrapWith b64dec b32dec"
)
# Sprig's own encoders cannot encode a GoStruct.
_ENCODERS = {"Json": "toJSON", "PrettyJson": "toJSONPretty", "RawJson": "toUnescapedJSON"}
_PART_TESTS: dict[str, Function] = {
    "contains": operator.contains,
    "hasPrefix": bytes.startswith,
    "hasSuffix": bytes.endswith,
}
_SPRIG: dict[str, Function] = hermetic_text_func_map()


def functions() -> dict[str, Function]:
    sprig = {name: function for name, function in _SPRIG.items() if not _LEFT_OUT.fullmatch(name)}
    sprig |= {name: _giving(kind, sprig[name]) for names, kind in _RESULT_TYPES.items() for name in names.split()}
    sprig |= {name: on_whole_characters(sprig[name]) for name in _ON_CHARACTERS.split()}
    sprig |= {to + name: scalar_functions.FUNCTIONS[own] for name, own in _ENCODERS.items() for to in ("to", "mustTo")}
    sprig |= {"typeOf": _type_of, "typeIs": _type_is, "typeIsLike": _type_is, "kindOf": _kind_of, "kindIs": _kind_is}
    sprig |= {"duration": _duration, "durationRound": _duration_round, "round": _round, "atoi": _atoi}
    sprig |= {"merge": _merge, "mustMerge": _merge, "regexSplit": _regex_split, "mustRegexSplit": _regex_split}
    sprig |= {"semverCompare": _semver_compare, "ago": _ago}
    sprig |= {"slice": _slice, "mustSlice": _slice, "toStrings": _to_strings, "sortAlpha": _sort_alpha}
    sprig |= {name: _giving(_whole_characters, sprig[name]) for name in ("fromJson", "mustFromJson")}
    sprig |= {name: _without_yaml(sprig[name]) for name in ("toJson", "toPrettyJson")}
    sprig |= {name: _on_bytes(test) for name, test in _PART_TESTS.items()}
    return {
        **{f"sprig_{name}": function for name, function in sprig.items()},
        "toLower": sprig["lower"],
        "toUpper": sprig["upper"],
        "regexMatch": sprig["mustRegexMatch"],
        "regexReplaceAll": _regex_replace_all,
    }


def _giving(kind: Function, function: Function) -> Function:
    @wraps(function)
    def converted(*arguments: object) -> object:
        return kind(unwrap_function_result(function(*arguments)))

    return converted


def _on_bytes(test: Function) -> Function:
    def function(part: str, text: str) -> object:
        return test(to_bytes(text), to_bytes(part))

    return function


def _whole_characters(value: object) -> object:
    if NOT_UTF8.search(json.dumps(value, ensure_ascii=False, allow_nan=False)):
        raise FunctionError("a string in the JSON is not UTF-8; store it as base64, and use base64Decode")
    return value


def _without_yaml(encode: Function) -> Function:
    def holds_yaml(value: object) -> bool:
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return isinstance(value, YamlMap) or any(map(holds_yaml, members))

    def function(value: object) -> object:
        if holds_yaml(value):
            raise FunctionError("Nomad writes nothing for a map from parseYAML; use toYAML, or keep the data as JSON")
        return encode(value)

    return function


def _slice(whole: object, *bounds: object) -> object:
    items = _SPRIG["slice"](whole, *bounds)
    return None if isinstance(items, NilSlice) else sliced(whole, _SPRIG["int"](bounds[0]) if bounds else 0, items)


def _to_strings(value: object) -> Strings:
    return value if isinstance(value, Strings) else Strings(_SPRIG["toStrings"](value))


def _sort_alpha(value: object) -> Strings:
    strings = _to_strings(value) if isinstance(value, list) else Strings(_SPRIG["sortAlpha"](value))
    strings.sort_in_place()
    return strings


def _regex_replace_all(pattern: str, replacement: str, text: str) -> object:
    return _SPRIG["mustRegexReplaceAll"](pattern, text, replacement)


def _regex_split(pattern: str, text: str, count: int) -> object:
    parts = _SPRIG["regexSplit"](pattern, text, count)
    return NilTypedList() if count == 0 else Strings([""] if pattern and not text else parts)


def _merge(into: dict[str, Any], *others: dict[str, Any]) -> object:
    return reduce(collection_functions.FUNCTIONS["mergeMap"], others, into)  # type: ignore[arg-type]


def _round(value: object, places: int, threshold: float = 0.5) -> float:
    """gotpl multiplies exactly, and so rounds 1.45 down."""
    scale = 10.0**places
    scaled = scale * _SPRIG["float64"](value)
    rounded = math.ceil(scaled) if math.modf(scaled)[0] >= threshold else math.floor(scaled)
    return math.copysign(rounded / scale, scaled)


def _atoi(text: str) -> int:
    return max(-(2**63), min(int(text), 2**63 - 1)) if re.fullmatch("[-+]?[0-9]+", text) else 0


def _semver_compare(constraint: str, version: str) -> object:
    """gotpl lets a pre-release into a range such as `1 - 2`."""
    return _SPRIG["semverCompare"](re.sub(r"([^\s,|]+)\s+-\s+([^\s,|]+)", r">= \1, <= \2", constraint), version)


def _type_of(value: object) -> str:
    return type_name(value)


def _type_is(name: str, value: object) -> bool:
    return name == (TYPE_NAMES.get(type(value)) if name in TYPE_NAMES.values() else type_name(value))


def _kind_of(value: object) -> object:
    match value:
        case GoStruct(is_pointer=True) | TypedMap(is_pointer=True) | NoRecord() | Version():
            return "ptr"
        case GoStruct(kind="nanoTime"):
            return "int64"
        case Iterator():
            return "chan"
    return type_name(value) if isinstance(value, Int64 | Uint64) else _SPRIG["kindOf"](value)


def _kind_is(name: str, value: object) -> bool:
    return name == _kind_of(value)


def _duration(seconds: object) -> object:
    return _SPRIG["duration"](str(seconds) if isinstance(seconds, Int64) else seconds)


def _duration_round(nanoseconds: object) -> object:
    return _SPRIG["durationRound"](f"{nanoseconds}ns" if isinstance(nanoseconds, Int64) else _no_record(nanoseconds))


def _ago(time: object) -> object:
    return _SPRIG["ago"](_no_record(time))


def _no_record(time: object) -> object:
    if isinstance(time, GoStruct):
        raise FunctionError("it cannot take a record's time; use .Unix")
    return time
