"""Takes dead nodes out of the catalog and the member list."""

import shlex
from collections.abc import Sequence

from reconciler.clients.consul import NODE_WRITE, OPERATOR_WRITE
from reconciler.clients.consul_transactions import delete_node, transact
from reconciler.model.read import Absent, Found, Unknown
from reconciler.plan.result import Removal
from reconciler.sweep.apply.applier import CHANGED, STILL_THERE, Failures, Remover, unverified


class NodeRemover(Remover):
    _failures: Failures

    async def delete(self, removals: Sequence[Removal]) -> Failures:
        self._failures = await self.each("Pruning nodes", removals, self._prune)
        return self._failures

    async def still_there(self, removals: Sequence[Removal]) -> Failures:
        return await self.each("Verifying nodes", removals, self._listed)

    async def _prune(self, removal: Removal) -> Unknown | None:
        consul, name = self.consul, removal.finding.node
        # Asked first: no pass would see a member again that has left only the catalog.
        rights = await consul.allowed([("node", name, "write"), ("operator", "", "write")])
        if rights != Found([True, True]):
            return rights if isinstance(rights, Unknown) else consul.denied(f"{NODE_WRITE} {OPERATOR_WRITE}")
        # A transaction cannot test that a node has no service.
        node = await consul.catalog_node(name)
        if not isinstance(node, Found) or node.value.services or node.filtered:
            return node if isinstance(node, Unknown) else CHANGED
        if refused := await transact(consul, delete_node(removal), self.held_lock):
            return refused if isinstance(refused, Unknown) else refused[min(refused)]
        if isinstance(member := await consul.force_leave(removal), Unknown):
            cause = f"it has left the catalog, but not the member list: {member.cause}"
            return Unknown(member.fault, cause, "run `consul force-leave -prune` with its name", member.source)
        if isinstance(member, Absent):
            # An agent forgets the failed members when it restarts, and then cannot tell the others to drop one.
            cure = f"if another does, run `consul force-leave -prune {shlex.quote(name)}` there"
            self.notes[removal.finding.key] = f"this agent does not list it as a member; {cure}"
        return None

    async def _listed(self, removal: Removal) -> Unknown | None:
        if failure := self._failures[removal.finding.key]:  # It may be a member still, whatever the catalog says.
            return failure
        read = await self.consul.catalog_node(removal.finding.node)
        if isinstance(read, Unknown):
            return unverified(read)
        return STILL_THERE if isinstance(read, Found) else None
