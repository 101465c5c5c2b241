"""Gives a job file's variables their values, from their defaults and its var file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from reconciler.jobs.files.parse.errors import Errors, JobFileError, quoted, suggest
from reconciler.jobs.files.parse.hcl.conversions import PRIMITIVES, BadValueError, Type, convert, to_bool, type_of
from reconciler.jobs.files.parse.hcl.expressions import Evaluator, Result
from reconciler.jobs.files.parse.hcl.grammar import Node, parse_file
from reconciler.jobs.files.parse.syntax import VAR_FILE_SUFFIX, ReadFile, check_depth
from reconciler.model.errors import ConfigError

DECLARATIONS = {"variable", "variables", "locals"}


@dataclass(slots=True)
class _Variable:
    line: int
    attributes: dict[str, Node]
    validations: list[Node] = field(default_factory=list)


def evaluator_for(blocks: list[Node], file: Path, read_file: ReadFile, errors: Errors) -> Evaluator:
    """`blocks` are the file's DECLARATIONS."""
    evaluator, variables = Evaluator(file.absolute().parent, read_file), {}
    lines: dict[str, int] = {}

    def declare(what: str, name: str, node: Node) -> str:
        what = f"{what} {quoted(name)}"
        if what in lines:
            errors.add(node.error(f"the {what} is repeated (first on line {lines[what]}); keep one"))
        lines.setdefault(what, node.line)
        return name

    for block in blocks:
        kind, *labels, body = block.children
        if len(labels) != (kind.source == "variable"):
            example = 'variable "name" {' if kind.source == "variable" else f"{kind.source} {{"
            errors.add(block.error(f"this block has the wrong number of labels; write {example}"))
        elif kind.source == "variable":
            variables[declare("variable", labels[0].source.strip('"'), block)] = _variable(block.line, body, errors)
        else:
            for name, node in _attributes(body.children, errors).items():
                if kind.source == "locals":
                    evaluator.locals[declare("local", name, node)] = node
                else:
                    variables[declare("variable", name, node)] = _Variable(node.line, {"default": node})
    var_file = file.with_suffix(VAR_FILE_SUFFIX)
    if variables:
        _assign(evaluator, variables, var_file, read_file, errors)
    else:
        # Whatever it sets is a mistake. A last good version may have been saved without its var file.
        with errors.collect(), suppress(ConfigError):
            _read_var_file(var_file, [], read_file, errors)
    return evaluator


def _attributes(
    items: list[Node], errors: Errors, known: list[str] | None = None, file: Path | None = None
) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for item in items:
        name = item.children[0].source
        if item.kind == "block":
            problem = f"{quoted(name)} cannot be a block here; write name = value"
        elif known is not None and name not in known:
            problem = f"unknown {'variable' if file else 'attribute'} {quoted(name)}; {suggest(name, known)}"
        elif name in found:
            problem = f"{quoted(name)} is repeated (first on line {found[name].line}); keep one"
        else:
            found[name] = item.children[-1]
            continue
        errors.add(JobFileError(item.line, problem, file))
    return found


def _variable(line: int, body: Node, errors: Errors) -> _Variable:
    validations = [item for item in body.children if item.kind == "block" and item.children[0].source == "validation"]
    others = [item for item in body.children if item.kind != "block" or item.children[0].source != "validation"]
    return _Variable(line, _attributes(others, errors, ["default", "description", "type"]), validations)


def _assign(
    evaluator: Evaluator, variables: dict[str, _Variable], var_file: Path, read_file: ReadFile, errors: Errors
) -> None:
    constants = Evaluator()
    try:
        given = _read_var_file(var_file, list(variables), read_file, errors)
    except (ConfigError, JobFileError) as cause:
        line = min(variable.line for variable in variables.values())
        error = cause if isinstance(cause, JobFileError) else JobFileError(line, str(cause))
        errors.add(error)
        evaluator.variables = dict.fromkeys(variables, error)
        return
    for name, variable in variables.items():
        try:
            evaluator.variables[name] = _value(name, variable, given.get(name), var_file, constants)
        except JobFileError as error:
            errors.add(error)
            evaluator.variables[name] = error
    for variable in variables.values():
        for validation in variable.validations:
            with errors.collect():
                _validate(validation, evaluator, errors)


def _read_var_file(path: Path, declared: list[str], read_file: ReadFile, errors: Errors) -> dict[str, Node]:
    text = (read_file(path.absolute()) or "").removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    with _not_quoted(path, "syntax error"):
        items = parse_file(text).children
    return _attributes(items, errors, declared, path)


@contextmanager
def _not_quoted(var_file: Path, what: str) -> Iterator[None]:
    """Replaces an error that may quote a var file, because var files hold passwords."""
    try:
        yield
    except JobFileError as error:
        fix = 'write name = "value" in straight double quotes, with \\\\ for \\, $${ for ${ and %%{ for %{'
        raise JobFileError(error.line, f"{what}; {fix}", var_file) from None


def _value(name: str, variable: _Variable, given: Node | None, var_file: Path, constants: Evaluator) -> Result:
    wanted = _type(variable.attributes["type"]) if "type" in variable.attributes else None

    def converted(node: Node, value: object, file: Path | None = None) -> Result:
        try:
            return Result(convert(value, wanted) if wanted else value)
        except BadValueError as error:
            message = f"this does not fit the type of the variable {quoted(name)}: {error}"
            raise JobFileError(node.line, message, file) from None

    written = variable.attributes.get("default")
    default = converted(written, constants.evaluate(written).value) if written else None
    if given is None:
        if default is None:
            fix = f"give it a default, or set it in {var_file}"
            raise JobFileError(variable.line, f"the variable {quoted(name)} has no value; {fix}")
        return default
    wanted = wanted or (default and type_of(default.value))
    with _not_quoted(var_file, f"the value of {quoted(name)} is not a constant that can be read"):
        value = constants.evaluate(given).value
    return converted(given, value, var_file)


def _type(node: Node, depth: int = 0) -> Type:
    node = node.bare
    check_depth(depth, node.line)
    if node.source in PRIMITIVES:
        return Type(node.source)
    if node.kind == "function_call" and len(node.children) == 2 and len(node.children[1].children) == 1:
        kind, inner = node.children[0].source, node.children[1].children[0].bare
        if kind in {"list", "set", "map"}:
            return Type(kind, {0: _type(inner, depth + 1)})
        if kind == inner.kind == "tuple":
            return Type(kind, {index: _type(part, depth + 1) for index, part in enumerate(inner.children)})
        if kind == inner.kind == "object":
            pairs = (part.children for part in inner.children)
            return Type(kind, {key.source.strip('" '): _type(part, depth + 1) for key, part in pairs})
    fix = "write string, number or bool, or a type such as list(string), map(number) or object({ name = string })"
    raise node.error(f"{quoted(node.source)} is not a supported type; {fix}")


def _validate(block: Node, evaluator: Evaluator, errors: Errors) -> None:
    rule = _attributes(block.children[-1].children, errors, ["condition", "error_message"])
    if len(rule) < 2:
        raise block.error('a validation needs both "condition" and "error_message"; add the other')
    try:
        holds = to_bool(evaluator.evaluate(rule["condition"]).value)
    except BadValueError as error:
        raise rule["condition"].error(f"this condition cannot be used: {error}") from None
    if not holds:
        message = str(Evaluator().evaluate(rule["error_message"]).value)
        raise block.error(f"the variable's value fails this validation: {quoted(message, 200)}")
