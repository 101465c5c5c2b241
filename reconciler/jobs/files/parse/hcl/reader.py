"""Reads a job file in HCL into the syntax tree, with each expression replaced by its value."""

from pathlib import Path
from typing import Any

from reconciler.jobs.files.parse.errors import Errors, JobFileError
from reconciler.jobs.files.parse.hcl.expressions import Evaluator, FileText
from reconciler.jobs.files.parse.hcl.grammar import Node, parse_file
from reconciler.jobs.files.parse.hcl.strings import first_line
from reconciler.jobs.files.parse.hcl.variables import DECLARATIONS, evaluator_for
from reconciler.jobs.files.parse.syntax import SPACED_REFERENCE, Body, Item, ReadFile, SyntaxNode, Text, check_depth


def parse_hcl(text: str, file: Path, read_file: ReadFile, errors: Errors) -> Body:
    declarations: list[Node] = []
    rest: list[Node] = []
    for item in parse_file(text).children:
        (declarations if item.kind == "block" and item.children[0].source in DECLARATIONS else rest).append(item)
    evaluator = evaluator_for(declarations, file, read_file, errors)
    body = _Reader(evaluator).body(rest, 0)
    for error in evaluator.undeclared_in_locals():
        errors.add(error)
    return body


class _Reader:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def body(self, items: list[Node], depth: int) -> Body:
        return Body(tuple(self._item(item, depth) for item in items))

    def _item(self, item: Node, depth: int) -> Item:
        check_depth(depth, item.line)
        name, *labels, last = item.children
        if item.kind == "block":
            body = SyntaxNode(self.body(last.children, depth + 1), item.line)
            return Item(name.source, item.line, body, tuple(map(self._label, labels)), block=True)
        try:
            key = self._evaluator.key(name) if item.kind == "object_elem" else name.source
        except JobFileError as error:
            return Item(name.source, item.line, SyntaxNode(error, item.line))
        return Item(key, item.line, self._value(last, depth + 1))

    def _label(self, label: Node) -> str:
        if label.kind != "string" or "${" in label.source:  # The schema refuses the second kind, as Nomad does.
            return label.source
        return str(Evaluator().evaluate(label).value)

    def _value(self, node: Node, depth: int) -> SyntaxNode:
        """Reads a list or an object that is written out part by part, so that each part has its own line."""
        node = node.bare
        check_depth(depth, node.line)
        if node.kind == "tuple":
            return SyntaxNode(tuple(self._value(child, depth + 1) for child in node.children), node.line)
        if node.kind == "object":
            return SyntaxNode(self.body(node.children, depth), node.line)
        try:
            return _computed(*self._evaluator.evaluate(node), first_line(node))
        except JobFileError as error:
            return SyntaxNode(error, node.line)


def _computed(value: Any, for_later: frozenset[str], line: int) -> SyntaxNode:
    if isinstance(value, str):
        names = tuple(name for name in SPACED_REFERENCE.findall(value) if name in for_later)
        return SyntaxNode(Text(str(value), names, value.path if isinstance(value, FileText) else None), line)
    if isinstance(value, list | tuple):
        return SyntaxNode(tuple(_computed(element, for_later, line) for element in value), line)
    if isinstance(value, dict):
        items = (Item(key, line, _computed(member, for_later, line)) for key, member in value.items())
        return SyntaxNode(Body(tuple(items)), line)
    return SyntaxNode(value, line)
