"""Evaluates an HCL expression."""

import inspect
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from reconciler.jobs.files.parse.errors import JobFileError, UndeclaredError, quoted, suggest
from reconciler.jobs.files.parse.hcl.conversions import (
    MAX_SIZE,
    BadValueError,
    check_size,
    kind_of,
    members,
    result_of_condition,
    to_bool,
    to_number,
    to_string,
    to_whole_number,
)
from reconciler.jobs.files.parse.hcl.functions import BINARY, FUNCTIONS, UNARY
from reconciler.jobs.files.parse.hcl.grammar import Node, parse_expression
from reconciler.jobs.files.parse.hcl.strings import AS_TEXT, Interpolation, parts_of
from reconciler.jobs.files.parse.syntax import ReadFile, check_depth
from reconciler.model.errors import ConfigError

_LITERALS = {"true": True, "false": False, "null": None}
# Nomad leaves such a name as `${name}`, for the client to interpolate.
_FOR_LATER = re.compile(r"(?!(?:var|local|true|false|null)(?![\w-]))[A-Za-z_][\w-]*(?:\.[\w-]+)*", re.A)
_MAX_NESTING = 100  # Counted through locals.
_SLOW = 32  # Parsing a character again, or comparing a name for a suggestion, counts as this much text.
_MAX_NUMBER = 10**150  # Up to here HCL's numbers are exact.


class FileText(str):
    """What `file()` read. An error in such a template is in that file."""

    path: Path


class Result(NamedTuple):
    value: Any
    for_later: frozenset[str] = frozenset()  # The `${name}` that were written without an escape.


