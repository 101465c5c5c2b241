"""Sends each query to its agent, and chooses the few topics to watch for any number of queries.

An answer is the agent's JSON, None for what does not exist, or Unknown.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import quote

from pydantic import Field

from reconciler.clients.api import Api, quoted
from reconciler.clients.consul import NO_NODE, NODE_READ, SERVICE_READ, TRANSACTION_SIZE, Consul, rule
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.http.transport import Response
from reconciler.clients.templates.query import Kind, Parameters, Query
from reconciler.clients.watches import Topic
from reconciler.model.entry import SIDECAR_SUFFIX
from reconciler.model.payload import Payload, Slice
from reconciler.model.read import Absent, Found, Unknown

Answers: TypeAlias = dict[Query, Any]
_Json: TypeAlias = dict[str, Any]

_NODES_GAP = 2.0

_ENDPOINTS: dict[Kind, tuple[str, Any]] = {
    Kind.KEY: ("/v1/kv/", list[_Json]),
    Kind.TREE: ("/v1/kv/", list[_Json]),
    Kind.SERVICE: ("/v1/health/service/", list[_Json]),
    Kind.CONNECT: ("/v1/health/connect/", list[_Json]),
    Kind.SERVICES: ("/v1/catalog/services", _Json),
    Kind.NODE: ("/v1/catalog/node/", _Json | None),
    Kind.NODES: ("/v1/catalog/nodes", list[_Json]),
    Kind.DATACENTERS: ("/v1/catalog/datacenters", list[str]),
    Kind.CA_ROOTS: ("/v1/agent/connect/ca/roots", _Json),
    Kind.CA_LEAF: ("/v1/agent/connect/ca/leaf/", _Json),
    Kind.NOMAD_SERVICE: ("/v1/service/", list[_Json] | None),
    Kind.NOMAD_SERVICES: ("/v1/services", list[_Json] | None),
    Kind.NOMAD_VAR: ("/v1/var/", _Json),
    Kind.NOMAD_VAR_LIST: ("/v1/vars", list[_Json] | None),
}
_TABLES = {
    "keys": {Kind.KEY, Kind.TREE},
    "catalog": {Kind.SERVICE, Kind.CONNECT, Kind.SERVICES, Kind.NODE, Kind.NODES, Kind.DATACENTERS},
    # These two have no watch: they change seldom, and everything is read again twice a minute.
    "datacenters": {Kind.REACHABLE_DATACENTERS},
    "certificates": {Kind.CA_ROOTS, Kind.CA_LEAF},
    "registry": {Kind.NOMAD_SERVICE, Kind.NOMAD_SERVICES},
    "variables": {Kind.NOMAD_VAR, Kind.NOMAD_VAR_LIST},
}
_TABLE_OF = {kind: table for table, kinds in _TABLES.items() for kind in kinds}
CHECKS = "/v1/health/state/any"
_NO_ROWS = (("filter", 'CheckID == ""'),)  # Only the index is wanted.
_DATACENTER_TIMEOUT = 60.0  # Consul must have the time to give up on a datacenter that does not answer.

Table: TypeAlias = tuple[str, Parameters]


class _TransactionResult(Payload):
    kv: _Json = Field(alias="KV")


class _Transaction(Payload):
    results: Slice[_TransactionResult]


def table_of(query: Query) -> Table:
    """Queries on one table, in one datacenter or namespace, are watched and read together."""
    return _TABLE_OF[query.kind], tuple(p for p in query.parameters if p[0] not in {"near", "choose"})


def topics(api: Api, table: Table, queries: Collection[Query]) -> list[Topic]:
    name, where = table
    if name == "keys" and queries:
        folder = os.path.commonprefix([query.name for query in queries]).rpartition("/")[0]  # noqa: RUF071
        return [Topic(api, f"/v1/kv/{quote(folder)}", (("keys", ""), ("separator", "/"), *where))]
    # No list of checks covers a peer's.
    of_peers = [q for q in queries if q.kind in {Kind.SERVICE, Kind.CONNECT} and "peer" in dict(where)]
    own = [Topic(api, _ENDPOINTS[query.kind][0] + quote(query.name), where) for query in of_peers]
    kinds = {query.kind for query in queries if query not in of_peers}
    wanted = {
        Topic(api, "/v1/catalog/services", where): {Kind.SERVICE, Kind.CONNECT, Kind.SERVICES, Kind.NODE},
        Topic(api, CHECKS, (*_NO_ROWS, *where)): {Kind.SERVICE, Kind.CONNECT},
        Topic(api, "/v1/services", where): _TABLES["registry"],
        Topic(api, "/v1/vars", where): _TABLES["variables"],
    }
    nodes = Topic(api, "/v1/catalog/nodes", (("filter", NO_NODE), *where))
    if kinds & {Kind.NODE, Kind.NODES}:
        own.append(nodes)
    elif kinds & {Kind.SERVICE, Kind.CONNECT}:  # An instance's node seldom changes by itself.
        own.append(replace(nodes, gap=_NODES_GAP))
    return own + [topic for topic, users in wanted.items() if kinds & users]


async def read_all(api: Api, queries: Collection[Query], trusted: Mapping[Query, Any]) -> Answers:
    """Reads queries of one table. Assumes that the token still has the rights that gave the `trusted` answers."""
    answers = await _known_keys(api, [q for q in queries if q.kind is Kind.KEY and q in trusted], trusted)
    return answers | await for_each([q for q in queries if q not in answers], lambda q: _read(api, q, trusted))


async def _read(api: Api, query: Query, trusted: Mapping[Query, Any]) -> Any:
    if query.kind is Kind.REACHABLE_DATACENTERS:
        return await _reachable_datacenters(api)
    path, shape = _ENDPOINTS[query.kind]
    name, parameters = query.name, dict(query.parameters)
    if isinstance(api, Consul):
        parameters |= {"leader": ""} | ({"recurse": ""} if query.kind is Kind.TREE else {})
        if query.kind is Kind.NODE and not name:
            agent = await api.agent()
            if isinstance(agent, Unknown):
                return agent
            name = agent.value.config.node_name
    elif query.kind is Kind.NOMAD_VAR_LIST:
        name, parameters["prefix"] = "", name
    needs = _needs(query, name)
    read = await api.find(
        path + quote(name),
        shape,
        needs=needs,
        query=parameters,
        absent=lambda answer: query.kind in {Kind.KEY, Kind.TREE, Kind.NOMAD_VAR} and _has_index(api, answer),
    )
    if isinstance(read, Unknown):
        return read
    if isinstance(read, Found) and read.filtered:
        return api.denied(needs, "may not read all of it")
    value = None if isinstance(read, Absent) else read.value
    if query.kind is Kind.KEY:
        return value[0] if value else None
    if not value and (query not in trusted or trusted[query]):
        return await _why_empty(api, query, name, needs) or value
    return value


async def _reachable_datacenters(api: Api) -> list[str] | Unknown:
    """Leaves a datacenter out only when Consul says that it cannot reach it, and does reach another."""
    path = "/v1/catalog/services"
    known = await api.get("/v1/catalog/datacenters", list[str], needs="")
    if isinstance(known, Unknown):
        return known
    answers = await for_each(
        known.value, lambda name: api.send("GET", path, {"dc": name, "consistent": ""}, timeout=_DATACENTER_TIMEOUT)
    )
    reachable = [name for name, answer in answers.items() if isinstance(answer, Response) and answer.status == 200]
    for name, answer in answers.items():
        if name not in reachable and not (reachable and isinstance(answer, Response) and answer.status == 500):
            return api.failure(answer, path, SERVICE_READ)
    return reachable


async def _why_empty(api: Api, query: Query, name: str, needs: str) -> Unknown | None:
    """Checks whether ACLs emptied a list. Nomad, and Consul before 1.11, give no sign of that in the answer."""
    if isinstance(api, Consul):
        allowed = await api.allowed(_rights(query.kind, name))
        if isinstance(allowed, Unknown):
            return allowed
        return None if all(allowed.value) else api.denied(needs, "may not read it")
    if query.kind is not Kind.NOMAD_VAR_LIST:
        return None
    # Nomad does refuse a single variable, whether or not it exists, and the right to read includes that to list.
    below = f"{query.name.rstrip('/')}/any".lstrip("/")
    where = {key: value for key, value in query.parameters if value != "*"}
    read = await api.find(f"/v1/var/{quote(below)}", _Json, needs=needs, query=where, absent=partial(_has_index, api))
    return read if isinstance(read, Unknown) else None


def _has_index(api: Api, answer: Response) -> bool:
    """An agent's 404 has an index header. A proxy's 404 does not."""
    return f"X-{api.name}-Index" in answer.headers


async def _known_keys(api: Api, queries: list[Query], trusted: Mapping[Query, Any]) -> Answers:
    """Reads 64 keys a request. A transaction hides the keys that are denied, so a key that has just
    disappeared is left out of the result, and the caller reads it by itself."""

    async def read(batch: tuple[Query, ...]) -> Answers:
        # `get` fails the whole transaction on a missing key, and `get-tree` does not.
        body = [{"KV": {"Verb": "get" if trusted[q] else "get-tree", "Key": q.name}} for q in batch]
        answer = await api.send("PUT", "/v1/txn", {"leader": "", **dict(batch[0].parameters)}, body)
        results = api.decode(answer, "/v1/txn", _Transaction, "")
        if isinstance(results, Unknown) or results.filtered:
            return {}
        pairs = {result.kv.get("Key"): result.kv for result in results.value.results}
        return {q: pairs.get(q.name) for q in batch if q.name in pairs or not trusted[q]}

    queries = [query for query in queries if dict(query.parameters).keys() <= {"dc"}]
    batches = [tuple(queries[n : n + TRANSACTION_SIZE]) for n in range(0, len(queries), TRANSACTION_SIZE)]
    found = (await for_each(batches, read)).values()
    return {query: pair for batch in found if isinstance(batch, dict) for query, pair in batch.items()}


def _rights(kind: Kind, name: str) -> list[tuple[str, str, str]]:
    if kind is Kind.TREE:
        return [("key", name and f"{name.rstrip('/')}/", "read")]
    if kind in {Kind.NODE, Kind.NODES}:
        return [("node", name, "read")]
    names = [name, name + SIDECAR_SUFFIX] if kind is Kind.CONNECT else [name]  # Consul checks the sidecar's name.
    return [*(("service", each, "read") for each in names), ("node", "", "read")]


def _needs(query: Query, name: str) -> str:
    namespace = f"namespace {quoted(dict(query.parameters).get('namespace', 'default'))}"
    match query.kind:
        case Kind.KEY:
            return rule("key", name, "read")
        case Kind.TREE:
            return rule("key_prefix", name, "read")
        case Kind.SERVICE:
            return f"{rule('service', name, 'read')} and {NODE_READ}"
        case Kind.CA_LEAF:
            return rule("service", name, "write")
        case Kind.NOMAD_SERVICE | Kind.NOMAD_SERVICES:
            return f'{namespace} {{ capabilities = ["read-job"] }}'
        case Kind.NOMAD_VAR | Kind.NOMAD_VAR_LIST:
            # The rule replaces one for "*", so without read-job it would hide this namespace from the sweep.
            path = f"{query.name}*" if query.kind is Kind.NOMAD_VAR_LIST else query.name
            variables = f'variables {{ path {quoted(path)} {{ capabilities = ["read", "list"] }} }}'
            return f'{namespace} {{ capabilities = ["read-job"] {variables} }}'
    return f"{SERVICE_READ} and {NODE_READ}"
