"""Patches gotpl where it differs from Go. The patches use its internals, so its version is pinned exactly."""

import re
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from itertools import pairwise
from typing import Any

import gotpl
from gotpl._compat.gofmt import _core as gofmt
from gotpl.compile import compiler
from gotpl.compile.instructions import OpCode
from gotpl.parse import parser
from gotpl.parse.lexer import lex
from gotpl.parse.nodes import IfNode, ListNode, RangeNode, TemplateNode, WithNode
from gotpl.parse.tokens import Token, TokenKind
from gotpl.runtime import sync_vm
from gotpl.runtime.values import INVALID, ValueAdapter

from reconciler.templates.language.go_values import (
    NIL,
    GoStruct,
    Int64,
    NilSlice,
    TypedMap,
    Uint64,
    is_nil,
    to_bytes,
    to_text,
)
from reconciler.templates.language.helpers import printing
from reconciler.templates.language.query import FunctionError
from reconciler.templates.language.source import TemplateSource


class _ScopedCompiler(compiler._Compiler):
    """Gives each turn of a `range` its own variables, and lets `break` and `continue` leave the blocks around them."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[IfNode | WithNode | RangeNode] = []
        self._exits: list[list[OpCode]] = [[]]  # For each open loop: what closes its blocks, innermost first.

    def emit_node(self, node: TemplateNode) -> None:
        if not isinstance(node, IfNode | WithNode | RangeNode):
            super().emit_node(node)
            return
        self._blocks.append(node)
        super().emit_node(node)
        self._blocks.pop()

    def emit_list(self, root: ListNode) -> None:
        block = self._blocks[-1] if self._blocks else None
        if isinstance(block, RangeNode) and root is block.body:
            self._exits.append([OpCode.POP_SCOPE])
            self.emit(OpCode.PUSH_SCOPE, None, block.start)
            super().emit_list(root)
            self.emit(OpCode.POP_SCOPE, None, block.start)
            self._exits.pop()
            return
        around = self._exits[-1]
        moves_dot = isinstance(block, WithNode) and root is block.body
        self._exits[-1] = [*([OpCode.EXIT_WITH] if moves_dot else []), OpCode.POP_SCOPE, *around]
        super().emit_list(root)
        self._exits[-1] = around

    def emit_loop_jump(self, source_start: int, *, is_break: bool) -> None:
        for opcode in self._exits[-1]:
            self.emit(opcode, None, source_start)
        super().emit_loop_jump(source_start, is_break=is_break)


_ESCAPE = re.compile(r"((?:\\x[89a-fA-F][0-9a-fA-F]|\\[23][0-7]{2})+)|\\.")
_HEX_INTEGER = re.compile("[-+]?0[xX](?:_?[0-9a-fA-F]){1,16}")


def _tokens(source: str, **options: Any) -> Iterator[Token]:
    """Rewrites the literals that gotpl misreads: it takes an escaped byte for a letter, and `0xFE` for a float."""

    def decoded(escape: re.Match[str]) -> str:
        return to_text(escape[1].encode().decode("unicode_escape").encode("latin-1")) if escape[1] else escape[0]

    for token in lex(source, **options):
        if token.kind is TokenKind.STRING:
            yield replace(token, value=_ESCAPE.sub(decoded, token.value))
        elif token.kind is TokenKind.NUMBER and _HEX_INTEGER.fullmatch(token.value):
            yield replace(token, value=str(int(token.value, 16)))
        else:
            yield token


_sandboxed_lookup = ValueAdapter.lookup
_plain_chain = sync_vm._lookup_chain
_plain_entries = sync_vm._range_entries


def _lookup(adapter: ValueAdapter, value: object, field: str) -> object:
    """A missing struct field is an error with a position. A missing map key is not an error."""
    if not isinstance(value, GoStruct):
        return _sandboxed_lookup(adapter, INVALID if value is None else value, field)
    try:
        return value.field(field)
    except FunctionError as error:
        raise gotpl.TemplateExecutionError(str(error)) from None


def _lookup_chain(value: object, fields: tuple[str, ...], context: Any) -> object:
    """As in Go, any field of nothing is nothing, but `.a.b` is an error if a map lacks `a`."""
    if value is None:
        return _plain_chain(value, fields, context)
    for number, field in enumerate(fields):
        value = sync_vm._invoke_argument_method(value, context) if number else value
        if number and (value is None or value is NIL):
            raise gotpl.TemplateExecutionError(f"there is no {fields[number - 1]}, so it has no field {field}")
        value = context.adapter.lookup(value, field)
    return value


def _range_entries(value: object, binding_count: int = 0) -> Iterable[tuple[object, object]]:
    """As in Go, a loop does not see what its body changes in the map, and counts in the type of its limit."""
    if isinstance(value, Int64 | Uint64):
        return ((index, type(value)(index)) for index in range(value))
    return _plain_entries(dict(value) if isinstance(value, dict) else value, binding_count)


def apply() -> None:
    parser.lex = _tokens  # type: ignore[attr-defined]
    sync_vm._lookup_chain = _lookup_chain
    sync_vm._range_entries = _range_entries
    sync_vm.format_value = printing.action_text  # type: ignore[assignment]
    gofmt._format_directive = printing.formatted  # type: ignore[assignment]
    gofmt._type_name = printing.type_name  # type: ignore[assignment]
    ValueAdapter.lookup = _lookup  # type: ignore[method-assign, assignment]
    compiler._Compiler = _ScopedCompiler  # type: ignore[misc]


def parenthesised(source: TemplateSource) -> tuple[str, list[int]]:
    """Rewrites `scratch.Get` as `(scratch).Get`, as Go reads it. Also returns the offsets of the added brackets."""
    tokens = lex(source.text, left_delimiter=source.delimiters[0], right_delimiter=source.delimiters[1])
    data, text, insertions, done = source.text.encode(), bytearray(), [], 0
    for name, following in pairwise(tokens):
        if name.kind is TokenKind.IDENTIFIER and following.kind is TokenKind.FIELD and name.end == following.start:
            text += data[done : name.start]
            insertions += [len(text), len(text) + name.end - name.start + 1]
            text += b"(" + data[name.start : name.end] + b")"
            done = name.end
    return (text + data[done:]).decode(), insertions


def offset_before(insertions: list[int], position: int) -> int:
    return position - sum(offset < position for offset in insertions)


def _index(value: Any, *keys: Any) -> object:
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key, value.zero if isinstance(value, TypedMap) else None)
        elif not isinstance(value, list | tuple | str) or _basic_kind(key) is not int:
            raise FunctionError("it takes a map and a key, or a list and a number")
        elif 0 <= key < _length(value):
            value = to_bytes(value)[key] if isinstance(value, str) else value[key]
        else:
            raise FunctionError("out of range")
    return value


def _slice(value: object, *bounds: object) -> object:
    if not isinstance(value, str):
        return sync_vm._slice(value, *bounds) or (NilSlice() if is_nil(value) else [])
    return to_text(sync_vm._slice(to_bytes(value), *bounds))  # type: ignore[arg-type]


def _length(value: object) -> int:
    if not isinstance(value, Sized):
        raise FunctionError("the value has no length")
    return len(to_bytes(value) if isinstance(value, str) else value)


def _basic_kind(value: object) -> type | None:
    return next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)


def _equal(first: object, second: object, *others: object) -> bool:
    def equal(left: object, right: object) -> bool:
        if any(value is None or value is NIL for value in (left, right)):
            return is_nil(left) and is_nil(right)
        if _basic_kind(left) is None or _basic_kind(left) is not _basic_kind(right):
            raise FunctionError(
                "these types cannot be compared; JSON numbers are floats, and a variable's item has .Value"
            )
        return left == right

    return any(equal(first, other) for other in (second, *others))


# gotpl's versions differ from Go's on missing keys, nil, bytes that are not UTF-8, and lists.
BUILT_INS: dict[str, Callable[..., object]] = {
    "index": _index,
    "slice": _slice,
    "print": printing.print_values,
    "println": printing.print_line,
    "len": _length,
    "eq": _equal,
    "ne": lambda left, right: not _equal(left, right),
    "printf": printing.printf,
    "js": printing.js,
}
