"""The syntax tree of a job file, in HCL or JSON, with the line of each part."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TypeAlias

from reconciler.jobs.files.parse.errors import JobFileError

MAX_DEPTH = 32
VAR_FILE_SUFFIX = ".vars"
SPACED_REFERENCE = re.compile(r"\$\{ *([a-zA-Z0-9_.-]+) *\}")

# Returns a file's exact text, or None if there is no such file. Raises ConfigError.
ReadFile: TypeAlias = Callable[[Path], str | None]


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    variables: tuple[str, ...] = ()  # The `${name}` in it that were not escaped.
    file: Path | None = None  # Where `file()` read it.


@dataclass(frozen=True, slots=True)
class Item:
    """An attribute, a block, or a member of an object."""

    name: str
    line: int
    node: "SyntaxNode"
    labels: tuple[str, ...] = ()
    block: bool = False


@dataclass(frozen=True, slots=True)
class Body:
    items: tuple[Item, ...]


# An expression that cannot be evaluated is an error only where its value would be used.
Value: TypeAlias = "Text | int | float | bool | JobFileError | Body | tuple[SyntaxNode, ...] | None"


@dataclass(frozen=True, slots=True)
class SyntaxNode:
    value: Value
    line: int


def check_depth(depth: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise JobFileError(line, f"this is nested more than {MAX_DEPTH} levels deep; flatten it")


def as_text(value: float) -> str:
    """A number or a bool, as HCL writes it."""
    return f"{Decimal(repr(value)):f}" if isinstance(value, float) else str(value).lower()
