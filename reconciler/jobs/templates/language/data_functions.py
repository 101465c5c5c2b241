"""The template functions that read data. They do no I/O: they look in the cached answers, and record each query.

A query with no answer yet gets a placeholder, so that one run finds as many queries as it can. That run's text is
thrown away.
"""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gotime.go import Time

from reconciler.clients.templates.query import Kind, PrivateQuery, Query
from reconciler.jobs.templates.language import records
from reconciler.jobs.templates.language.go_values import NO_RECORD, GoStruct, NilTypedList, Strings, TypedList
from reconciler.jobs.templates.language.query import FunctionError, parse

MAX_QUERIES = 10_000
_QUOTED = re.compile(r"""(?<!\w)(?:'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)")""")  # As `repr` writes a string.


@dataclass
class TemplateInputs:
    """The data that one run of a template can read, and the queries that it has made."""

    answers: Mapping[Query, Any] = field(default_factory=dict)  # The agent's JSON; None for what does not exist.
    environment: Mapping[str, str] = field(default_factory=dict)
    namespace: str = ""
    now: int = field(default_factory=time.time_ns)
    used: dict[Query, None] = field(default_factory=dict)
    scratch: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # The template's text.
    read_secret: bool = False
    listed: set[str] = field(default_factory=set)  # The names that `secrets` gave.

    def may_be_secret(self, name: str) -> bool:
        """Once a secret is read, any name may be made from it, unless each of its words is known from elsewhere."""
        if not self.read_secret:
            return False
        known = [self.source, self.namespace, *self.environment.values(), *self.listed]
        return not all(any(word in text for text in known) for word in re.split("[/._-]", name))

    def without_secrets(self, message: str) -> str:
        return _QUOTED.sub(lambda name: "[redacted]" if self.may_be_secret(name[0][1:-1]) else name[0], message)


