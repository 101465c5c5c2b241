"""The sandbox: a Consul server, a Nomad server, and a host that runs a client of each."""

import tempfile
from pathlib import Path
from typing import NamedTuple, Self

from reconciler.sandbox import processes
from reconciler.sandbox.agent import AgentProcess, Json, SharedResources
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.consul import NOMAD_POLICY, ConsulCluster, ConsulProcess
from reconciler.sandbox.nomad import NomadCluster, NomadProcess
from reconciler.sandbox.ports import Ports
from reconciler.sandbox.wait import until

# Nomad marks a silent client as down after this time plus about 4 seconds.
_HEARTBEAT = "3s"


class Host(NamedTuple):
    """A Consul agent and a Nomad client that lose power together."""

    name: str
    consul: ConsulProcess
    nomad: NomadProcess

    def power_cut(self) -> None:
        processes.cut_power(self.consul.folder, self.nomad.folder)
        self.consul.kill()
        self.nomad.kill()

    def start(self) -> None:
        self.consul.start()
        self.nomad.start()


class Sandbox:
    """Creating one configures its agents; `start` or `with` runs them. They all end when this process ends."""

    cleanup_script = Path(processes.__file__)

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="sandbox-")).resolve()
        self._cleanup = processes.CleanupProcess(self.cleanup_script, self.folder)
        self.ports = Ports()
        self.hosts: list[Host] = []
        self._clusters: list[ConsulCluster | NomadCluster] = []
        try:
            self._configure()
        except BaseException:
            self.close()
            raise

    def _configure(self) -> None:
        shared = SharedResources(self.folder, self.ports)
        self.consul, self.nomad = ConsulCluster(shared), NomadCluster(shared)
        self._clusters += [self.consul, self.nomad]
        self.consul.add_server("server")
        self.nomad.add_server("server", self.consul.server, heartbeat=_HEARTBEAT)
        consul = self.consul.add_agent("host1")
        self.hosts.append(Host("host1", consul, self.nomad.add_client("host1", consul)))

    @property
    def host(self) -> Host:
        return self.hosts[0]

    @property
    def agents(self) -> list[AgentProcess]:
        return [agent for cluster in self._clusters for agent in cluster.agents]

    def start(self) -> Self:
        self.consul.server.start()
        self.host.consul.start(wait=False)
        for agent in self.nomad.agents:
            agent.config["consul"]["token"] = self.consul.create_token(NOMAD_POLICY).secret
        self.nomad.server.start()
        self.host.start()
        return self

    def entries(self, *allocations: Json) -> set[str]:
        """The IDs of these allocations' entries in the catalog, on any host."""
        prefixes = tuple(f"_nomad-task-{allocation['ID']}-" for allocation in allocations)
        return {entry for host in self.hosts for entry in self.consul.catalog(host.name) if entry.startswith(prefixes)}

    def wait_for_entries(self, allocations: list[Json], count: int) -> None:
        until(lambda: len(self.entries(*allocations)) >= count, f"{count} catalog entries", tolerate=(ApiError,))

    def close(self) -> None:
        self._cleanup.finish()
        for agent in self.agents:
            agent.kill()
        self.ports.close()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()
