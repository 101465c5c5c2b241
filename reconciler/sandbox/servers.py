"""Finds the leader among a cluster's servers."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

from reconciler.sandbox.agent import Agent
from reconciler.sandbox.api import Api, ApiError
from reconciler.sandbox.wait import until

A = TypeVar("A", bound=Agent)


class Servers(ABC, Generic[A]):
    def __init__(self) -> None:
        self.agents: list[A] = []
        self.servers: list[A] = []
        self._last_leader: A | None = None

    @abstractmethod
    def _raft_address(self, server: A) -> str: ...

    @property
    def server(self) -> A:
        return self.servers[0]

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
