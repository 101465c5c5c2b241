"""Checks a job file against the schema. HCL, HCL's JSON form and Nomad's API JSON all give the same blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from reconciler.declared.parse.schema import API_NAMES, API_SERVER_FIELDS, API_ZEROS, FILE, BlockSchema
from reconciler.declared.parse.syntax import Body, Item, JobFileError, SyntaxNode, Text, quoted, suggest
from reconciler.declared.parse.values import expected, text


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
    nodes: dict[str, SyntaxNode] = field(default_factory=dict)
    blocks: dict[str, list["Block"]] = field(default_factory=dict)
    no_effect: list[Item] = field(default_factory=list)

    def all(self, kind: str) -> list["Block"]:
        return self.blocks.get(kind, [])

    def one(self, kind: str) -> "Block | None":
        return next(iter(self.all(kind)), None)

    def require(self, name: str, example: str) -> Any:
        if not self.values.get(name):
            raise self.error(name, f"this {self.kind} has no {quoted(name)}; add {name} = {example}")
        return self.values[name]

    def error(self, name: str, message: str) -> JobFileError:
        return JobFileError(self.nodes[name].line if name in self.nodes else self.line, message)

    def walk(self) -> Iterator["Block"]:
        yield self
        for blocks in self.blocks.values():
            for block in blocks:
                yield from block.walk()

    def check_variables(self, known: set[str], *names: str) -> None:
        """Refuses an unknown `${name}`. Nomad would leave it as text and register that."""
        for name in self.nodes.keys() & names:
            for variable, line in _variables(self.nodes[name]):
                if variable not in known:
                    close = suggest(variable, list(known))
                    fix = close if close.endswith("?") else "define it in `env` or `meta`"
                    raise JobFileError(
                        line, f"unknown variable ${{{variable}}}; {fix} (as text, write $${{{variable}}})"
                    )


def _variables(node: SyntaxNode) -> Iterator[tuple[str, int]]:
    if isinstance(node.value, Text):
        yield from ((name, node.line) for name in node.value.variables)
    elif isinstance(node.value, tuple | Body):
        for child in node.value if isinstance(node.value, tuple) else (item.node for item in node.value.items):
            yield from _variables(child)


def job_block(body: Body, *, json: bool) -> Block:
    names = {item.name for item in body.items}
    dialect = Dialect.HCL if not json else Dialect.HCL_JSON if "job" in names else Dialect.API
    if dialect is Dialect.API and names and "Job" not in names:  # A bare job, as /v1/job/:id returns it.
        body = Body((Item("Job", 1, SyntaxNode(body, 1)),))
    job = _bind(Block("file", "", 1), body, FILE, dialect).one("job")
    if job is None:
        raise JobFileError(1, 'there is no job in this file; write job "name" { ... }, or delete the file')
    return job


def _bind(block: Block, body: Body, schema: BlockSchema, dialect: Dialect) -> Block:
    no_effect = schema.no_effect.split()
    known = [*schema.fields, *no_effect, *schema.refused]
    seen: dict[str, Item] = {}
    parts: dict[str, list[SyntaxNode]] = {}
    # Check `driver` first: an unsupported driver is a clearer error than an unknown key in its `config`.
    for item in sorted(body.items, key=lambda item: item.name.lower() != "driver"):
        name = _api_name(item.name, known) if dialect is Dialect.API else item.name
        kind = schema.fields.get(name)
        repeatable = item.block or (dialect is Dialect.HCL_JSON and isinstance(kind, BlockSchema))
        if (first := seen.setdefault(item.name, item)) is not item and not (repeatable and first.block == item.block):
            raise JobFileError(item.line, f"{quoted(item.name)} is repeated (first on line {first.line}); keep one")
        if item.node.value is None and name in known:
            continue
        if dialect is Dialect.API and _is_unset(item, name, schema):
            continue
        if name in schema.refused:
            raise JobFileError(item.line, f"{quoted(item.name)} is not supported: {schema.refused[name]}")
        if name in no_effect:
            block.no_effect.append(item)
        elif kind is None:
            what = f"unknown {'block' if item.block else 'attribute'} {quoted(item.name)} in {block.kind}"
            raise JobFileError(item.line, f"{what}; {suggest(name, [*schema.fields, *no_effect])}")
        elif isinstance(kind, BlockSchema):
            for label, node in _bodies(item, kind, dialect):
                _add(block, Block(name, label, node.line), node, kind, dialect)
        else:
            if item.labels:
                raise JobFileError(item.line, f"{quoted(name)} takes no label; remove it")
            block.nodes[name], block.values[name] = item.node, kind(item.node, item.name)
            parts.setdefault(name, []).append(item.node)
    for name, nodes in parts.items():
        if len(nodes) > 1 and not isinstance(kind := schema.fields[name], BlockSchema):  # Nomad merges a map's blocks.
            block.nodes[name] = SyntaxNode(tuple(nodes), nodes[0].line)
            block.values[name] = kind(block.nodes[name], name)
    return block


def _add(parent: Block, block: Block, node: SyntaxNode, schema: BlockSchema, dialect: Dialect) -> None:
    if not isinstance(node.value, Body):
        raise expected(node, block.kind, f"a block, as in {block.kind} {{ ... }}")
    if schema.labelled and (not block.label or not block.label.isprintable() or "${" in block.label):
        raise JobFileError(block.line, f'this {block.kind} needs a plain name, as in {block.kind} "web"')
    siblings = parent.blocks.setdefault(block.kind, [])
    for other in siblings if schema.labelled or not schema.many else ():
        if not schema.many:
            fix = "give each job a file of its own" if block.kind == "job" else "merge the two"
            raise JobFileError(block.line, f"{quoted(block.kind)} is repeated (first on line {other.line}); {fix}")
        if other.label == block.label:
            what = f"{block.kind} {quoted(block.label)} is repeated (first on line {other.line})"
            raise JobFileError(block.line, f"{what}; rename one")
    siblings.append(_bind(block, node.value, schema, dialect))


def _bodies(item: Item, schema: BlockSchema, dialect: Dialect) -> Iterator[tuple[str, SyntaxNode]]:
    if dialect is Dialect.HCL:
        if len(item.labels) != schema.labelled:
            example = f'{item.name} "name" {{' if schema.labelled else f"{item.name} {{"
            raise JobFileError(
                item.line, f"{quoted(item.name)} takes {'one' if schema.labelled else 'no'} label; write {example}"
            )
        yield "".join(item.labels), item.node
        return
    for node in _each(item.node):
        if not schema.labelled or not isinstance(node.value, Body):
            yield "", node
        elif dialect is Dialect.HCL_JSON:
            yield from ((member.name, body) for member in node.value.items for body in _each(member.node))
        else:
            members = {member.name.lower(): member.node for member in node.value.items if member.node.value is not None}
            key = next((key for key in ("id", "name", "label") if key in members), None)
            yield text(members[key], key) if key else "", node


def _each(node: SyntaxNode) -> tuple[SyntaxNode, ...]:
    return node.value if isinstance(node.value, tuple) else (node,)


def _api_name(name: str, known: list[str]) -> str:
    key = name.lower().replace("_", "")
    plain = {candidate.replace("_", ""): candidate for candidate in known}
    return plain.get(key) or plain.get(key.removesuffix("s")) or API_NAMES.get(key, key)


def _is_unset(item: Item, name: str, schema: BlockSchema) -> bool:
    if name not in schema.fields and (name in API_SERVER_FIELDS or (schema.labelled and name in {"name", "label"})):
        return True
    value = item.node.value
    return value is None or (name not in API_ZEROS and value in (0, (), Text(""), Body(())))
