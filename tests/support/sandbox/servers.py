"""What the tests add to a cluster of either kind: several servers with a leader, and tokens that can be revoked."""

from dataclasses import replace
from functools import cached_property

from reconciler.sandbox.agent import A, AclToken, Cluster
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.wait import until
from tests.support.sandbox.api import Api


class Servers(Cluster[A]):
    """A subclass must have `_raft_address(server)`."""

    _last_leader: A | None = None

    @property
    def reachable(self) -> list[A]:
        """The servers that are neither down nor paused, the last known leader first."""
        awake = [server for server in self.servers if server.running and not server.paused]
        return sorted(awake, key=lambda server: server is not self._last_leader)

    @property
    def api(self) -> Api:
        """The leader's API. Where several servers have a majority, this waits for their election."""
        if len(self.reachable) > max(1, len(self.servers) // 2):
            return self.leader().api
        return (self.reachable or self.servers)[0].api

    def leader(self) -> A:
        """Wait for a server that says it leads."""
        return until(self.current_leader, "a leader")

    def current_leader(self) -> A | None:
        self._last_leader = leader = next(filter(self._leads, self.reachable), None)
        return leader

    def _leads(self, server: A) -> bool:
        try:
            named = replace(server.api, timeout=3).get("/v1/status/leader", stale="")
        except ApiError:
            return False
        return bool(named == self._raft_address(server))

    @cached_property
    def reconciler_token(self) -> str | None:
        return self.create_token(self.reconciler_policy).secret if self.management_token else None

    def revoke(self, token: AclToken) -> None:
        self.api.delete(f"/v1/acl/token/{token.accessor}")
