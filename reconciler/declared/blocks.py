"""A job file checked against the schema. HCL, HCL's JSON form and the JSON of Nomad's API all end up alike."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from reconciler.declared.schema import API_BOOKKEEPING, API_NAMES, API_ZEROS, FILE, Shape
from reconciler.declared.syntax import Body, Item, Mistake, Node, Text, choose, quoted
from reconciler.declared.values import expected, text


class Dialect(Enum):
    HCL = auto()
    HCL_JSON = auto()
    API = auto()


@dataclass(slots=True)
class Block:
    kind: str
    label: str
    line: int
    values: dict[str, Any] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    blocks: dict[str, list["Block"]] = field(default_factory=dict)
    no_effect: list[Item] = field(default_factory=list)

    def all(self, kind: str) -> list["Block"]:
        return self.blocks.get(kind, [])

    def one(self, kind: str) -> "Block | None":
        return next(iter(self.all(kind)), None)

    def need(self, name: str, example: str) -> Any:
        if not self.values.get(name):
            raise self.mistake(name, f"this {self.kind} has no {quoted(name)}; add {name} = {example}")
        return self.values[name]

    def mistake(self, name: str, message: str) -> Mistake:
        return Mistake(self.nodes[name].line if name in self.nodes else self.line, message)

    def walk(self) -> Iterator["Block"]:
        yield self
        for blocks in self.blocks.values():
            for block in blocks:
                yield from block.walk()

    def check_variables(self, known: set[str], *names: str) -> None:
        """Nomad leaves an unknown `${name}` as it is, and registers that."""
        for name in self.nodes.keys() & names:
            for variable, line in _variables(self.nodes[name]):
                if variable not in known:
                    close = choose(variable, list(known))
                    fix = close if close.endswith("?") else "define it in `env` or `meta`"
                    raise Mistake(line, f"unknown variable ${{{variable}}}; {fix} (as text, write $${{{variable}}})")


def _variables(node: Node) -> Iterator[tuple[str, int]]:
    if isinstance(node.value, Text):
        yield from ((name, node.line) for name in node.value.variables)
    elif isinstance(node.value, tuple | Body):
        for child in node.value if isinstance(node.value, tuple) else (item.node for item in node.value.items):
            yield from _variables(child)


def job_block(body: Body, *, json: bool) -> Block:
    names = {item.name for item in body.items}
    dialect = Dialect.HCL if not json else Dialect.HCL_JSON if "job" in names else Dialect.API
    if dialect is Dialect.API and names and "Job" not in names:  # As `nomad job inspect` and /v1/job/:id give it.
        body = Body((Item("Job", 1, Node(body, 1)),))
    job = _bind(Block("file", "", 1), body, FILE, dialect).one("job")
    if job is None:
        raise Mistake(1, 'there is no job in this file; write job "name" { ... }, or delete the file')
    return job


def _bind(block: Block, body: Body, shape: Shape, dialect: Dialect) -> Block:
    no_effect = shape.no_effect.split()
    known = [*shape.fields, *no_effect, *shape.refused]
    seen: dict[str, Item] = {}
    parts: dict[str, list[Node]] = {}
    # Another driver's `config` is best explained by the driver.
    for item in sorted(body.items, key=lambda item: item.name.lower() != "driver"):
        name = _api_name(item.name, known) if dialect is Dialect.API else item.name
        kind = shape.fields.get(name)
        repeatable = item.block or (dialect is Dialect.HCL_JSON and isinstance(kind, Shape))
        if (first := seen.setdefault(item.name, item)) is not item and not (repeatable and first.block == item.block):
            raise Mistake(item.line, f"{quoted(item.name)} is repeated (first on line {first.line}); keep one")
        if item.node.value is None and name in known:
            continue
        if dialect is Dialect.API and _says_nothing(item, name, shape):
            continue
        if name in shape.refused:
            raise Mistake(item.line, f"{quoted(item.name)} is not supported: {shape.refused[name]}")
        if name in no_effect:
            block.no_effect.append(item)
        elif kind is None:
            what = f"unknown {'block' if item.block else 'attribute'} {quoted(item.name)} in {block.kind}"
            raise Mistake(item.line, f"{what}; {choose(name, [*shape.fields, *no_effect])}")
        elif isinstance(kind, Shape):
            for label, node in _bodies(item, kind, dialect):
                _add(block, Block(name, label, node.line), node, kind, dialect)
        else:
            if item.labels:
                raise Mistake(item.line, f"{quoted(name)} takes no label; remove it")
            block.nodes[name], block.values[name] = item.node, kind(item.node, item.name)
            parts.setdefault(name, []).append(item.node)
    for name, nodes in parts.items():
        if len(nodes) > 1 and not isinstance(kind := shape.fields[name], Shape):  # Nomad merges a map's blocks.
            block.nodes[name] = Node(tuple(nodes), nodes[0].line)
            block.values[name] = kind(block.nodes[name], name)
    return block


def _add(parent: Block, block: Block, node: Node, shape: Shape, dialect: Dialect) -> None:
    if not isinstance(node.value, Body):
        raise expected(node, block.kind, f"a block, as in {block.kind} {{ ... }}")
    if shape.labelled and (not block.label or not block.label.isprintable() or "${" in block.label):
        raise Mistake(block.line, f'this {block.kind} needs a plain name, as in {block.kind} "web"')
    siblings = parent.blocks.setdefault(block.kind, [])
    for other in siblings if shape.labelled or not shape.many else ():
        if not shape.many:
            fix = "give each job a file of its own" if block.kind == "job" else "merge the two"
            raise Mistake(block.line, f"{quoted(block.kind)} is repeated (first on line {other.line}); {fix}")
        if other.label == block.label:
            what = f"{block.kind} {quoted(block.label)} is repeated (first on line {other.line})"
            raise Mistake(block.line, f"{what}; rename one")
    siblings.append(_bind(block, node.value, shape, dialect))


def _bodies(item: Item, shape: Shape, dialect: Dialect) -> Iterator[tuple[str, Node]]:
    if dialect is Dialect.HCL:
        if len(item.labels) != shape.labelled:
            example = f'{item.name} "name" {{' if shape.labelled else f"{item.name} {{"
            raise Mistake(
                item.line, f"{quoted(item.name)} takes {'one' if shape.labelled else 'no'} label; write {example}"
            )
        yield "".join(item.labels), item.node
        return
    for node in _each(item.node):
        if not shape.labelled or not isinstance(node.value, Body):
            yield "", node
        elif dialect is Dialect.HCL_JSON:
            yield from ((member.name, body) for member in node.value.items for body in _each(member.node))
        else:
            members = {member.name.lower(): member.node for member in node.value.items if member.node.value is not None}
            key = next((key for key in ("id", "name", "label") if key in members), None)
            yield text(members[key], key) if key else "", node


def _each(node: Node) -> tuple[Node, ...]:
    return node.value if isinstance(node.value, tuple) else (node,)


def _api_name(name: str, known: list[str]) -> str:
    key = name.lower().replace("_", "")
    plain = {candidate.replace("_", ""): candidate for candidate in known}
    return plain.get(key) or plain.get(key.removesuffix("s")) or API_NAMES.get(key, key)


def _says_nothing(item: Item, name: str, shape: Shape) -> bool:
    if name not in shape.fields and (name in API_BOOKKEEPING or (shape.labelled and name in {"name", "label"})):
        return True
    value = item.node.value
    return value is None or (name not in API_ZEROS and value in (0, (), Text(""), Body(())))
