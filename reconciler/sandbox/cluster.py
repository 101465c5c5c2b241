"""The sandbox: a Consul server, a Nomad server, and a host that runs a client of each."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from reconciler.sandbox import processes
from reconciler.sandbox.agent import AgentProcess, Json, SharedResources
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.consul import NOMAD_POLICY, ConsulCluster, ConsulProcess
from reconciler.sandbox.nomad import NomadCluster, NomadProcess
from reconciler.sandbox.ports import Ports
from reconciler.sandbox.wait import until

# Nomad marks a silent client as down after this time plus about 4 seconds.
_HEARTBEAT = "3s"


class Host:
    """A Consul agent and a Nomad client that lose power together."""

    def __init__(self, name: str, consul: ConsulProcess, nomad: NomadProcess) -> None:
        self.name = name
        self._consul, self._nomad = consul, nomad

    @property
    def consul(self) -> ConsulProcess:
        return self._consul

    @property
    def nomad(self) -> NomadProcess:
        return self._nomad

    @property
    def agents(self) -> list[AgentProcess]:
        return [self._consul, self._nomad]

    def power_cut(self) -> None:
        self._kill_processes()
        for agent in self.agents:
            agent.kill()

    def _kill_processes(self) -> None:
        processes.cut_power(*(agent.folder for agent in self.agents))

    def start(self) -> None:
        for agent in self.agents:
            agent.start()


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
        self._start(self.agents)
        return self

    def _start(self, agents: list[AgentProcess]) -> None:
        consuls = [agent for agent in agents if isinstance(agent, ConsulProcess)]
        nomads = [agent for agent in agents if isinstance(agent, NomadProcess)]
        servers = [agent for agent in nomads if "server" in agent.config]
        _start_together([agent for agent in consuls if agent in self.consul.servers])
        for consul in consuls:
            consul.start(wait=False)
        self.give_nomad_tokens()
        _start_together([*servers, *consuls])
        _start_together([agent for agent in nomads if agent not in servers])

    def give_nomad_tokens(self) -> None:
        """Give each Nomad agent that lacks one a Consul token of its own. Consul's server must be up."""
        for agent in self.agents:
            if isinstance(agent, NomadProcess) and not agent.consul_token:
                agent.use_consul_token(self.consul.create_token(NOMAD_POLICY))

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


def _start_together(agents: Sequence[AgentProcess]) -> None:
    for agent in agents:
        agent.start(wait=False)
    for agent in agents:
        agent.wait_ready()
