"""Finds, in a few requests, which of many services have changed. Consul's watches say only that one has."""

from collections import defaultdict
from typing import Any, TypeAlias

from reconciler.clients.api import Api
from reconciler.clients.consul import SERVICE_READ, TRANSACTION_SIZE
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.http.transport import Response
from reconciler.clients.templates.query import Query
from reconciler.clients.templates.reads import CHECKS, Answers, Table
from reconciler.model.entry import ConsulService, HealthCheck
from reconciler.model.payload import FastPayload, decoder
from reconciler.model.read import Unknown

_Json: TypeAlias = dict[str, Any]
_CheckVersion: TypeAlias = tuple[str, str, int]  # Its node, its ID and its ModifyIndex.
_Instance: TypeAlias = tuple[Query, str, str, int]  # With its node, its ID and its ModifyIndex.
# With more instances than this to a service, on average, reading every service costs little more than asking.
_MAX_INSTANCES = 16


class _Result(FastPayload):
    service: ConsulService


class _Error(FastPayload):
    op_index: int


class _Transaction(FastPayload):
    results: list[_Result] | None = None
    errors: list[_Error] | None = None


async def with_changed_checks(api: Api, table: Table, services: Answers) -> set[Query]:
    """Returns the services whose checks differ from those in their answers. If in doubt, returns them all."""
    if not services or "peer" in dict(table[1]):
        return set(services)
    names = "|".join(sorted({query.name.lower() for query in services}))
    parameters = {"leader": "", "filter": f'ServiceID == "" or ServiceName matches "(?i)^({names})$"', **dict(table[1])}
    read = await api.get(CHECKS, list[HealthCheck], needs=SERVICE_READ, query=parameters)
    if isinstance(read, Unknown):
        return set(services)
    of_service, of_node = defaultdict[str, set[_CheckVersion]](set), defaultdict[str, set[_CheckVersion]](set)
    for check in read.value:
        owner = of_service[check.service_name.lower()] if check.service_name else of_node[check.node]
        owner.add((check.node, check.check_id, check.modify_index))

    def differs(query: Query, rows: list[_Json]) -> bool:
        checks = (check for row in rows for check in row.get("Checks") or ())
        known = {(check.get("Node"), check.get("CheckID"), check.get("ModifyIndex")) for check in checks}
        return known != of_service[query.name.lower()].union(*(of_node[_node(row)] for row in rows))

    return {query for query, rows in services.items() if differs(query, rows)}


async def with_changed_instances(api: Api, table: Table, services: Answers) -> set[Query]:
    """Returns services of which a known instance has changed or gone, asking about 64 instances a request.

    It misses new instances, and anything when a request fails. So it only says what to read first.
    """
    if dict(table[1]).keys() - {"dc"} or sum(map(len, services.values())) > _MAX_INSTANCES * len(services):
        return set()

    async def ask(batch: tuple[_Instance, ...]) -> set[Query]:
        body = [{"Service": {"Verb": "get", "Node": node, "Service": {"ID": key}}} for _, node, key, _ in batch]
        answer = await api.send("PUT", "/v1/txn", {"leader": "", **dict(table[1])}, body)
        if not isinstance(answer, Response) or answer.status not in {200, 409}:
            return set()
        try:
            transaction: _Transaction = decoder(_Transaction)(answer.body)
        except (ValueError, RecursionError):
            return set()
        if transaction.errors:  # Each names an instance that is gone, and then there are no results.
            gone = {error.op_index for error in transaction.errors}
            return {query for n, (query, *_) in enumerate(batch) if n in gone}
        current = [(result.service.id, result.service.modify_index) for result in transaction.results or ()]
        return {query for query, _, key, version in batch if (key, version) not in current}

    instances = [_instance(query, row) for query, rows in services.items() for row in rows]
    batches = [tuple(instances[n : n + TRANSACTION_SIZE]) for n in range(0, len(instances), TRANSACTION_SIZE)]
    return set().union(*(found for found in (await for_each(batches, ask)).values() if isinstance(found, set)))


def _instance(query: Query, row: _Json) -> _Instance:
    service = row.get("Service") or {}
    return query, _node(row), service.get("ID", ""), service.get("ModifyIndex", 0)


def _node(row: _Json) -> str:
    return str((row.get("Node") or {}).get("Node", ""))
