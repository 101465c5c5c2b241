"""The sandbox: a Consul datacenter, a Nomad region, and the hosts that run both."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from reconciler.sandbox import processes
from reconciler.sandbox.agent import Agent, Json, Site, merged
from reconciler.sandbox.api import ApiError, Tls
from reconciler.sandbox.binaries import NOMAD_VERSION
from reconciler.sandbox.consul import NOMAD_POLICY, ConsulAgent, ConsulCluster
from reconciler.sandbox.nomad import NomadAgent, NomadCluster
from reconciler.sandbox.ports import Ports
from reconciler.sandbox.wait import SandboxError, until

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Layout:
    hosts: int = 1
    consul: bool = True
    nomad: bool = True
    consul_acls: bool = True
    nomad_acls: bool = True
    nomad_version: str = NOMAD_VERSION
    # A silent client is down about 4 seconds plus this later. A short one also hits busy clients.
    heartbeat: str = "60s"
    # The first host's Nomad agent is the server too.
    combined: bool = False
    # Consul's server is a node of its own, not the first host's agent.
    separate_consul_server: bool = False
    # Clients reach Nomad's server through a relay, so that they can be cut off.
    relay: bool = False
    consul_socket: bool = False
    tls: Tls | None = None
    # Laid over the configuration of every Consul agent, every Nomad client, and Nomad's server.
    consul_config: Json | None = None
    client_config: Json | None = None
    server_config: Json | None = None


def _present(part: T | None, name: str) -> T:
    if part is None:
        raise SandboxError(f"this sandbox has no {name}")
    return part


class Host:
    """A machine with a Consul agent and a Nomad client."""

    def __init__(
        self, name: str, consul: ConsulAgent | None, nomad: NomadAgent | None, region: NomadCluster | None
    ) -> None:
        self.name = name
        self._consul, self._nomad, self._region = consul, nomad, region
        self.agents: list[Agent] = [agent for agent in (consul, nomad) if agent]

    @property
    def consul(self) -> ConsulAgent:
        return _present(self._consul, "Consul")

    @property
    def nomad(self) -> NomadAgent:
        return _present(self._nomad, "Nomad")

    @property
    def region(self) -> NomadCluster:
        return _present(self._region, "Nomad")

    def power_cut(self) -> None:
        processes.cut_power(*(agent.folder for agent in self.agents))
        for agent in self.agents:
            agent.kill()

    def start(self) -> None:
        for agent in self.agents:
            agent.start()


class Sandbox:
    """Creating one configures its agents; `start` or `with` runs them. Nothing of it outlives this process."""

    def __init__(self, layout: Layout | None = None) -> None:
        self.layout = layout = layout or Layout()
        self.folder = Path(tempfile.mkdtemp(prefix="sandbox-")).resolve()
        self._janitor = processes.Janitor(self.folder)
        self.ports = Ports()
        self._site = Site(self.folder, self.ports, layout.tls)
        self.hosts: list[Host] = []
        self.regions: list[NomadCluster] = []
        self._consul: ConsulCluster | None = None
        try:
            self._configure()
        except BaseException:
            self.close()
            raise

    def _configure(self) -> None:
        layout = self.layout
        if layout.consul:
            self._consul = ConsulCluster(
                self._site, acls=layout.consul_acls, unix_socket=layout.consul_socket, config=layout.consul_config
            )
            self._consul.add_agent("server" if layout.separate_consul_server or not layout.hosts else "host1")
        if layout.nomad:
            self._add_region("nomad", combined=layout.combined)
        for _ in range(layout.hosts):
            self.add_host(start=False)

    def _add_region(self, name: str, *, combined: bool = False) -> NomadCluster:
        layout = self.layout
        region = NomadCluster(self._site, name, version=layout.nomad_version, acls=layout.nomad_acls)
        self.regions.append(region)
        region.add_server(
            "host1" if combined else "server",
            self._consul.server if self._consul else None,
            merged({}, layout.server_config, layout.client_config if combined else None),
            heartbeat=layout.heartbeat,
            relay=layout.relay,
            client=combined,
        )
        return region

    @property
    def consul(self) -> ConsulCluster:
        return _present(self._consul, "Consul")

    @property
    def nomad(self) -> NomadCluster:
        return _present(self.regions[0] if self.regions else None, "Nomad")

    @property
    def host(self) -> Host:
        return self.hosts[0]

    @property
    def agents(self) -> list[Agent]:
        return [*(self._consul.agents if self._consul else ()), *(a for region in self.regions for a in region.agents)]

    def add_host(
        self,
        name: str | None = None,
        *,
        region: NomadCluster | None = None,
        nomad: bool = True,
        consul_config: Json | None = None,
        client_config: Json | None = None,
        start: bool = True,
    ) -> Host:
        name = name or f"host{len(self.hosts) + 1}"
        consul, client = None, None
        if self._consul:
            is_server = self._consul.server.name == name
            consul = self._consul.server if is_server else self._consul.add_agent(name, consul_config)
        if self.regions:
            region = region or self.nomad
        if region and nomad:
            is_server = region.server.config["name"] == name
            config = merged({}, self.layout.client_config, client_config)
            client = region.server if is_server else region.add_client(name, consul, config)
        self.hosts.append(host := Host(name, consul, client, region))
        if start:
            self._start(host.agents)
        return host

    def add_region(self) -> NomadCluster:
        """Start a second Nomad cluster on the same Consul. Give it hosts with `add_host(region=...)`."""
        region = self._add_region(f"nomad{len(self.regions) + 1}")
        self._start([region.server])
        return region

    def start(self) -> Self:
        self._start(self.agents)
        return self

    def _start(self, agents: list[Agent]) -> None:
        consuls = [agent for agent in agents if isinstance(agent, ConsulAgent)]
        nomads = [agent for agent in agents if isinstance(agent, NomadAgent)]
        servers = [agent for agent in nomads if "server" in agent.config]
        _start_together([agent for agent in consuls if agent is self.consul.server])
        for consul in consuls:
            consul.start(wait=False)
        self.give_nomad_tokens()
        _start_together([*servers, *consuls])
        _start_together([agent for agent in nomads if agent not in servers])

    def give_nomad_tokens(self) -> None:
        """Give each Nomad agent that lacks one a Consul token of its own. Consul's server must be up."""
        if self._consul and self._consul.management_token:
            for agent in self.agents:
                if isinstance(agent, NomadAgent) and not agent.consul_token:
                    agent.use_consul_token(self._consul.create_token(NOMAD_POLICY))

    def environment(self, host: Host | None = None) -> dict[str, str]:
        """The official variables that lead to a host's agents, with tokens that may do what a sweep needs."""
        agents = (host or self.host).agents if self.hosts else []
        variables: dict[str, str | None] = {}
        if self._consul:
            consul = next((agent for agent in agents if isinstance(agent, ConsulAgent)), self._consul.server)
            variables |= {"CONSUL_HTTP_ADDR": consul.url, "CONSUL_HTTP_TOKEN": self._consul.reconciler_token}
        if self.regions:
            region = host.region if host else self.nomad
            nomad = next((agent for agent in agents if isinstance(agent, NomadAgent)), region.server)
            variables |= {"NOMAD_ADDR": nomad.url, "NOMAD_TOKEN": region.reconciler_token}
        if tls := self.layout.tls:
            files = {"CACERT": tls.ca_file, "CLIENT_CERT": tls.cert_file, "CLIENT_KEY": tls.key_file}
            variables |= {f"{tool}_{name}": str(path) for tool in ("CONSUL", "NOMAD") for name, path in files.items()}
        return {name: value for name, value in variables.items() if value}

    def entries(self, *allocations: Json) -> set[str]:
        """The IDs of these allocations' entries in the catalog, on any host."""
        prefixes = tuple(f"_nomad-task-{allocation['ID']}-" for allocation in allocations)
        return {entry for host in self.hosts for entry in self.consul.catalog(host.name) if entry.startswith(prefixes)}

    def run_job(self, job: Json, *, region: NomadCluster | None = None) -> list[Json]:
        """Submit a job; return its allocations once they run and the catalog has their services."""
        region = region or self.nomad
        region.submit(job)
        groups = {group["Name"]: group for group in job["TaskGroups"]}
        allocations = region.wait_for(job, "running", sum(group.get("Count", 1) for group in groups.values()))
        if self._consul:
            expected = sum(_lasting_services(groups[allocation["TaskGroup"]]) for allocation in allocations)
            until(lambda: len(self.entries(*allocations)) >= expected, f"{job['ID']}'s services", tolerate=(ApiError,))
        return allocations

    def close(self) -> None:
        self._janitor.finish()
        for agent in self.agents:
            agent.kill()
        for region in self.regions:
            region.close()
        self.ports.close()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()


def _start_together(agents: list[Agent]) -> None:
    for agent in agents:
        agent.start(wait=False)
    for agent in agents:
        agent.wait_ready()


def _lasting_services(group: Json) -> int:
    tasks = [task for task in group["Tasks"] if not task.get("Lifecycle") or task["Lifecycle"].get("Sidecar")]
    services = [service for owner in (group, *tasks) for service in owner.get("Services") or ()]
    return sum(service.get("Provider") != "nomad" for service in services)
