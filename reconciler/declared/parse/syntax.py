"""The syntax tree of a job file, in HCL or JSON, with the line of each part."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TypeAlias

from reconciler.model.jobs.environment import references

MAX_DEPTH = 32
_TEMPLATE_PART = re.compile(r"\$\$\{|%%\{|\$\{[^{}\n]*\}?|%\{[^{}\n]*\}?")
_LIKE_A_TOKEN = re.compile("[0-9a-f-]{20,}")  # A UUID, or what is left of one where the parser stopped.


class JobFileError(Exception):
    """An error at a line of a job file. The caller adds the file's name. The message gives the fix."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    variables: tuple[str, ...] = ()  # The `${name}` in it that were not escaped.


@dataclass(frozen=True, slots=True)
class Expression:
    """An HCL expression. It is an error only where its value would be used."""

    source: str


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


Value: TypeAlias = "Text | int | float | bool | Expression | Body | tuple[SyntaxNode, ...] | None"


@dataclass(frozen=True, slots=True)
class SyntaxNode:
    value: Value
    line: int


def check_depth(depth: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise JobFileError(line, f"this is nested more than {MAX_DEPTH} levels deep; flatten it")


def parse_string(source: str, line: int, *, strict: bool) -> SyntaxNode:
    """Parses `${name}` and its escape `$${`. Any other `${` or `%{` is an expression if `strict`, else text."""
    names = []
    for match in _TEMPLATE_PART.finditer(source):
        if match[0] in {"$${", "%%{"}:
            continue
        name = references(_trimmed(match[0]))
        if name and not name[0].startswith(("var.", "local.")):
            names += name
        elif name or strict:
            return SyntaxNode(Expression(match[0]), line + (source.count("\n", 0, match.start()) if strict else 0))
    text = _TEMPLATE_PART.sub(lambda part: part[0][1:] if part[0] in {"$${", "%%{"} else _trimmed(part[0]), source)
    return SyntaxNode(Text(text, tuple(names)), line)


def _trimmed(part: str) -> str:
    trimmed = f"${{{part[2:-1].strip()}}}"
    return trimmed if part[0] == "$" and part[-1] == "}" and references(trimmed) else part


def quoted(text: str) -> str:
    """Quotes text for a message. Messages reach the log and /health, so anything like a token is redacted."""
    return f'"{repr(_LIKE_A_TOKEN.sub("[redacted]", text)[:80])[1:-1]}"'


def suggest(wrong: str, known: list[str]) -> str:
    """Returns the fix to suggest for an unknown name."""
    if close := get_close_matches(wrong[:80], known, n=1, cutoff=0.7):
        return f"did you mean {quoted(close[0])}?"
    return f"use one of {', '.join(sorted(known)[:40])}" if known else "declare it first"
