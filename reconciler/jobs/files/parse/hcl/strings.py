"""Splits a quoted string or a heredoc into text and `${...}`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from reconciler.jobs.files.parse.errors import JobFileError, quoted
from reconciler.jobs.files.parse.hcl.grammar import Node

_OPENING = r"\$\$\{|%%\{|[$%]\{"
_IN_HEREDOC = re.compile(_OPENING)
_IN_QUOTES = re.compile(rf'{_OPENING}|\\(?:u[0-9a-fA-F]{{4}}|U[0-9a-fA-F]{{8}}|.)|"', re.S)
_IN_EXPRESSION = re.compile('[{}"]')
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}
_GAP = "\ud800"  # Stands for an interpolation. No UTF-8 file has it.
AS_TEXT = "write a ${ or %{ that is only text as $${ or %%{"


class Interpolation(NamedTuple):
    source: str  # Between the braces.
    line: int


def first_line(node: Node) -> int:
    """The line on which a value's text begins."""
    return node.line + node.kind.startswith("heredoc")


def parts_of(node: Node) -> list[str | Interpolation]:
    if node.kind == "string":
        return list(_split(node.source[1:-1], _IN_QUOTES, node.line))
    marker, *lines, _end, _ = node.source.split("\n")
    parts = list(_split("".join(f"{line}\n" for line in lines), _IN_HEREDOC, first_line(node)))
    return _unindented(parts) if marker.startswith("<<-") else parts


def _split(source: str, marks: re.Pattern[str], line: int) -> Iterator[str | Interpolation]:
    at = 0
    while mark := marks.search(source, at):
        if mark.start() > at:
            yield source[at : mark.start()]
        line += source.count("\n", at, mark.start())
        at = mark.end()
        if mark[0] == "${" and (end := _closing(source, at)):
            yield Interpolation(source[at : end - 1], line)
            line += source.count("\n", at, end)
            at = end
        elif mark[0] in {"$${", "%%{"}:
            yield mark[0][1:]
        elif mark[0].startswith("\\"):
            yield _unescape(mark[0][1:], line)
        else:
            rest = source[mark.start() :].partition("\n")[0]
            raise JobFileError(line, f"{quoted(''.join(rest.partition('}')[:2]))} is not supported; {AS_TEXT}")
    if at < len(source):
        yield source[at:]


def _closing(source: str, at: int) -> int:
    """Returns the position after the } that ends an interpolation, or 0."""
    in_quotes = [False]
    while in_quotes:
        mark = (_IN_QUOTES if in_quotes[-1] else _IN_EXPRESSION).search(source, at)
        if mark is None:
            return 0
        at = mark.end()
        if mark[0] == ('"' if in_quotes[-1] else "}"):
            in_quotes.pop()
        elif mark[0] in {'"', "{", "${", "%{"}:
            in_quotes.append(mark[0] == '"')
    return at


def _unescape(code: str, line: int) -> str:
    if code in _ESCAPES:
        return _ESCAPES[code]
    if len(code) > 1 and (point := int(code[1:], 16)) <= 0x10FFFF and not 0xD800 <= point <= 0xDFFF:
        return chr(point)
    raise JobFileError(line, f"\\{code} is not an escape; write a backslash as \\\\")


def _unindented(parts: list[str | Interpolation]) -> list[str | Interpolation]:
    """Lines inside an interpolation do not count."""
    lines = "".join(part if isinstance(part, str) else _GAP for part in parts).split("\n")
    indent = min((len(line) - len(line.lstrip()) for line in lines if line.strip()), default=0)
    text = "\n".join(line[indent:] if line.strip() else line for line in lines)
    gaps = (part for part in parts if isinstance(part, Interpolation))
    return [next(gaps, piece) if piece == _GAP else piece for piece in re.split(f"({_GAP})", text)]
