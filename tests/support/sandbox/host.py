"""A host of the tests' sandbox: its agents, its machine and its task processes."""

import contextlib
import re
import signal
from pathlib import Path
from typing import TypeVar

from reconciler.sandbox import processes
from reconciler.sandbox.wait import SandboxError, until
from tests.support.sandbox.agent import AgentProcess
from tests.support.sandbox.consul import ConsulProcess
from tests.support.sandbox.machine import Machine
from tests.support.sandbox.nomad import NomadCluster, NomadProcess

T = TypeVar("T")


def present(part: T | None, name: str) -> T:
    if part is None:
        raise SandboxError(f"this sandbox has no {name}")
    return part


class Host:
    """It may lack either agent. With containers, the agents run on a `machine` of their own."""

    def __init__(
        self,
        name: str,
        consul: ConsulProcess | None,
        nomad: NomadProcess | None,
        region: NomadCluster | None,
        machine: Machine | None = None,
    ) -> None:
        self.name = name
        self._consul, self._nomad = consul, nomad
        self.machine = machine
        self._region = region

    @property
    def agents(self) -> list[AgentProcess]:
        return [agent for agent in (self._consul, self._nomad) if agent]

    @property
    def consul(self) -> ConsulProcess:
        return present(self._consul, "Consul")

    @property
    def nomad(self) -> NomadProcess:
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
        for pid in self._pids():
            with contextlib.suppress(OSError):
                if match := re.search(rb"(?:^|\0)NOMAD_ALLOC_ID=([^\0]+)", Path(f"/proc/{pid}/environ").read_bytes()):
                    found.setdefault(match[1].decode(), set()).add(pid)
        return found

    def executors(self, allocation_id: str) -> set[int]:
        """Nomad's executors of an allocation. A Docker task has none."""
        found = set()
        for pid in self._pids():
            with contextlib.suppress(OSError):
                argv = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
                if argv[1:2] == [b"executor"] and allocation_id.encode() in b" ".join(argv):
                    found.add(pid)
        return found

    def _pids(self) -> set[int]:
        return self.machine.pids() if self.machine else processes.marked(self.nomad.folder)

    def kill_tasks(self, allocation_id: str) -> None:
        """Kill an allocation's task processes. A running client may start them again."""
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
