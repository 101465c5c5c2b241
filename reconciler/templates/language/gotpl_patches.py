"""Patches gotpl where it differs from Go. The patches use its internals, so its version is pinned exactly."""

import re
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import gotpl
from gotpl.compile import compiler
from gotpl.compile.instructions import OpCode
from gotpl.parse import parser
from gotpl.parse.lexer import lex
from gotpl.parse.nodes import IfNode, ListNode, RangeNode, TemplateNode, WithNode
from gotpl.parse.tokens import Token, TokenKind
from gotpl.runtime import sync_vm
from gotpl.runtime.gofmt import sprintf
from gotpl.runtime.values import INVALID, UNTYPED_NIL, ValueAdapter

from reconciler.templates.language.go_values import GoStruct, TypedMap, to_bytes, to_text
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
        if value is None:
            raise gotpl.TemplateExecutionError(f"there is no {fields[number - 1]}, so it has no field {field}")
        value = context.adapter.lookup(value, field)
    return value


def apply() -> None:
    parser.lex = _tokens  # type: ignore[attr-defined]
    sync_vm._lookup_chain = _lookup_chain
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
        elif not isinstance(value, list | tuple | str) or type(key) is not int:
            raise FunctionError("it takes a map and a key, or a list and a number")
        elif 0 <= key < _length(value):
            value = to_bytes(value)[key] if isinstance(value, str) else value[key]
        else:
            raise FunctionError("out of range")
    return value


def _slice(value: object, *bounds: object) -> object:
    if not isinstance(value, str):
        return sync_vm._slice(value, *bounds)
    return to_text(sync_vm._slice(to_bytes(value), *bounds))  # type: ignore[arg-type]


def _length(value: object) -> int:
    if not isinstance(value, Sized):
        raise FunctionError("the value has no length")
    return len(to_bytes(value) if isinstance(value, str) else value)


def _equal(first: object, second: object, *others: object) -> bool:
    def equal(left: object, right: object) -> bool:
        nil = [value is None or value is UNTYPED_NIL or value is INVALID for value in (left, right)]
        if any(nil):
            return all(nil)
        texts = isinstance(left, str) and isinstance(right, str)
        if not texts and (type(left) is not type(right) or isinstance(left, list | dict)):
            raise FunctionError(
                "these types cannot be compared; JSON numbers are floats, and a variable's item has .Value"
            )
        return left == right

    return any(equal(first, other) for other in (second, *others))


@dataclass(frozen=True)
class _Formatted:
    """Go applies a verb to each member of a list or map, and to the text of what has a String method."""

    value: list[object] | dict[Any, object] | GoStruct

    def __go_format__(self, spec: gotpl.GoFormatSpec) -> str:
        verb = f"%{spec.flags}{spec.width or ''}{'' if spec.precision is None else f'.{spec.precision}'}{spec.verb}"
        if isinstance(self.value, GoStruct):
            return _printf(verb, str(self.value))

        def member(item: object) -> str:
            return "<nil>" if item is None else _printf(verb, item)

        if isinstance(self.value, dict):
            return "map[" + " ".join(f"{member(key)}:{member(self.value[key])}" for key in sorted(self.value)) + "]"
        return "[" + " ".join(map(member, self.value)) + "]"


def _printf(layout: str, *values: object) -> str:
    adapted = (
        _Formatted(v) if isinstance(v, list | dict | GoStruct) else UNTYPED_NIL if v is None else v for v in values
    )
    return sprintf(layout, *adapted)


def _printer(function: Callable[..., str]) -> Callable[..., str]:
    return lambda *values: function(*(UNTYPED_NIL if v is None else v for v in values), format_mode="go")


# gotpl's versions differ from Go's on missing keys, nil, bytes that are not UTF-8, and lists.
BUILT_INS: dict[str, Callable[..., object]] = {
    "index": _index,
    "slice": _slice,
    "print": _printer(sync_vm._print),
    "println": _printer(sync_vm._println),
    "len": _length,
    "eq": _equal,
    "ne": lambda left, right: not _equal(left, right),
    "printf": _printf,
}
