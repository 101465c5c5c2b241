"""Parses HCL from python-hcl2's syntax tree, because its dictionaries lose lines, repeats and expressions."""

import re
from itertools import count
from typing import Any

from hcl2.parser import parser
from lark import Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from reconciler.declared.parse import syntax
from reconciler.declared.parse.syntax import Body, Expression, Item, JobFileError, SyntaxNode, Text, check_depth, quoted

_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.S)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}
_SPACED_MARKER = re.compile(r"<<-?[\w.-]+([ \t]+)\n")
_MAX_REPAIRS = 16  # Each repair parses the file again.
_LITERALS = {"true": True, "false": False, "null": None}


def parse_hcl(text: str) -> Body:
    text += "\n"  # The parser needs a newline after a comment or a heredoc.
    for repairs in count():
        try:
            tree = parser().parse(text)
            break
        except UnexpectedInput as error:
            # Drop spaces after a heredoc's marker, but only where the parser stops: a heredoc may quote such a line.
            spaced = _SPACED_MARKER.match(text, max(0, (error.pos_in_stream or 0)))
            if not spaced or repairs == _MAX_REPAIRS:
                raise _syntax_error(error, text) from None
            text = text[: spaced.start(1)] + text[spaced.end(1) :]
    return _TreeReader(text).body(_children(tree)[0], 0)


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
    elif isinstance(error, UnexpectedToken | UnexpectedCharacters) and "${" in lines[line - 1][: error.column]:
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


def _children(tree: Tree[Token]) -> list[Tree[Token]]:
    return [child for child in tree.children if isinstance(child, Tree) and child.data != "new_line_or_comment"]


class _TreeReader:
    def __init__(self, text: str) -> None:
        self._text = text

    def body(self, tree: Tree[Token], depth: int) -> Body:
        items = []
        for child in _children(tree):
            line = child.meta.line
            check_depth(depth, line)
            name, *labels, last = _children(child)
            if child.data == "block":
                node = SyntaxNode(self.body(last, depth + 1), line)
                items.append(Item(self._name(name), line, node, tuple(map(self._name, labels)), block=True))
            else:
                items.append(Item(self._name(name), line, self._value(last, depth + 1)))
        return Body(tuple(items))

    def _source(self, tree: Tree[Token]) -> str:
        return self._text[tree.meta.start_pos : tree.meta.end_pos]

    def _name(self, tree: Tree[Token]) -> str:
        source = self._source(tree).strip()
        if re.fullmatch(r"[\w.-]+", source):
            return source
        value = self._value(_children(tree)[0] if tree.data == "object_elem_key" else tree, 0, names=True).value
        if not isinstance(value, Text):
            raise JobFileError(tree.meta.line, f"the expression {quoted(source)} is not supported as a name; quote it")
        return value.text

    def _value(self, tree: Tree[Token], depth: int, *, names: bool = False) -> SyntaxNode:
        line = tree.meta.line
        while tree.data == "expr_term":
            tree, depth = _children(tree)[0], depth + (len(tree.children) > 1)
        check_depth(depth, line)
        if tree.data == "string":
            return self._string(tree)
        if tree.data == "tuple" and not names:
            return SyntaxNode(tuple(self._value(child, depth + 1) for child in _children(tree)), line)
        if tree.data == "object" and not names:
            return SyntaxNode(self.body(tree, depth), line)
        source = self._source(tree)
        if tree.data in {"heredoc_template", "heredoc_template_trim"}:
            return syntax.parse_string(_heredoc(source), line + 1, strict=True)
        if source in _LITERALS:
            return SyntaxNode(_LITERALS[source], line)
        if re.fullmatch(r"-?[0-9]{1,20}", source):
            return SyntaxNode(int(source), line)
        if re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?", source):
            number = float(source)
            return SyntaxNode(int(number) if number.is_integer() else number, line)
        return SyntaxNode(Expression(source), line)

    def _string(self, tree: Tree[Token]) -> SyntaxNode:
        line, source = tree.meta.line, self._source(tree)[1:-1]
        if "\n" in source:
            raise JobFileError(
                line, 'syntax error: this string has no end on its line; close it with ", or use a heredoc'
            )
        node = syntax.parse_string(source, line, strict=True)
        if not isinstance(node.value, Text):
            return node
        text = _ESCAPE.sub(lambda match: _unescape(match[1], line), node.value.text)
        return SyntaxNode(Text(text, node.value.variables), line)


def _unescape(code: str, line: int) -> str:
    if code in _ESCAPES:
        return _ESCAPES[code]
    if len(code) > 1 and (point := int(code[1:], 16)) <= 0x10FFFF and not 0xD800 <= point <= 0xDFFF:
        return chr(point)
    raise JobFileError(line, f"\\{code} is not an escape; write a backslash as \\\\")


def _heredoc(source: str) -> str:
    marker, *lines, _end, _ = source.split("\n")
    if marker.startswith("<<-"):
        indent = min((len(line) - len(line.lstrip()) for line in lines if line.strip()), default=0)
        lines = [line[indent:] if line.strip() else line for line in lines]
    return "".join(f"{line}\n" for line in lines)
