"""Finds the services of which no instance takes traffic, wherever the others run."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from reconciler.clients import consul_health
from reconciler.clients.consul import Consul
from reconciler.model.finding import STILL_OFFERED, Finding, Kind
from reconciler.model.read import Found
from reconciler.model.traffic import Key, key_of
from reconciler.sweep.traffic.allocations import MOST_READS, Allocations

# Every host of a failing service asks about all its instances. So the longer an answer took, the longer it is kept.
_KEPT_FOR_READS = 300
_LONGEST_KEPT = 240.0  # The alert waits five minutes.


class Outages:
    def __init__(self, consul: Consul | None, allocations: Allocations) -> None:
        self._consul, self._allocations = consul, allocations
        self._known: dict[frozenset[Key], tuple[bool, float]] = {}  # With the time until which it is kept.

    async def among(self, findings: Iterable[Finding]) -> frozenset[str]:
        blocked = defaultdict[tuple[Kind, str], list[Finding]](list)
        for finding in (finding for finding in findings if finding.reason not in STILL_OFFERED):
            blocked[finding.kind, finding.service].append(finding)
        before, self._known, down = self._known, {}, set()
        for own in list(blocked.values())[:MOST_READS]:
            key, started = frozenset(map(key_of, own)), time.monotonic()
            is_down, kept_until = before.get(key, (False, started))
            if kept_until <= started:
                is_down = await self._has_no_other(own)
                kept_until = started + min(_KEPT_FOR_READS * (time.monotonic() - started), _LONGEST_KEPT)
            self._known[key] = is_down, kept_until
            down |= {own[0].service} if is_down else set()
        return frozenset(down)

    async def _has_no_other(self, own: Sequence[Finding]) -> bool:
        """Consul may offer an instance that cannot serve."""
        if own[0].kind is Kind.SERVICE and self._consul:
            offered = await consul_health.offered(self._consul, own[0].service)
            return isinstance(offered, Found) and offered.value <= {(finding.node, finding.id) for finding in own}
        records = await self._allocations.records_of(own[0])
        return records is not None and {record.id for record in records} <= {finding.id for finding in own}
