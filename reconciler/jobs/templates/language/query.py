"""consul-template's query syntax, such as `v2.web@east~_agent|passing,warning`."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from reconciler.clients.templates.query import Kind, Query


class FunctionError(ValueError):
    """A template function failed. The message may name a key or a service, and never holds a value."""


class ParsedQuery(NamedTuple):
    query: Query
    tag: str = ""
    statuses: frozenset[str] = frozenset({"passing"})


MAX_LENGTH = 2048
_STATUSES = ("any", "passing", "warning", "critical", "maintenance")
_OPTIONS = ("ns", "partition", "peer", "sameness-group")

_TAGGED = r"(?:(?P<tag>[\w=:.-]+)\.)?(?P<name>[\w-]+)"
_IN_CONSUL = r"(?:\?(?P<options>[\w=&-]+))?(?:@(?P<dc>[\w.-]+))?"
_NEAR = r"(?:~(?P<near>[\w.-]+))?"
_REGION = r"(?:@(?P<region>[\w.-]+))?"
_IN_NOMAD = r"(?:@(?P<namespace>[\w-]+|\*)(?:\.(?P<region>[\w-]+))?)?"
_KEY = rf"(?P<name>[^@?]+){_IN_CONSUL}", "path@datacenter"
_HEALTH = rf"{_TAGGED}{_IN_CONSUL}{_NEAR}(?:\|(?P<statuses>[\w,]+))?", "tag.name@datacenter~near|status"
_SYNTAX = {
    Kind.KEY: _KEY,
    Kind.TREE: _KEY,
    Kind.SERVICE: _HEALTH,
    Kind.CONNECT: _HEALTH,
    Kind.SERVICES: (_IN_CONSUL, "@datacenter"),
    Kind.NODE: (rf"(?P<name>[\w.-]*){_IN_CONSUL}", "name@datacenter"),
    Kind.NODES: (_IN_CONSUL + _NEAR, "@datacenter~near"),
    Kind.CA_LEAF: (r"(?P<name>[\w.-]+)", "service"),
    Kind.SECRET: (r"(?P<name>[^?#]+)(?:\?(?P<arguments>[!$-~]*))?", "path?version=1"),
    Kind.SECRETS: (r"(?P<name>.+)", "path"),
    Kind.NOMAD_SERVICE: (_TAGGED + _REGION, "tag.name@region"),
    Kind.NOMAD_SERVICES: (_REGION, "@region"),
    Kind.NOMAD_VAR: (rf"(?P<name>[^@]+){_IN_NOMAD}", "path@namespace.region"),
    Kind.NOMAD_VAR_LIST: (rf"(?P<name>[^@]*){_IN_NOMAD}", "prefix@namespace.region"),
}


def parse(kind: Kind, text: str, namespace: str = "") -> ParsedQuery:
    """`namespace` is the task's, for a Nomad query that names none. Raises FunctionError."""
    if len(text) > MAX_LENGTH:
        raise FunctionError(f"a query has at most {MAX_LENGTH} characters")
    pattern, form = _SYNTAX[kind]
    trimmed = kind is Kind.NOMAD_VAR or kind.asks_vault
    match = re.fullmatch(pattern, text.strip().strip("/") if trimmed else text, re.ASCII)
    if match is None:
        raise FunctionError(f"the query is not of the form {form}")
    parts = match.groupdict("")
    parameters = _options(parts.get("options", ""))
    parameters |= {name: parts.get(name, "") for name in ("dc", "near", "region")}
    if kind is Kind.SECRET:  # consul-template reads this one as a URL.
        parts["name"] = unquote(parts["name"], errors="surrogateescape")
        parameters = dict(parse_qsl(parts["arguments"]))
        if not "".join([*parameters, *parameters.values()]).isprintable():
            raise FunctionError("what follows ? cannot hold a control character")
    if kind.asks_nomad:
        parameters["namespace"] = parts.get("namespace") or namespace
    query = Query(kind, _path(kind, parts.get("name", "")), tuple(sorted(p for p in parameters.items() if p[1])))
    statuses = frozenset(filter(None, (parts.get("statuses") or "passing").split(",")))
    if not statuses.issubset(_STATUSES):
        raise FunctionError(f"the status after | must be one or more of {', '.join(_STATUSES)}")
    return ParsedQuery(query, parts.get("tag", ""), statuses)


def _options(text: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for name, _, value in (pair.partition("=") for pair in text.split("&") if pair):
        if name not in _OPTIONS:
            raise FunctionError(f"after ? only {', '.join(_OPTIONS)} are known")
        options.setdefault(name, value)
    return options


def _path(kind: Kind, name: str) -> str:
    """The agents redirect an unclean path. Go's client follows; ours must not, since `..` leads to other endpoints."""
    name = re.sub("/+", "/", name).removeprefix("/")
    if {".", ".."} & set(name.split("/")) or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", name):
        raise FunctionError("a name cannot hold . or .. as a segment, a control character, or bytes that are not UTF-8")
    if not name and kind in {Kind.KEY, Kind.NOMAD_VAR, Kind.SECRET}:
        raise FunctionError("the path is empty")
    return name