class DataFunctions:
    def __init__(self) -> None:
        self.inputs = TemplateInputs()

    def functions(self) -> dict[str, Callable[..., object]]:
        return {
            "env": self.env,
            "envOrDefault": self.env_or_default,
            "mustEnv": self.must_env,
            "timestamp": self.timestamp,
            "file": self.file,
            "key": self.key,
            "keyExists": self.key_exists,
            "keyOrDefault": self.key_or_default,
            "ls": self._pairs(_at_the_top, required=False),
            "safeLs": self._pairs(_at_the_top, required=True),
            "tree": self._pairs(_not_a_folder, required=False),
            "safeTree": self._pairs(_not_a_folder, required=True),
            "service": self._instances(Kind.SERVICE),
            "connect": self._instances(Kind.CONNECT),
            "services": self.services,
            "node": self.node,
            "nodes": self.nodes,
            "datacenters": self.datacenters,
            "caRoots": self.ca_roots,
            "caLeaf": self.ca_leaf,
            "secret": self.secret,
            "secrets": self.secrets,
            "nomadService": self.nomad_service,
            "nomadServices": self.nomad_services,
            "nomadVar": self.nomad_var,
            "nomadVarExists": self.nomad_var_exists,
            "nomadVarList": self._variables(required=False),
            "nomadVarListSafe": self._variables(required=True),
        }

    def env(self, name: str) -> str:
        return self.env_or_default(name, "")

    def env_or_default(self, name: str, default: str) -> str:
        try:
            return self.inputs.environment.get(name, default)
        except FunctionError:
            if self.inputs.may_be_secret(name):
                raise FunctionError("the variable [redacted] is not known") from None
            raise

    def must_env(self, name: str) -> str:
        if not self.env(name):
            shown = "[redacted]" if self.inputs.may_be_secret(name) else name
            raise FunctionError(f"the variable {shown} is empty; set it in the task's env block")
        return self.env(name)

    def timestamp(self, layout: str = "2006-01-02T15:04:05Z07:00") -> str:
        now = Time.from_unix(0, self.inputs.now).utc()
        return str(now.unix()) if layout == "unix" else now.format(layout)

    def file(self, path: str) -> str:
        if path and not path.strip().startswith("/"):
            raise FunctionError("the path must be absolute")
        return str(self._answer(Query(Kind.FILE, path.strip())) or "") if path else ""

    def key(self, path: str) -> str:
        pair = path and self._existing(self._query(Kind.KEY, path), "keyOrDefault")
        return records.value_of(pair) if pair else ""

    def key_exists(self, path: str) -> bool:
        return bool(path and self._answer(self._query(Kind.KEY, path)))

    def key_or_default(self, path: str, default: str) -> str:
        pair = path and self._answer(self._query(Kind.KEY, path))
        return (records.value_of(pair) if pair else "") or default

    def services(self, *words: str) -> Sequence[object]:
        found = self._answer(self._query(Kind.SERVICES, "".join(words))) or {}
        return TypedList(records.service_summary(name, found[name]) for name in sorted(found)) or NilTypedList()

    def node(self, *words: str) -> GoStruct | None:
        query = self._query(Kind.NODE, "".join(words))
        raw = self._answer(query)
        return records.catalog_node(raw) if query in self.inputs.answers else None

    def nodes(self, *words: str) -> list[GoStruct]:
        query = self._query(Kind.NODES, "".join(words))
        return _ordered(query, [records.node(raw) for raw in self._answer(query) or []], "Node", "Address")

    def datacenters(self, only_reachable: bool = False) -> list[str]:
        kind = Kind.REACHABLE_DATACENTERS if only_reachable else Kind.DATACENTERS
        return Strings(sorted(self._answer(Query(kind)) or []))

    def ca_roots(self, *_: str) -> list[GoStruct]:
        return TypedList(map(records.ca_root, (self._answer(Query(Kind.CA_ROOTS)) or {}).get("Roots") or []))

    def ca_leaf(self, service: str = "", *_: str) -> GoStruct | None:
        raw = service and self._answer(self._query(Kind.CA_LEAF, service))
        return records.ca_leaf(raw) if raw else None

    def secret(self, *words: str) -> GoStruct | None:
        if len(words) > 1:
            raise FunctionError("more than a path makes a write to Vault, which is not supported; leave it to Nomad")
        raw = words and self._existing(self._query(Kind.SECRET, words[0]), "secrets to see whether it does")
        return records.secret(raw) if raw else None

    def secrets(self, path: str) -> list[str]:
        names = list(self._answer(self._query(Kind.SECRETS, path)) or []) if path else []
        self.inputs.listed.update(names)
        return Strings(names)

    def nomad_service(self, *arguments: object) -> list[GoStruct]:
        match arguments:
            case [str(text)]:
                choice: tuple[tuple[str, str], ...] = ()
            case [int(count), str(key), str(text)]:
                choice = (("choose", f"{count}|{key}"),)
            case _:
                raise FunctionError("it takes a query, or a count, a key and a query")
        query, tag, _ = parse(Kind.NOMAD_SERVICE, text, self.inputs.namespace)
        found = self._answer(query._replace(parameters=choice + query.parameters)) or []
        return TypedList(records.nomad_service(raw) for raw in found if not tag or tag in (raw.get("Tags") or ()))

    def nomad_services(self, *words: str) -> list[GoStruct]:
        namespaces = self._answer(self._query(Kind.NOMAD_SERVICES, "".join(words)))
        found = sorted(namespaces[0]["Services"] if namespaces else [], key=lambda raw: raw["ServiceName"])
        return TypedList(records.service_summary(raw["ServiceName"], raw.get("Tags")) for raw in found)

    def nomad_var(self, path: str) -> object:
        if not path:
            return NO_RECORD
        return records.variable_items(self._existing(self._query(Kind.NOMAD_VAR, path), "nomadVarExists") or {})

    def nomad_var_exists(self, path: str) -> bool:
        return bool(path and self._answer(self._query(Kind.NOMAD_VAR, path)))

    def _pairs(self, wanted: Callable[[str], bool], *, required: bool) -> Callable[..., object]:
        def pairs(prefix: str) -> list[GoStruct]:
            if not prefix:
                return TypedList()
            query = self._query(Kind.TREE, prefix)
            found = (records.key_pair(raw, query.name) for raw in self._answer(query) or [])
            return self._not_empty(query, [pair for pair in found if wanted(pair.fields["Key"])], required)

        return pairs

    def _variables(self, *, required: bool) -> Callable[..., object]:
        def variables(prefix: str = "") -> list[GoStruct]:
            query = self._query(Kind.NOMAD_VAR_LIST, prefix)
            return self._not_empty(query, [records.variable_metadata(r) for r in self._answer(query) or []], required)

        return variables

    def _instances(self, kind: Kind) -> Callable[..., object]:
        def instances(*words: str) -> list[GoStruct]:
            if not words or not words[0]:
                return TypedList()
            query, tag, statuses = parse(kind, "|".join(words))
            selected = [
                instance
                for instance in map(records.health_service, self._answer(query) or [])
                if statuses & {"any", instance.fields["Status"]}
                # Consul matches tags in any case.
                and (not tag or tag.lower() in map(str.lower, instance.fields["Tags"]))
            ]
            return _ordered(query, selected, "Node", "ID")

        return instances

    def _query(self, kind: Kind, text: str) -> Query:
        return parse(kind, text, self.inputs.namespace).query

    def _answer(self, query: Query) -> Any:
        if query not in self.inputs.used and len(self.inputs.used) >= MAX_QUERIES:
            raise FunctionError(f"a template can ask for at most {MAX_QUERIES} things; read many keys with tree")
        if query not in self.inputs.used:
            self.inputs.used[self._private_if_need_be(query)] = None
        self.inputs.read_secret |= query.kind.is_secret
        return self.inputs.answers.get(query)

    def _private_if_need_be(self, query: Query) -> Query:
        words = [query.name, *(value for _, value in query.parameters)]
        return PrivateQuery(*query) if any(map(self.inputs.may_be_secret, words)) else query

    def _existing(self, query: Query, instead: str) -> Any:
        answer = self._answer(query)
        if answer is None and query in self.inputs.answers:
            raise FunctionError(f"{self._private_if_need_be(query)} does not exist; create it, or use {instead}")
        return answer

    def _not_empty(self, query: Query, found: list[GoStruct], required: bool) -> list[GoStruct]:
        if required and not found and query in self.inputs.answers:
            raise FunctionError(f"there is nothing under {query.name!r} yet")
        return TypedList(found)


def _at_the_top(key: str) -> bool:
    return key != "" and "/" not in key


def _not_a_folder(key: str) -> bool:
    return key != "" and not key.endswith("/")


def _ordered(query: Query, found: list[GoStruct], *fields: str) -> list[GoStruct]:
    if "near" in dict(query.parameters):
        return TypedList(found)
    return TypedList(sorted(found, key=lambda record: [record.fields[name] for name in fields]))
