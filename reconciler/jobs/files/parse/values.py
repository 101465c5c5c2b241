"""The kinds of value that an attribute can have. Each function converts a node, or says what was expected."""

import re
import signal
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from reconciler.jobs.files.parse.errors import JobFileError, every, quoted
from reconciler.jobs.files.parse.syntax import SPACED_REFERENCE, Body, Item, SyntaxNode, Text, as_text
from reconciler.model.duration import NANOSECONDS, parse_duration

T = TypeVar("T")
Converter: TypeAlias = Callable[[SyntaxNode, str], T]
SIGNALS = frozenset(signal.Signals.__members__)


def expected(node: SyntaxNode, name: str, what: str) -> JobFileError:
    if isinstance(node.value, JobFileError):
        return node.value
    return JobFileError(node.line, f"{quoted(name)} must be {what}")


def text(node: SyntaxNode, name: str) -> str:
    """For text that is interpolated later, where `${ name }` counts as `${name}`."""
    names = node.value.variables if isinstance(node.value, Text) else ()
    return SPACED_REFERENCE.sub(lambda m: f"${{{m[1]}}}" if m[1] in names else m[0], verbatim(node, name))


def verbatim(node: SyntaxNode, name: str) -> str:
    if isinstance(node.value, Text):
        if "\0" in node.value.text:
            raise expected(node, name, "text without a NUL character")
        return node.value.text
    if isinstance(node.value, int | float):
        return as_text(node.value)
    raise expected(node, name, "a string in double quotes")


def as_written(node: SyntaxNode, _: str) -> SyntaxNode:
    """For an attribute that matters only in some jobs, and is converted there."""
    return node


def flag(node: SyntaxNode, name: str) -> bool:
    value = node.value.text if isinstance(node.value, Text) else str(node.value).lower()
    if value not in {"true", "false"}:
        raise expected(node, name, "true or false")
    return value == "true"


def number(least: int = 0, most: int = 2**31 - 1) -> Converter[int]:
    def convert(node: SyntaxNode, name: str) -> int:
        value = node.value.text if isinstance(node.value, Text) else str(node.value)
        if not re.fullmatch("-?[0-9]{1,20}", value) or not least <= int(value) <= most:
            raise expected(node, name, f"a whole number from {least} to {most}")
        return int(value)

    return convert


def duration(node: SyntaxNode, name: str) -> int:
    """Nanoseconds, which is also what a bare number is to Nomad."""
    if type(node.value) is int and (node.value == 0 or 1_000_000 <= node.value < 2**63):
        return node.value
    if not isinstance(node.value, Text):
        raise expected(node, name, 'a duration with a unit, as in "10s"')
    try:
        return round(parse_duration(node.value.text) * NANOSECONDS)
    except ValueError as error:
        raise JobFileError(node.line, f"{quoted(name)}: {error}") from None


def one_of(*choices: str, why: str = "") -> Converter[str]:
    def convert(node: SyntaxNode, name: str) -> str:
        if (value := text(node, name)) not in choices:
            raise expected(node, name, f"{' or '.join(map(quoted, choices))}, not {quoted(value)}{why}")
        return value

    return convert


def texts(node: SyntaxNode, name: str) -> tuple[str, ...]:
    if not isinstance(node.value, tuple):
        raise expected(node, name, 'a list of strings, as in ["a", "b"]')
    return tuple(every(lambda item: text(item, name), node.value))


def mapping(kind: Converter[T]) -> Converter[dict[str, T]]:
    def convert(node: SyntaxNode, name: str) -> dict[str, T]:
        result: dict[str, T] = {}

        def add(item: Item) -> None:
            if item.name in result:
                raise JobFileError(item.line, f"{quoted(item.name)} is repeated in {quoted(name)}; keep one")
            if item.labels or not item.name or "\0" in item.name:
                raise expected(item.node, name, 'a block of name = "value" lines')
            result[item.name] = kind(item.node, item.name)

        for part in node.value if isinstance(node.value, tuple) else (node,):
            if not isinstance(part.value, Body):
                raise expected(part, name, 'a block of name = "value" lines')
            every(add, part.value.items)
        return result

    return convert


def anything(node: SyntaxNode, name: str) -> Any:
    if isinstance(node.value, Body):
        return mapping(anything)(node, name)
    if isinstance(node.value, tuple):
        return tuple(anything(item, name) for item in node.value)
    if isinstance(node.value, float) and abs(node.value) == float("inf"):
        raise expected(node, name, "a smaller number")
    return text(node, name) if isinstance(node.value, Text | JobFileError) else node.value


def file_mode(node: SyntaxNode, name: str) -> int:
    value = text(node, name)
    if not re.fullmatch("0?[0-7]{3,4}", value):
        raise expected(node, name, 'an octal mode, as in "644"')
    return int(value, 8)


def signal_name(node: SyntaxNode, name: str) -> str:
    if (value := text(node, name).upper()) not in SIGNALS:
        raise expected(node, name, 'the name of a signal, as in "SIGHUP"')
    return value
