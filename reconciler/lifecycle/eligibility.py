"""Tracks why this node is ineligible. Nomad does not say, so a stored marker follows the node's events.

`LastDrain` alone is not enough: a shutdown drain overwrites an operator's, and a cordon never touches it.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

from reconciler.clients.nomad_drain import DrainNode
from reconciler.state.database import Database
from reconciler.state.documents import Document
from reconciler.sweep.observe.own_client import client_sockets

SHUTDOWN_META = {"message": "the host is going down", "consul-reconciler": "shutdown"}
_EVENTS_KEPT = 10  # By Nomad, for each node.


class IneligibleCause(StrEnum):
    NONE = "none"
    SHUTDOWN = "shutdown_drain"
    DRAIN = "operator_drain"
    CORDON = "marked_ineligible"
    UNSEEN = "unseen"


@dataclass(frozen=True, slots=True)
class EligibilityMarker:
    node_id: str
    cause: IneligibleCause
    index: int  # Of the newest event that `cause` accounts for.
    sockets: frozenset[str]  # The client's, from before any shutdown drain.


def updated_marker(marker: EligibilityMarker | None, node: DrainNode, sockets: frozenset[str]) -> EligibilityMarker:
    index = max((event.create_index for event in node.events), default=0)
    if marker is None or marker.node_id != node.id or marker.index > index:  # A restore lowers the index.
        marker = EligibilityMarker(node.id, IneligibleCause.UNSEEN, index, sockets)
    cause = IneligibleCause.NONE if node.eligible else _why_ineligible(marker, node)
    before_the_drain = marker.sockets if cause is IneligibleCause.SHUTDOWN else sockets or marker.sockets
    return replace(marker, cause=cause, index=index, sockets=before_the_drain)


def can_restore(marker: EligibilityMarker, node: DrainNode, sockets: frozenset[str]) -> bool:
    """Requires a new client process, because a node stays `ready` while its old client exits, and a while after."""
    restarted = bool(sockets) and sockets.isdisjoint(marker.sockets)
    return marker.cause is IneligibleCause.SHUTDOWN and node.status == "ready" and restarted


def _why_ineligible(marker: EligibilityMarker, node: DrainNode) -> IneligibleCause:
    unseen = [event.message for event in node.events if event.create_index > marker.index]
    cause = IneligibleCause.UNSEEN if len(unseen) >= _EVENTS_KEPT else marker.cause
    drains = 0
    for message in unseen:
        if message.startswith("Node marked as eligible"):
            cause, drains = IneligibleCause.NONE, 0
        elif message.startswith("Node marked as ineligible"):
            cause = IneligibleCause.CORDON
        elif message == "Node drain disabled":
            cause = IneligibleCause.DRAIN
        elif message.startswith("Node drain strategy"):
            drains += 1
    if not drains:
        return IneligibleCause.UNSEEN if cause is IneligibleCause.NONE else cause
    if not _by_a_shutdown(node):
        return IneligibleCause.DRAIN
    if cause not in {IneligibleCause.NONE, IneligibleCause.SHUTDOWN}:
        return cause
    # Nomad tells who began the last drain only.
    return IneligibleCause.SHUTDOWN if drains == 1 else IneligibleCause.UNSEEN


def _by_a_shutdown(node: DrainNode) -> bool:
    drain = node.last_drain
    if drain is None:
        return False
    # An operator can give the same message, but not the node's own credential, unless ACLs are off.
    by_the_client = drain.accessor_id in {node.id, f"client:{node.id}", "token:acls-disabled"}
    return drain.meta == SHUTDOWN_META or (by_the_client and drain.meta == {"message": "shutting down"})


class Eligibility:
    """Stores the marker. The daemon and `drain --if-host-stopping` both update it."""

    def __init__(self, database: Database) -> None:
        self._document = Document(database, "eligibility", EligibilityMarker)
        self._own_drain = Document(database, "eligibility/own-drain", bool)

    @property
    def own_drain(self) -> bool:
        """Whether the drain unit began a drain whose outcome the daemon has yet to see."""
        return bool(self._own_drain.load())

    def set_own_drain(self, *, pending: bool) -> None:
        if pending != self.own_drain:
            self._own_drain.save(pending)

    @property
    def node_id(self) -> str | None:
        marker = self._document.load()
        return marker.node_id if marker else None

    def update(self, node: DrainNode) -> EligibilityMarker:
        marker = updated_marker(self._document.load(), node, client_sockets(node))
        self._document.save(marker)
        return marker