class Evaluator:
    """Without `folder` and `read_file`, it evaluates only constants, as Nomad does for a variable's value."""

    def __init__(self, folder: Path | None = None, read_file: ReadFile | None = None) -> None:
        self.variables: dict[str, Result | JobFileError] = {}
        self.locals: dict[str, Node | Result | JobFileError] = {}
        self._folder, self._read_file = folder, read_file
        self._for_later: set[str] = set()
        self._nesting = self._size = 0
        self._too_much: JobFileError | None = None  # Past MAX_SIZE every value fails, with this one error.

    def evaluate(self, node: Node) -> Result:
        outer, self._for_later = self._for_later, set()
        try:
            return Result(self._value(node), frozenset(self._for_later))
        finally:
            self._for_later = outer

    def undeclared_in_locals(self) -> Iterator[UndeclaredError]:
        """Also of locals that nothing has used. Any other error of theirs matters only where they are used."""
        for local in self.locals.values():
            if isinstance(local, Node):
                try:
                    self.evaluate(local)
                except JobFileError as error:
                    if isinstance(error, UndeclaredError):
                        yield error
            elif isinstance(local, UndeclaredError):
                yield local

    def key(self, node: Node) -> str:
        """An object's key. A bare word is its own text."""
        word = node.source.strip()
        if re.fullmatch(r"(?!var\.|local\.)[A-Za-z_][\w.-]*", word):
            return word
        try:
            return to_string(self._value(node.children[0]))
        except BadValueError as error:
            raise node.error(f"the key {quoted(word)} cannot be used: {error}") from None

    def _value(self, node: Node) -> Any:
        node = node.bare
        self._nesting += 1
        try:
            if self._nesting > _MAX_NESTING:
                raise BadValueError(f"it is nested more than {_MAX_NESTING} levels deep; flatten it")
            value = self._compute(node)
            self._count(value, node.line)
        except BadValueError as error:
            failure = self._too_much or node.error(f"{quoted(node.source)} cannot be evaluated: {error}")
            self._too_much = failure if self._size > MAX_SIZE else None
            raise failure from None
        finally:
            self._nesting -= 1
        if isinstance(value, str) and not unicodedata.is_normalized("NFC", value):
            return unicodedata.normalize("NFC", value)  # As HCL does with every string.
        return value

    def _count(self, value: Any, line: int, depth: int = 0) -> None:
        """A few locals that each double the last would otherwise take all memory."""
        check_depth(depth, line)
        self._spend(1 + (len(value) if isinstance(value, str) else 0))
        if isinstance(value, int) and abs(value) > _MAX_NUMBER:
            raise BadValueError("the number is too large")
        for key, member in members(value).items():
            self._spend(len(str(key)))
            self._count(member, line, depth + 1)

    def _spend(self, size: int) -> None:
        self._size += size
        check_size(self._size)

    def _compute(self, node: Node) -> Any:
        if _FOR_LATER.fullmatch(node.source):
            return self._left_for_later(node.source, node.line)
        match node.kind, node.children:
            case "literal_value", _:
                return _LITERALS[node.source]
            case "int_lit" | "float_lit", _:
                return to_number(node.source)
            case "string" | "heredoc_template" | "heredoc_template_trim", _:
                return self._string(node)
            case "tuple", elements:
                return tuple(map(self._value, elements))
            case "object", elements:
                return {self.key(key): self._value(value) for key, value in (each.children for each in elements)}
            case "get_attr_expr_term" | "index_expr_term", [parent, step]:
                return self._member(parent.bare, step)
            case "function_call", [name, *rest]:
                return self._call(node, name.source, rest)
            case "unary_op", [operand]:
                return UNARY[node.tokens[0]](self._value(operand))
            case "binary_op", [left, term]:
                sign, right = term.children
                # The lexer puts any newline and comment before an operator into its token.
                return BINARY[sign.tokens[0].split()[-1].rpartition("*/")[2]](self._value(left), self._value(right))
            case "conditional", [condition, if_true, if_false]:
                return self._choose(*((if_true, if_false) if to_bool(self._value(condition)) else (if_false, if_true)))
        raise node.error(f"the expression {quoted(node.source)} is not supported; write the value out")

    def _choose(self, chosen: Node, other: Node) -> Any:
        value = self._value(chosen)
        with suppress(JobFileError):  # HCL takes only the type of the other result.
            return result_of_condition(value, self._value(other))
        return value

    def _string(self, node: Node) -> Any:
        values = [part if isinstance(part, str) else self._interpolated(part) for part in parts_of(node)]
        return values[0] if len(values) == 1 else "".join(map(to_string, values))  # "${x}" keeps the type of x.

    def _interpolated(self, part: Interpolation) -> Any:
        if _FOR_LATER.fullmatch(part.source.strip(" ")):
            return self._left_for_later(part.source, part.line)
        self._spend(_SLOW * len(part.source))
        if (node := parse_expression(part.source, part.line)) is None:
            raise JobFileError(part.line, f"{quoted('${' + part.source + '}')} is not supported; {AS_TEXT}")
        return self._value(node)

    def _left_for_later(self, written: str, line: int) -> str:
        self._refuse_in_constant(written, line)
        self._for_later.add(written.strip())
        return f"${{{written}}}"

    def _refuse_in_constant(self, name: str, line: int) -> None:
        if self._folder is None:
            fix = "write it out, or compute it in locals; for the text ${name}, write $${name}"
            raise JobFileError(line, f"a variable's value cannot use {quoted(name)}; {fix}")

    def _member(self, parent: Node, step: Node) -> Any:
        if step.kind == "short_index":
            key = step.tokens[-1]
        else:
            key = step.children[0].source if step.kind == "get_attr" else self._value(step.children[0])
        if parent.source in {"var", "local"}:
            self._refuse_in_constant(f"{parent.source}.{key}", parent.line)
            return self._named(parent, to_string(key))
        value = self._value(parent)
        if isinstance(value, dict) and to_string(key) in value:
            return value[to_string(key)]
        if isinstance(value, list | tuple) and 0 <= to_whole_number(key) < len(value):
            return value[to_whole_number(key)]
        raise BadValueError(f"the {kind_of(value)} has no such element")

    def _named(self, scope: Node, name: str) -> Any:
        known = self.variables if scope.source == "var" else self.locals
        if name not in known:
            self._spend(_SLOW * len(known))
            what = quoted(f"{scope.source}.{name}")
            raise UndeclaredError(scope.line, f"{what} is not declared; {suggest(name, list(known))}")
        if isinstance(node := known[name], Node):
            self.locals[name] = node.error(f"the local {quoted(name)} depends on itself; write one value out")
            try:
                self.locals[name] = self.evaluate(node)
            except JobFileError as error:
                self.locals[name] = error
        if isinstance(result := known[name], JobFileError):
            raise result
        assert isinstance(result, Result)
        self._for_later |= result.for_later
        return result.value

    def _call(self, node: Node, name: str, rest: list[Node]) -> Any:
        self._refuse_in_constant(f"{name}()", node.line)
        functions: dict[str, Callable[..., object]] = {**FUNCTIONS, "file": self._file}
        if any("..." in part.tokens for part in rest):
            raise node.error(f"the ... in {quoted(node.source)} is not supported; write each argument out")
        if name not in functions or any(part.kind != "arguments" for part in rest):
            fix = f"write the value out, or use one of {', '.join(sorted(functions))}"
            raise node.error(f"the call {quoted(node.source)} is not supported; {fix}")
        arguments = [self._value(argument) for part in rest for argument in part.children]
        try:
            inspect.signature(functions[name]).bind(*arguments)
        except TypeError:
            raise BadValueError("it has the wrong number of arguments") from None
        return functions[name](*arguments)

    def _file(self, name: object) -> str:
        assert self._folder is not None
        assert self._read_file is not None
        path = self._folder / to_string(name)
        try:
            content = self._read_file(path)
        except ConfigError as error:
            raise BadValueError(str(error)) from None
        if content is None:
            raise BadValueError(f"there is no file {path}; a relative path starts at the job file's folder")
        text = FileText(content)
        text.path = path
        return text
