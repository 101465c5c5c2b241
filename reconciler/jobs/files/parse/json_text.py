"""Parses JSON and keeps each value's line and every repeated key. `json.loads` drops both."""

import json
import re
from bisect import bisect_left

from reconciler.jobs.files.parse.errors import JobFileError, quoted
from reconciler.jobs.files.parse.syntax import SPACED_REFERENCE, Body, Item, SyntaxNode, Text, check_depth

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]|[^\s\[\]{},:"]+')
_TEMPLATE_PART = re.compile(r"\$\$\{|%%\{|\$\{[^{}\n]*\}?|%\{[^{}\n]*\}?")
_ESCAPES = {"$${", "%%{"}
_VERBATIM = {"EmbeddedTmpl", "Body"}  # Nomad's API never interpolates these, so they have no escapes.


def parse_json(text: str) -> Body:
    if not text.strip():
        return Body(())
    ends = [match.start() for match in re.finditer("\n", text)]
    tokens = [(match[0], bisect_left(ends, match.start()) + 1) for match in _TOKEN.finditer(text)]
    depth = 0
    for token, line in tokens:
        depth += (token in {"[", "{"}) - (token in {"]", "}"})
        check_depth(depth, line)
        if token[0] in "-0123456789NI" and (len(token) > 40 or token.lstrip("-") in {"NaN", "Infinity"}):
            raise JobFileError(line, f"{token[:40]} is not a usable number; write a smaller one, or a string")
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        fix = "JSON takes double quotes, no comments, and no comma before a closing bracket"
        raise JobFileError(error.lineno, f"syntax error at column {error.colno}: {error.msg.lower()}; {fix}") from None
    root = _value(tokens[::-1], "", hcl=isinstance(document, dict) and "job" in document)
    if not isinstance(root.value, Body):
        raise JobFileError(root.line, 'this is not a job; write an object, as in {"Job": {...}}')
    return root.value


def _value(tokens: list[tuple[str, int]], key: str, *, hcl: bool) -> SyntaxNode:
    token, line = tokens.pop()
    if token == "[":
        nodes = []
        while tokens[-1][0] != "]":
            nodes.append(_value(tokens, key, hcl=hcl))
        tokens.pop()
        return SyntaxNode(tuple(nodes), line)
    if token == "{":
        items = []
        while (member := tokens.pop())[0] != "}":
            name = _string(*member)
            items.append(Item(name, member[1], _value(tokens, name, hcl=hcl)))
        return SyntaxNode(Body(tuple(items)), line)
    if not token.startswith('"'):
        value = json.loads(token)
        return SyntaxNode(int(value) if isinstance(value, float) and value.is_integer() else value, line)
    text = _string(token, line)
    return SyntaxNode(Text(text), line) if key in _VERBATIM else _parse_string(text, line, hcl=hcl)


def _parse_string(source: str, line: int, *, hcl: bool) -> SyntaxNode:
    """Parses `${name}` and its escape `$${`. Any other `${` or `%{` is text, unless HCL would evaluate it."""
    names = []
    for part in _TEMPLATE_PART.findall(source):
        match = SPACED_REFERENCE.fullmatch(part)
        name = match[1] if match else ""
        if name.startswith(("var.", "local.")) or (hcl and _is_evaluated(part, name)):
            fix = "write the job in HCL, or a ${ or %{ that is only text as $${ or %%{"
            return SyntaxNode(
                JobFileError(line, f"the expression {quoted(part)} is not supported in JSON; {fix}"), line
            )
        names += [name] if name else []
    text = _TEMPLATE_PART.sub(lambda part: part[0][1:] if part[0] in _ESCAPES else part[0], source)
    return SyntaxNode(Text(text, tuple(names)), line)


def _is_evaluated(part: str, name: str) -> bool:
    if name or part in _ESCAPES:
        return bool(re.fullmatch("[0-9-].*|true|false|null", name))
    if part.startswith("%"):
        return bool(re.match(r"%\{~?\s*(if|for)\s", part))
    from reconciler.jobs.files.parse.hcl.grammar import parse_expression  # Loading its grammar takes up to two seconds.

    return not part.endswith("}") or parse_expression(part[2:-1].strip("~"), 1) is not None


def _string(token: str, line: int) -> str:
    text: str = json.loads(token)
    if re.search("[\ud800-\udfff]", text):
        raise JobFileError(line, "this string has half of a surrogate pair; write the character itself")
    return text
