"""Checks a job file against the schema. HCL, HCL's JSON form and Nomad's API JSON all give the same blocks."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

from reconciler.jobs.files.job_files import named_like_a_var_file, var_file_advice
from reconciler.jobs.files.parse.errors import Errors, JobFileError, MissingError, every, quoted, suggest
from reconciler.jobs.files.parse.schema import API_NAMES, API_SERVER_FIELDS, API_ZEROS, FILE, BlockSchema
from reconciler.jobs.files.parse.syntax import Body, Item, SyntaxNode, Text
from reconciler.jobs.files.parse.values import expected, text

# An error in one of these may lose the declaration of a variable, a port or a task.
_DECLARING = {"file", "job", "group", "task", "network", "port", "connect", "sidecar_service", "proxy", "upstreams"}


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
    broken: set[str] = field(default_factory=set)  # Its attributes and single blocks that have an error.

    def all(self, kind: str) -> list["Block"]:
        return self.blocks.get(kind, [])

    def one(self, kind: str) -> "Block | None":
        return next(iter(self.all(kind)), None)

    def require(self, name: str, example: str) -> Any:
        if not self.values.get(name):
            kind = MissingError if self.broken else JobFileError
            raise self.error(name, f"this {self.kind} has no {quoted(name)}; add {name} = {example}", kind)
        return self.values[name]

    def error(self, name: str, message: str, kind: type[JobFileError] = JobFileError) -> JobFileError:
        return kind(self.nodes.get(name, self).line, message)

    def walk(self) -> Iterator["Block"]:
        yield self
        for blocks in self.blocks.values():
            for block in blocks:
                yield from block.walk()

    def check_variables(self, known: Collection[str], *names: str) -> None:
        """Refuses an unknown `${name}`. Nomad would leave it as text and register that."""

        def check(use: tuple[str, int]) -> None:
            variable, line = use
            if variable not in known:
                scope, _, name = variable.partition(".")
                meant = {"locals": "local", "variable": "var", "variables": "var", "vars": "var"}.get(scope)
                close = f"did you mean {quoted(f'{meant}.{name}')}?" if meant else suggest(variable, list(known))
                fix = close if close.endswith("?") else "define it in `env` or `meta`"
                shown = quoted(variable)[1:-1]  # A token without its quotes is read as a variable.
                raise MissingError(line, f"unknown variable ${{{shown}}}; {fix} (as text, write $${{{shown}}})")

        every(check, self.variables(*names))

    def variables(self, *names: str) -> Iterator[tuple[str, int]]:
        """Each `${name}` in these attributes, with its line."""
        return (use for name, node in self.nodes.items() if name in names for use in _variables(node))


def _variables(node: SyntaxNode) -> Iterator[tuple[str, int]]:
    if isinstance(node.value, Text):
        yield from ((name, node.line) for name in node.value.variables)
    elif isinstance(node.value, tuple | Body):
        for child in node.value if isinstance(node.value, tuple) else (item.node for item in node.value.items):
            yield from _variables(child)


def job_block(body: Body, errors: Errors, *, json: bool) -> Block:
    """Leaves out each check, service and template that has an error, so that the rest can be checked further."""
    names = {item.name for item in body.items}
    dialect = Dialect.HCL if not json else Dialect.HCL_JSON if "job" in names else Dialect.API
    if dialect is Dialect.API and not names & {"Job", "TaskGroups"} and named_like_a_var_file(errors.file.stem):
        raise JobFileError(1, f"this is not a job; if it is a var file, use HCL and {var_file_advice(errors.file)}")
    if dialect is Dialect.API and names and "Job" not in names:  # A bare job, as /v1/job/:id returns it.
        body = Body((Item("Job", 1, SyntaxNode(body, 1)),))
    job = _Binder(dialect, errors).bind(Block("file", "", 1), body, FILE).one("job")
    if job is None:
        raise MissingError(1, 'there is no job in this file; write job "name" { ... }, or delete the file')
    return job


class _Binder:
    def __init__(self, dialect: Dialect, errors: Errors) -> None:
        self._dialect, self._errors = dialect, errors

    def bind(self, block: Block, body: Body, schema: BlockSchema) -> Block:
        known = [*schema.fields, *schema.no_effect.split(), *schema.refused]
        seen: dict[str, Item] = {}
        parts: dict[str, list[SyntaxNode]] = {}
        # Check `driver` first: the `config` of an unsupported driver is not worth checking.
        for item in sorted(body.items, key=lambda item: item.name.lower() != "driver"):
            name = _api_name(item.name, known) if self._dialect is Dialect.API else item.name
            if name == "config" and "driver" in block.broken:
                continue
            with self._errors.collect(partial(self._failed, block, name)):
                self._refuse_repeat(item, seen.setdefault(item.name, item), schema.fields.get(name))
                unset = self._dialect is Dialect.API and _is_unset(item, name, schema)
                if not unset and not (item.node.value is None and name in known):
                    self._bind_item(block, item, name, schema)
                    parts.setdefault(name, []).append(item.node)
        for name, nodes in parts.items():
            # The blocks of one map, such as `meta`, are merged.
            if len(nodes) > 1 and name in block.values and not isinstance(kind := schema.fields[name], BlockSchema):
                with self._errors.collect(partial(self._failed, block, name)):
                    block.nodes[name] = SyntaxNode(tuple(nodes), nodes[0].line)
                    block.values[name] = kind(block.nodes[name], name)
        return block

    def _failed(self, block: Block, name: str) -> None:
        block.broken.add(name)
        self._errors.declarations_lost |= block.kind in _DECLARING

    def _refuse_repeat(self, item: Item, first: Item, kind: object) -> None:
        repeatable = item.block or (self._dialect is Dialect.HCL_JSON and isinstance(kind, BlockSchema))
        if first is not item and not (repeatable and first.block == item.block):
            raise JobFileError(item.line, f"{quoted(item.name)} is repeated (first on line {first.line}); keep one")

    def _bind_item(self, block: Block, item: Item, name: str, schema: BlockSchema) -> None:
        kind, no_effect = schema.fields.get(name), schema.no_effect.split()
        if name in schema.refused:
            raise JobFileError(item.line, f"{quoted(item.name)} is not supported: {schema.refused[name]}")
        if name == "dynamic":
            raise JobFileError(item.line, '"dynamic" is not supported; write each block out')
        if name in no_effect:
            block.no_effect.append(item)
        elif kind is None:
            what = f"unknown {'block' if item.block else 'attribute'} {quoted(item.name)} in {block.kind}"
            fix = suggest(name, [*schema.fields, *no_effect])
            if block.kind == "file" and self._dialect is Dialect.HCL and not item.block:
                fix = f"if this is a var file, {var_file_advice(self._errors.file)}"
            raise JobFileError(item.line, f"{what}; {fix}")
        elif isinstance(kind, BlockSchema):
            for label, node in _bodies(item, kind, self._dialect):
                self._add(block, Block(name, label, node.line), node, kind)
        elif item.labels:
            raise JobFileError(item.line, f"{quoted(name)} takes no label; remove it")
        else:
            block.nodes[name], block.values[name] = item.node, kind(item.node, item.name)

    def _add(self, parent: Block, block: Block, node: SyntaxNode, schema: BlockSchema) -> None:
        if not isinstance(node.value, Body):
            raise expected(node, block.kind, f"a block, as in {block.kind} {{ ... }}")
        if schema.labelled and (not block.label or not block.label.isprintable() or "${" in block.label):
            raise JobFileError(block.line, f'this {block.kind} needs a plain name, as in {block.kind} "web"')
        for other in parent.all(block.kind) if schema.labelled or not schema.many else ():
            if not schema.many:
                fix = "give each job a file of its own" if block.kind == "job" else "merge the two"
                raise JobFileError(block.line, f"{quoted(block.kind)} is repeated (first on line {other.line}); {fix}")
            if other.label == block.label:
                what = f"{block.kind} {quoted(block.label)} is repeated (first on line {other.line})"
                raise JobFileError(block.line, f"{what}; rename one")
        self.bind(block, node.value, schema)
        if block.broken and not schema.many:
            parent.broken.add(block.kind)
        if block.broken and schema.many and not schema.labelled:
            self._errors.declarations_lost |= bool(block.one("connect"))
        else:
            parent.blocks.setdefault(block.kind, []).append(block)


def _bodies(item: Item, schema: BlockSchema, dialect: Dialect) -> Iterator[tuple[str, SyntaxNode]]:
    if dialect is Dialect.HCL:
        if len(item.labels) != schema.labelled:
            example = f'{item.name} "name" {{' if schema.labelled else f"{item.name} {{"
            count = "one" if schema.labelled else "no"
            raise JobFileError(item.line, f"{quoted(item.name)} takes {count} label; write {example}")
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
