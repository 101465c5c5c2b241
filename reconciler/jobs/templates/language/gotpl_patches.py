"""Patches gotpl where it differs from Go. The patches use its internals, so __init__.py refuses any other release."""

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
from gotpl.runtime.results import unwrap_function_result
from gotpl.runtime.values import INVALID, ValueAdapter

from reconciler.jobs.templates.language.go_values import (
    NIL,
    Byte,
    GoStruct,
    Int64,
    NoRecord,
    TypedMap,
    Uint64,
    is_nil,
    rejoined,
    sliced,
    to_bytes,
    to_text,
)
from reconciler.jobs.templates.language.helpers import printing
from reconciler.jobs.templates.language.limits import SOURCE_TOKENS
from reconciler.jobs.templates.language.query import FunctionError
from reconciler.jobs.templates.language.source import TemplateSource
from reconciler.model.errors import ReconcilerError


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
_plain_order = sync_vm._sorted_mapping_keys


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
        if number and (value is None or value is NIL or isinstance(value, NoRecord)):
            raise gotpl.TemplateExecutionError(f"there is no {fields[number - 1]}, so it has no field {field}")
        value = context.adapter.lookup(value, field)
    return value


def _range_entries(value: object, binding_count: int = 0) -> Iterable[tuple[object, object]]:
    """As in Go, a loop does not see what its body changes in the map, and counts in the type of its limit."""
    if isinstance(value, Int64 | Uint64):
        return ((index, type(value)(index)) for index in range(value))
    return _plain_entries(dict(value) if isinstance(value, dict) else value, binding_count)


def _sorted_keys(keys: list[Any]) -> list[Any]:
    return sorted(keys, key=to_bytes) if all(isinstance(key, str) for key in keys) else _plain_order(keys)


def _result(value: object) -> object:
    return rejoined(unwrap_function_result(value))


_PATCHES: tuple[tuple[object, str, object], ...] = (
    (parser, "lex", _tokens),  # Escaped bytes in strings, and hexadecimal numbers with an E.
    (compiler, "_Compiler", _ScopedCompiler),  # Variables in a `range`; `break` and `continue` inside other blocks.
    (ValueAdapter, "lookup", _lookup),  # The fields of Go's structs, which the sandbox would refuse.
    (sync_vm, "_lookup_chain", _lookup_chain),  # `.a.b` when there is no `a`.
    (sync_vm, "_range_entries", _range_entries),  # A map that changes in the loop; the type of a counter.
    (sync_vm, "_sorted_mapping_keys", _sorted_keys),  # Keys that are not UTF-8.
    (sync_vm, "unwrap_function_result", _result),  # A character that is joined from its bytes.
    (sync_vm, "format_value", printing.action_text),  # What `{{ value }}` writes for nil, structs and lists.
    (gofmt, "_format_directive", printing.formatted),  # printf's verbs on lists, maps and structs, and its padding.
    (gofmt, "_type_name", printing.type_name),  # Go's names for our types, in printf's complaints.
)


def apply() -> None:
    """Applies all or none. To set a name that gotpl lacks would silently change nothing."""
    if missing := [name for owner, name, _ in _PATCHES if not hasattr(owner, name)]:
        raise ReconcilerError(f"the installed gotpl is altered: it has no {missing[0]}; reinstall consul-reconciler")
    for owner, name, patch in _PATCHES:
        setattr(owner, name, patch)


def parenthesised(source: TemplateSource) -> tuple[str, list[int]]:
    """Rewrites `scratch.Get` as `(scratch).Get`, as Go reads it. Also returns the offsets of the added brackets."""
    tokens = lex(source.text, left_delimiter=source.delimiters[0], right_delimiter=source.delimiters[1])
    data, text, insertions, done = source.text.encode(), bytearray(), [], 0
    for count, (name, following) in enumerate(pairwise(tokens)):
        if count == SOURCE_TOKENS:
            what = f"a template is at most {SOURCE_TOKENS:,} words, spaces and delimiters of actions"
            raise source.error(f"{what}; repeat text with `range`, or include it with `file`")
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
            value = Byte(to_bytes(value)[key]) if isinstance(value, str) else value[key]
        else:
            raise FunctionError("out of range")
    return value


def _slice(value: object, *bounds: Any) -> object:
    if not isinstance(value, str):
        items: Any = sync_vm._slice(value, *bounds)
        return sliced(value, bounds[0] if bounds else 0, items)
    return to_text(sync_vm._slice(to_bytes(value), *bounds))  # type: ignore[arg-type]


def _length(value: object) -> int:
    if not isinstance(value, Sized):
        raise FunctionError("the value has no length")
    return len(to_bytes(value) if isinstance(value, str) else value)


def _basic_kind(value: object) -> type | None:
    return next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)


def _equal(first: object, second: object, *others: object) -> bool:
    def equal(left: object, right: object) -> bool:
        if any(value is None or value is NIL or isinstance(value, NoRecord) for value in (left, right)):
            return is_nil(left) and is_nil(right)
        if _basic_kind(left) is None or _basic_kind(left) is not _basic_kind(right):
            raise FunctionError(
                "these types cannot be compared; JSON numbers are floats, and a variable's item has .Value"
            )
        return left == right

    return any(equal(first, other) for other in (second, *others))


def _by_bytes(compare: Callable[[object, object], bool]) -> Callable[[object, object], bool]:
    def function(left: object, right: object) -> bool:
        if isinstance(left, str) and isinstance(right, str):
            left, right = to_bytes(left).decode("latin-1"), to_bytes(right).decode("latin-1")
        return compare(left, right)

    return function


# gotpl's versions differ from Go's on missing keys, nil, bytes that are not UTF-8, and lists.
BUILT_INS: dict[str, Callable[..., object]] = {
    "index": _index,
    "slice": _slice,
    "print": printing.print_values,
    "println": printing.print_line,
    "len": _length,
    "eq": _equal,
    "ne": lambda left, right: not _equal(left, right),
    "lt": _by_bytes(sync_vm._less),
    "le": _by_bytes(sync_vm._less_equal),
    "gt": _by_bytes(sync_vm._greater),
    "ge": _by_bytes(sync_vm._greater_equal),
    "printf": printing.printf,
    "js": printing.js,
}
