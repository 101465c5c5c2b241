"""consul-template's functions on lists and maps."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from reconciler.jobs.templates.language.go_values import (
    NO_RECORD,
    GoStruct,
    Int64,
    JsonNumber,
    NilSlice,
    NilTypedList,
    TypedList,
    TypedMap,
    to_bytes,
)
from reconciler.jobs.templates.language.query import FunctionError
from reconciler.jobs.templates.language.scalar_functions import parse_int


def is_in(within: object, value: object) -> bool:
    if isinstance(within, str):
        return type(value) is str and to_bytes(value) in to_bytes(within)
    kinds = next((kinds for kinds in ({int, Int64}, {float}, {str}, {JsonNumber}) if type(value) in kinds), ())
    return isinstance(within, list) and any(type(item) in kinds and item == value for item in within)


def contains(value: object, within: object) -> bool:
    return is_in(within, value)


def _contains(quantifier: Callable[[Iterable[bool]], bool], *, negated: bool) -> Callable[..., object]:
    def function(values: list[Any], within: object) -> bool:
        return quantifier(is_in(within, value) for value in values) is not negated

    return function


def loop(first: int | str, second: int | str | None = None) -> Iterator[int]:
    """In Go this is a channel, which gives its numbers only once."""
    return map(Int64, range(*(parse_int(n) if isinstance(n, str) else n for n in (first, second) if n is not None)))


def _grouped(items: list[Any] | None, field: str, keys: Callable[[Any], Iterable[object]]) -> TypedMap:
    groups = TypedMap({}, NilTypedList())
    for item in items or []:
        for key in keys(_field(item, field)):
            groups.setdefault(key, TypedList()).append(item)
    return groups


def _field(item: object, name: str) -> Any:
    if not isinstance(item, GoStruct) or name not in item.fields:
        raise FunctionError(f"it takes a list of records with the field {name}")
    return item.fields[name]


def by_tag(services: list[Any] | None) -> TypedMap:
    return _grouped(services, "Tags", list)


def by_port(services: list[Any] | None) -> TypedMap:
    return _grouped(services, "Port", lambda port: [port])


def by_meta(names: str, services: list[Any]) -> TypedMap:
    def part(meta: dict[str, str], name: str) -> str:
        if name.endswith("|int"):
            return f"{parse_int(meta.get(name.removesuffix('|int'), '')):05d}"
        return re.sub("[^a-zA-Z0-9_-]", "_", meta.get(name) or f"_no_{name}_")

    return _grouped(services, "ServiceMeta", lambda meta: ["_".join(part(meta, name) for name in names.split(","))])


def by_key(pairs: list[Any]) -> TypedMap:
    folders = TypedMap({}, TypedMap(None, NO_RECORD))
    for pair in pairs:
        folder, _, rest = _field(pair, "Key").partition("/")
        if rest:
            folders.setdefault(folder, TypedMap({}, NO_RECORD))[rest] = GoStruct(pair.kind, pair.fields | {"Key": rest})
    return folders


def _nested(pairs: Iterable[tuple[str, object]]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for path, value in pairs:
        *folders, name = path.split("/")
        level = root
        for folder in folders:
            level = level.setdefault(folder, {})
            if not isinstance(level, dict):
                raise FunctionError(f"the key {path!r} lies under one that has a value")
        if name:
            level[name] = value
    return root


def explode(pairs: list[Any]) -> dict[str, Any]:
    return _nested((_field(pair, "Key"), _field(pair, "Value")) for pair in pairs)


def explode_map(flat: dict[str, Any]) -> dict[str, Any]:
    return _nested((key, flat[key]) for key in sorted(flat))


def _merger(*, override: bool) -> Callable[..., object]:
    def merge(into: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
        for key, value in other.items():
            if isinstance(value, dict) and isinstance(into.get(key), dict):
                merge(into[key], value)
            elif override or (value is not None and not into.get(key)):
                into[key] = value
        return into

    return merge


class Scratch:
    """consul-template's `scratch`. The setters return the empty string, so that they print nothing."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def record(self) -> GoStruct:
        names = ("Key", "Get", "Set", "SetX", "MapSet", "MapSetX", "MapValues")
        return GoStruct("scratch", {}, {name: getattr(self, name) for name in names})

    def Key(self, key: str) -> bool:
        return key in self._values

    def Get(self, key: str) -> object:
        return self._values.get(key)

    def Set(self, key: str, value: object) -> str:
        self._values[key] = value
        return ""

    def SetX(self, key: str, value: object) -> str:
        self._values.setdefault(key, value)
        return ""

    def MapSet(self, key: str, inner: str, value: object) -> str:
        self._map(key)[inner] = value
        return ""

    def MapSetX(self, key: str, inner: str, value: object) -> str:
        self._map(key).setdefault(inner, value)
        return ""

    def MapValues(self, key: str) -> list[object]:
        found = self._values.get(key)
        return [found[inner] for inner in sorted(found, key=to_bytes)] if isinstance(found, dict) else NilSlice()

    def _map(self, key: str) -> dict[str, Any]:
        found = self._values.setdefault(key, {})
        if not isinstance(found, dict):
            raise FunctionError("that entry of scratch is not a map")
        return found


FUNCTIONS: dict[str, Callable[..., object]] = {
    "in": is_in,
    "contains": contains,
    "containsAll": _contains(all, negated=False),
    "containsAny": _contains(any, negated=False),
    "containsNone": _contains(any, negated=True),
    "containsNotAll": _contains(all, negated=True),
    "loop": loop,
    "byTag": by_tag,
    "byPort": by_port,
    "byMeta": by_meta,
    "byKey": by_key,
    "explode": explode,
    "explodeMap": explode_map,
    "mergeMap": _merger(override=False),
    "mergeMapWithOverride": _merger(override=True),
}
