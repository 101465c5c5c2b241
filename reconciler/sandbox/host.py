"""One host of a sandbox: its agents, its tasks and its power."""

import contextlib
import re
import signal
from pathlib import Path
from typing import TypeVar

from reconciler.sandbox import processes
from reconciler.sandbox.agent import Agent
from reconciler.sandbox.consul import ConsulAgent
from reconciler.sandbox.machine import Machine
from reconciler.sandbox.nomad import NomadAgent, NomadCluster
from reconciler.sandbox.wait import SandboxError, until

T = TypeVar("T")


def present(part: T | None, name: str) -> T:
    if part is None:
        raise SandboxError(f"this sandbox has no {name}")
    return part


class Host:
    """A Consul agent and a Nomad client. With containers they run on a `machine` of their own."""

    def __init__(
        self,
        name: str,
        consul: ConsulAgent | None,
        nomad: NomadAgent | None,
        region: NomadCluster | None,
        machine: Machine | None = None,
    ) -> None:
        self.name = name
        self.machine = machine
        self._consul, self._nomad, self._region = consul, nomad, region
        self.agents: list[Agent] = [agent for agent in (consul, nomad) if agent]

    @property
    def consul(self) -> ConsulAgent:
        return present(self._consul, "Consul")

    @property
    def nomad(self) -> NomadAgent:
        return present(self._nomad, "Nomad")

    @property
    def region(self) -> NomadCluster:
        return present(self._region, "Nomad")

    @property
    def address(self) -> str:
        return self.machine.address if self.machine else self.agents[0].address

    def tasks(self) -> dict[str, set[int]]:
        """The living task processes by allocation ID, found by their environment. PIDs are as seen from outside."""
        found: dict[str, set[int]] = {}
        for pid in self.machine.pids() if self.machine else processes.marked(self.nomad.folder):
            with contextlib.suppress(OSError):
                if match := re.search(rb"(?:^|\0)NOMAD_ALLOC_ID=([^\0]+)", Path(f"/proc/{pid}/environ").read_bytes()):
                    found.setdefault(match[1].decode(), set()).add(pid)
        return found

    def kill_tasks(self, allocation_id: str) -> None:
        """SIGKILL for an allocation's task processes. A client that runs may start them again."""
        pids = self.tasks().get(allocation_id, set())
        processes.send(pids, signal.SIGKILL)
        until(lambda: not pids & self.tasks().get(allocation_id, set()), f"the tasks of {allocation_id} to end")

    def boot(self) -> None:
        """Start the machine and its Docker, but no agent."""
        if self.machine:
            self.machine.boot()

    def power_cut(self) -> None:
        if self.machine:
            self.machine.power_cut()
        else:
            processes.cut_power(*(agent.folder for agent in self.agents))
        for agent in self.agents:
            agent.kill()

    def start(self) -> None:
        self.boot()
        for agent in self.agents:
            agent.start()
