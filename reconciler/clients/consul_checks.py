"""Reads the checks of entries that are about to go, for the journal. No removal depends on the answer."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from reconciler.clients.api import segment
from reconciler.clients.consul import FROM_THE_LEADER, NODE_READ, SERVICE_READ, Consul
from reconciler.clients.http.rate_limits import for_each
from reconciler.model.entry import Checks, Entry, HealthCheck, Layer
from reconciler.model.read import Found, FoundOrUnknown
from reconciler.model.traffic import READINESS_CHECK

_OF_SERVICES = {**FROM_THE_LEADER, "filter": 'ServiceID != ""'}
_MAX_NODES = 200  # Beyond this, one list of every check is quicker than a list for each node.


class _Check(HealthCheck):
    definition: dict[str, Any] | None = None


async def read_checks(consul: Consul, entries: Sequence[Entry], seconds: float | None = None) -> Checks:
    """Returns the checks by entry key. An entry whose checks were not read within `seconds` is left out."""
    checks: Checks = {}
    held: list[Entry] = []
    by_node: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        (held if Layer.AGENT in entry.layers else by_node[entry.node]).append(entry)

    async def from_agent() -> None:
        read = await consul.get("/v1/agent/checks", dict[str, _Check], needs=SERVICE_READ)
        if not isinstance(read, Found):
            return
        found = _by_entry(held, Found(list(read.value.values()), filtered=read.filtered))
        checks.update({key: listed for key, listed in found.items() if listed})
        # An entry that someone else has just deregistered has no checks either.
        if not all(found.values()) and isinstance(still := await consul.agent_services(), Found):
            checks.update({e.key: found[e.key] for e in held if e.key in found and e.id in still.value})

    async def from_catalog(path: str, wanted: list[Entry]) -> FoundOrUnknown[list[_Check]]:
        read = await consul.get(path, list[_Check], needs=NODE_READ, query=_OF_SERVICES)
        checks.update(_by_entry(wanted, read) if isinstance(read, Found) else {})
        return read

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as reads:
            if held:
                reads.create_task(from_agent())
            if len(by_node) > _MAX_NODES:
                await from_catalog("/v1/health/state/any", [entry for some in by_node.values() for entry in some])
            elif by_node:
                await for_each(by_node, lambda node: from_catalog(f"/v1/health/node/{segment(node)}", by_node[node]))
    # `restore` would put a readiness check back as one that stays critical.
    return {key: [c for c in listed if not c["CheckID"].startswith(READINESS_CHECK)] for key, listed in checks.items()}


def _by_entry(entries: Sequence[Entry], read: Found[list[_Check]]) -> Checks:
    found: Checks = {entry.key: [] for entry in entries}
    for check in read.value:
        if (listed := found.get(f"{check.node}/{check.service_id}")) is not None:
            listed.append(msgspec.to_builtins(check))
    # ACLs hide all of a service's checks or none, so a filtered list casts doubt only on an entry that shows none.
    return {key: listed for key, listed in found.items() if listed or not read.filtered}
