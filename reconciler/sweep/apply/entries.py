"""Removes entries from the agent, and then from the catalog. A host that stops with many empties the catalog first."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from reconciler.clients.consul import TRANSACTION_SIZE
from reconciler.clients.consul_checks import read_checks
from reconciler.clients.consul_transactions import delete_entry, may_exist, transact
from reconciler.clients.http.rate_limits import CONNECTIONS, for_each
from reconciler.host.ports import dial
from reconciler.host.process_table import nomad_commands
from reconciler.model.address import Dial, parse_address
from reconciler.model.entry import Checks, Entry, Layer
from reconciler.model.finding import Reason
from reconciler.model.observation import Observation
from reconciler.model.read import Fault, Found, Unknown
from reconciler.plan.result import Removal
from reconciler.sweep.apply.applier import STILL_THERE, Failures, Remover, unverified

# The longest that removals wait for their checks to be read. Without them they go on all the same.
_CHECKS_WAIT, _CHECKS_WAIT_EACH = 0.5, 0.0002
_HOST_RETURNED = Unknown(Fault.BAD_ANSWER, "its host has returned meanwhile", "the next pass checks it again")
_NO_NODE = Unknown(Fault.BAD_ANSWER, "the catalog does not show the node")
_RESTS_ON_NO_CLIENT = {Reason.HOST_REBOOTED, Reason.TASK_DEAD}
_STARTED = Unknown(Fault.LOCAL, "the Nomad client has started meanwhile", "the next pass checks it again")
_LOOK_LASTS = 0.02  # A client registers the same IDs again 0.15 s after its process starts, at the soonest.
_TO_VERIFY_EACH = 0.0003  # Seconds before a deadline, to verify, journal and log each removal.
# Fewer go from the agent in a second or two. It may log an error for each entry that the catalog has lost before.
_MANY = 500
_OUT_OF_TIME = Unknown(Fault.LOCAL, "the deadline passed before the agent had dropped it", "raise --deadline")


class _ClientGuard:
    """Looks for a Nomad client just before a delete that rests on there being none. Agents have no compare-and-set."""

    def __init__(self, observation: Observation) -> None:
        self._memory, self._table = observation.memory, observation.host.processes
        self._looked_at = -math.inf
        self.one_at_a_time = asyncio.Lock()

    async def objection(self) -> Unknown | None:
        if not isinstance(table := self._table, Found):  # The `startup` hook, where processes are hidden.
            address = parse_address(self._memory.client_address)
            return None if address and (await dial([address]))[address] is Dial.REFUSED else _STARTED
        if time.monotonic() - self._looked_at < _LOOK_LASTS:
            return None
        if isinstance(running := nomad_commands(table.value.settled), Unknown):
            return running
        new = running.value - {agent.command for agent in table.value.agents.values()}
        of_client = self._memory.client_commands
        if new & of_client if of_client else new:
            return _STARTED
        self._looked_at = time.monotonic()
        return None


@dataclass
class EntryRemover(Remover):
    known_checks: Checks | None = None  # If they were read already.
    _on_agent: dict[str, Unknown] = field(default_factory=dict, init=False)  # Why the agent may still hold each.
    _unverified: list[Removal] = field(default_factory=list, init=False)
    _stop_at: float = field(default=math.inf, init=False)

    async def checks(self, removals: Sequence[Removal]) -> Checks:
        if self.known_checks is not None:
            return self.known_checks
        seconds = _CHECKS_WAIT + _CHECKS_WAIT_EACH * len(removals)
        return await read_checks(self.consul, [removal.entry for removal in removals], seconds)

    async def delete(self, removals: Sequence[Removal]) -> Failures:
        held = [removal for removal in removals if Layer.AGENT in removal.entry.layers]
        await self._out_of_traffic([removal for removal in held if removal.finding.reason is Reason.HOST_STOPPING])
        self._stop_at = self.consul.transport.deadline - _TO_VERIFY_EACH * len(removals)
        for wave in _sidecars_first(held):
            answers = await self.each("Deregistering entries", wave, self._deregister)
            self._on_agent |= {key: failure for key, failure in answers.items() if failure}
        # A catalog delete is undone while the agent holds the entry.
        left = [removal for removal in removals if removal.entry.key not in self._on_agent]
        if held:  # The agent has told the catalog itself, unless its token for the service is gone.
            present = await self._in_catalog([removal.entry for removal in left])
            left = [removal for removal in left if removal.entry.key in present]
        self._unverified, refused = left, dict(self._on_agent)
        for wave in _sidecars_first([removal for removal in left if Layer.CATALOG in removal.entry.layers]):
            refused |= await self._delete_from_catalog(wave)
        return refused

    async def still_there(self, removals: Sequence[Removal]) -> Failures:
        return self._on_agent | await self._in_catalog([removal.entry for removal in self._unverified])

    @cached_property
    def _guard(self) -> _ClientGuard:
        return _ClientGuard(self.observation)

    async def _out_of_traffic(self, removals: list[Removal]) -> None:
        """The agent deletes one entry at a time, each with a write to the catalog and a walk through all the others.

        Transactions take thousands out in a second, and spare it those writes. What they miss, the agent deletes.
        """
        listed = [removal for removal in removals if Layer.CATALOG in removal.entry.layers]
        if len(listed) > _MANY:
            for wave in _sidecars_first(listed):
                await self._delete_from_catalog(wave)

    async def _deregister(self, removal: Removal) -> Unknown | None:
        if time.monotonic() > self._stop_at:
            return _OUT_OF_TIME
        if removal.finding.reason in _RESTS_ON_NO_CLIENT:
            async with self._guard.one_at_a_time:
                return await self._guard.objection() or await self.consul.deregister(removal)
        return await self.consul.deregister(removal)

    async def _delete_from_catalog(self, removals: list[Removal]) -> dict[str, Unknown]:
        size = TRANSACTION_SIZE - bool(self.held_lock)
        batches = {at: removals[at : at + size] for at in range(0, len(removals), size)}
        answers = await self.progress.for_each("Sending transactions", batches, lambda at: self._send(batches[at]))
        refused: dict[str, Unknown] = {}
        for at, answer in answers.items():
            refused |= {r.entry.key: answer for r in batches[at]} if isinstance(answer, Unknown) else answer
        return refused

    async def _send(self, removals: list[Removal]) -> dict[str, Unknown]:
        """One refused operation rolls all back, so the others are sent again without it."""
        failures: dict[str, Unknown] = {}
        while True:
            failures |= await self._on_returned_hosts([r for r in removals if r.entry.key not in failures])
            left = [removal for removal in removals if removal.entry.key not in failures]
            refused = await transact(self.consul, list(map(delete_entry, left)), self.held_lock) if left else {}
            if isinstance(refused, Unknown):
                return failures | {removal.entry.key: refused for removal in left}
            if not refused:
                return failures
            failures |= {left[at].entry.key: refusal for at, refusal in refused.items()}

    async def _on_returned_hosts(self, removals: Sequence[Removal]) -> dict[str, Unknown]:
        """A transaction cannot test a check, so each dead host is looked up again just before one is sent."""
        dead = [removal.entry for removal in removals if removal.finding.reason is Reason.HOST_DEAD]
        reads = await for_each({entry.node for entry in dead}, self.consul.serf_health)
        return {
            entry.key: read if isinstance(read, Unknown) else _HOST_RETURNED
            for entry in dead
            if isinstance(read := reads[entry.node], Unknown) or read.value not in {"critical", ""}
        }

    async def _in_catalog(self, entries: list[Entry]) -> dict[str, Unknown]:
        if len({entry.node for entry in entries}) > CONNECTIONS:
            entries = await self._not_confirmed_gone(entries)
        catalog = await self.progress.for_each("Verifying nodes", {entry.node for entry in entries}, self._ids_on)
        present = {}
        for entry in entries:
            if isinstance(ids := catalog[entry.node], Unknown):
                present[entry.key] = unverified(ids)
            elif entry.id in ids:
                present[entry.key] = STILL_THERE
        return present

    async def _ids_on(self, node: str) -> set[str] | Unknown:
        if isinstance(read := await self.consul.catalog_node(node), Found):
            return set(read.value.services)
        return read if isinstance(read, Unknown) else _NO_NODE

    async def _not_confirmed_gone(self, entries: list[Entry]) -> list[Entry]:
        batches = {at: entries[at : at + TRANSACTION_SIZE] for at in range(0, len(entries), TRANSACTION_SIZE)}
        answers = await self.progress.for_each(
            "Verifying transactions", batches, lambda at: may_exist(self.consul, batches[at])
        )
        return [entry for at, left in answers.items() for entry in (batches[at] if isinstance(left, Unknown) else left)]


def _sidecars_first(removals: list[Removal]) -> tuple[list[Removal], list[Removal]]:
    """If the pass is cut short, Nomad can still find a parent, and never a sidecar without one."""
    sidecars = [removal for removal in removals if removal.entry.parent_service is not None]
    return sidecars, [removal for removal in removals if removal.entry.parent_service is None]
