"""Follows this node, and makes it eligible when its client is back from a shutdown drain."""

import asyncio
import logging
import time

from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_drain import DrainNode, make_eligible
from reconciler.daemon.context import DaemonContext
from reconciler.host.waiting import happens
from reconciler.lifecycle.eligibility import Eligibility, IneligibleCause, can_restore
from reconciler.model.back_off import BackOff
from reconciler.model.read import Fault, Found, FoundOrUnknown, Read, Unknown
from reconciler.sweep.observe.own_client import OwnClient, client_sockets

log = logging.getLogger(__name__)

_SOCKET_POLL = 0.25
_NODE_IS_DOWN = Unknown(Fault.UNREACHABLE, "the node is down")
_WHY_IT_STAYS_INELIGIBLE = {
    IneligibleCause.DRAIN: "an operator drained it, or changed or cancelled its drain",
    IneligibleCause.CORDON: "it was marked ineligible",
    IneligibleCause.UNSEEN: "it was not seen to be eligible right before a shutdown drain",
}


async def serve(context: DaemonContext) -> None:
    if context.agents.nomad:
        await _Restorer(context, context.agents.nomad).run()


class _Restorer:
    def __init__(self, context: DaemonContext, nomad: Nomad) -> None:
        self._context, self._nomad = context, nomad
        self._eligibility = Eligibility(context.database)
        self._own_client = OwnClient(context.agents.consul, nomad)
        self._wake = asyncio.Event()
        self._search_at = time.monotonic() + context.settings.interval
        self._last_logged: tuple[str, str] | None = None

    async def run(self) -> None:
        retry = BackOff(0.5, 5.0)
        while self._context.settings.restore_eligibility or self._eligibility.own_drain:
            self._wake.clear()
            checked = await self._check()
            # The pass reports outages.
            lasting = isinstance(checked, Unknown) and checked.fault is not Fault.UNREACHABLE
            causes = (f"eligibility cannot be restored: {checked}",) if lasting else ()
            self._context.status.part_problems["eligibility"] = causes
            if lasting:
                self._log_once(logging.WARNING, "eligibility cannot be restored", str(checked))
            if isinstance(checked, Found):
                retry.reset()
            await happens(self._wake, checked.value if isinstance(checked, Found) else retry.next())
        self._context.watches.follow(self._wake.set, [])

    async def _check(self) -> FoundOrUnknown[float]:
        """Returns the seconds until the next check, unless the node changes sooner."""
        read = await self._node()
        if isinstance(read, Unknown):
            return read
        node, interval = read.value, self._context.settings.interval
        marker, sockets = self._eligibility.update(node), client_sockets(node)
        if marker.cause is not IneligibleCause.SHUTDOWN:
            self._eligibility.set_own_drain(pending=False)
        if marker.cause is IneligibleCause.NONE:
            if self._context.settings.restore_eligibility:
                self._log_once(logging.INFO, "following this node", "it is eligible")
        elif marker.cause is not IneligibleCause.SHUTDOWN:
            self._log_once(logging.INFO, "node stays ineligible", _WHY_IT_STAYS_INELIGIBLE[marker.cause])
        elif not can_restore(marker, node, sockets):
            self._log_once(logging.INFO, "node is ineligible until its client is back", "a shutdown drain")
        elif self._context.settings.dry_run:
            self._log_once(logging.INFO, "node would be made eligible", "a shutdown drain, but dry_run is set")
        elif failure := await make_eligible(self._nomad, node):
            return failure
        else:
            log.info("node made eligible", extra={"node": node.id, "cause": "back from a shutdown drain"})
            return Found(0)
        # A client registers a moment before it listens, and no watch tells of that.
        return Found(_SOCKET_POLL if node.status == "ready" and not sockets else interval)

    async def _node(self) -> FoundOrUnknown[DrainNode]:
        """Tries the marker's node first, which needs no Consul. That node stays down if the client was reinstalled."""
        known = self._eligibility.node_id
        read = await self._follow(known) if known else None
        if isinstance(read, Unknown) or (isinstance(read, Found) and read.value.status != "down"):
            return read
        # A search scans every node on the leader, and a fleet that boots has many whose clients are yet to start.
        if isinstance(read, Found) and not client_sockets(read.value) and time.monotonic() < self._search_at:
            self._eligibility.update(read.value)
            return _NODE_IS_DOWN
        self._search_at = time.monotonic() + self._context.settings.interval
        found = await self._own_client.running()
        if isinstance(found, Found):
            read = await self._follow(found.value.id)
        elif isinstance(read, Found):
            self._eligibility.update(read.value)
            return _NODE_IS_DOWN
        else:
            return found
        return read if isinstance(read, Found | Unknown) else Unknown(Fault.UNREACHABLE, "the node was just purged")

    async def _follow(self, node_id: str) -> Read[DrainNode]:
        self._context.watches.follow(self._wake.set, [self._nomad.node_topic(node_id)])
        return await self._nomad.node_as(node_id, DrainNode)

    def _log_once(self, level: int, message: str, cause: str) -> None:
        if (message, cause) != self._last_logged:
            self._last_logged = (message, cause)
            log.log(level, message, extra={"node": self._eligibility.node_id, "cause": cause})
