"""Uses python-hcl2's syntax tree, because its dictionaries lose lines, repeats and expressions."""

import re
from dataclasses import dataclass
from itertools import count
from typing import Any

from hcl2.parser import parser
from lark import Token, Tree, UnexpectedInput, UnexpectedToken

from reconciler.jobs.files.parse.errors import JobFileError, quoted

_SPACED_MARKER = re.compile(r"<<-?[\w.-]+([ \t]+)\n")
_MAX_REPAIRS = 16  # Each repair parses the file again.


@dataclass(frozen=True, slots=True)
class Node:
    """A part of the tree. Its `kind` is the name of a rule in python-hcl2's grammar."""

    tree: Tree[Token]
    text: str
    lines_before: int = 0

    @property
    def kind(self) -> str:
        return str(self.tree.data)

    @property
    def line(self) -> int:
        return self.lines_before + self.tree.meta.line

    @property
    def source(self) -> str:
        return self.text[self.tree.meta.start_pos : self.tree.meta.end_pos]

    @property
    def tokens(self) -> list[str]:
        return [str(child) for child in self.tree.children if isinstance(child, Token)]

    @property
    def children(self) -> list["Node"]:
        trees = (child for child in self.tree.children if isinstance(child, Tree))
        return [Node(tree, self.text, self.lines_before) for tree in trees if tree.data != "new_line_or_comment"]

    @property
    def bare(self) -> "Node":
        """Without the parentheses around it."""
        node = self
        while node.kind == "expr_term":
            [node] = node.children
        return node

    def error(self, message: str) -> JobFileError:
        return JobFileError(self.line, message)


def _parse(text: str) -> Tree[Token]:
    # The lexer lets an escape run on to the next }, past the end of its string. Each position stays the same.
    return parser().parse(re.sub(r"\$\$\{|%%\{", "'''", text))


def parse_file(text: str) -> Node:
    """Returns the file's body."""
    text += "\n"  # The parser needs a newline after a comment or a heredoc.
    for repairs in count():
        try:
            tree = _parse(text)
            break
        except UnexpectedInput as error:
            # Drop spaces after a heredoc's marker, but only where the parser stops: a heredoc may quote such a line.
            spaced = _SPACED_MARKER.match(text, max(0, (error.pos_in_stream or 0)))
            if not spaced or repairs == _MAX_REPAIRS:
                raise _syntax_error(error, text) from None
            text = text[: spaced.start(1)] + text[spaced.end(1) :]
    for part in tree.find_data("string_part"):
        if isinstance(token := part.children[0], Token) and "\n" in token:
            fix = 'close it with ", or use a heredoc'
            raise JobFileError(part.meta.line, f"syntax error: this string has no end on its line; {fix}")
    return Node(tree, text).children[0]


def parse_expression(source: str, line: int) -> Node | None:
    """Returns None unless `source` is exactly one expression."""
    text = f"x = ({source})\n"
    try:
        items = Node(_parse(text), text, line - 1).children[0].children
    except UnexpectedInput:
        return None
    node = items[0].children[-1]
    return node if len(items) == 1 and node.kind == "expr_term" and node.tokens == ["(", ")"] else None


def _syntax_error(error: UnexpectedInput, text: str) -> JobFileError:
    lines = text.split("\n")
    if isinstance(error, UnexpectedToken) and error.token.type == "$END":
        line = len(text.rstrip().split("\n"))
        return JobFileError(line, 'syntax error: the file ends too early; close every {, [, " and heredoc')
    line = min(max(error.line, 1), len(lines))
    # The lexer lets a string run on to the next quote, so the error shows lines after its cause.
    if isinstance(error, UnexpectedToken) and (opened := _open_string(error)):
        return JobFileError(opened, 'syntax error: this string has no end; close it with "')
    rest = lines[line - 1][max(error.column, 1) - 1 :].strip()
    fix = 'write name = "value", or a block as name { ... }'
    if rest.startswith("<"):
        fix = "put nothing after <<MARKER, and end the heredoc with MARKER on a line of its own"
    elif rest[:1] in {"'", "\u201c", "\u201d", "\u2018"}:
        fix = 'put strings in straight double quotes (")'
    elif "${" in lines[line - 1][: error.column]:
        fix += ", and a ${ that is meant for the shell as $${"
    return JobFileError(line, f"syntax error at {quoted(rest) if rest else 'the end of the line'}; {fix}")


def _open_string(error: UnexpectedToken) -> int | None:
    stack: list[Any] = list(getattr(error.state, "value_stack", []))
    while stack:
        part = stack.pop(0)
        if isinstance(part, Tree):
            stack[:0] = part.children if part.data not in {"interpolation", "body"} else []
        elif isinstance(part, Token) and part.type == "STRING_CHARS" and "\n" in part:
            return part.line
    return None
