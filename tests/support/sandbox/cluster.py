"""The tests' sandbox: a Consul datacenter, Nomad regions and hosts, in the layout that a test asks for."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from reconciler.sandbox import binaries, cluster
from reconciler.sandbox.agent import Json
from reconciler.sandbox.binaries import NOMAD_VERSION
from reconciler.sandbox.consul import NOMAD_POLICY
from reconciler.sandbox.wait import SandboxError
from tests.support.sandbox import debian_consul, docker
from tests.support.sandbox.agent import AgentProcess, SharedResources, merged
from tests.support.sandbox.api import Tls
from tests.support.sandbox.consul import ConsulCluster, ConsulProcess
from tests.support.sandbox.host import Host, present
from tests.support.sandbox.machine import Machine, lacking
from tests.support.sandbox.network import Network
from tests.support.sandbox.nomad import NomadCluster, NomadProcess
from tests.support.sandbox.workload_identity import AGENT_POLICY, WorkloadIdentity


@dataclass(frozen=True, kw_only=True)
class Layout:
    hosts: int = 1
    # This many Consul servers and this many Nomad servers. If there are several, none runs on a host.
    servers: int = 1
    # Each host is a machine with Docker, CNI bridges and `exec`, on a network of the sandbox's own. Needs root.
    containers: bool = False
    consul: bool = True
    nomad: bool = True
    consul_acls: bool = True
    nomad_acls: bool = True
    nomad_version: str = NOMAD_VERSION
    # Services, and tasks with a `consul` block, log in to Consul. This takes Debian's Consul, which is newer.
    workload_identity: bool = False
    # Nomad marks a silent client as down after this time plus about 4 seconds. A short time also hits busy clients.
    heartbeat: str = "60s"
    # The first host's Nomad agent is the server too.
    combined: bool = False
    # Consul's server is a node of its own, not the first host's agent.
    separate_consul_server: bool = False
    # Clients reach Nomad's server through a relay, so that they can be cut off.
    relay: bool = False
    consul_socket: bool = False
    tls: Tls | None = None
    # Merged into the configuration of every Consul agent, every Nomad client, and Nomad's server.
    consul_config: Json | None = None
    client_config: Json | None = None
    server_config: Json | None = None

    def __post_init__(self) -> None:
        if self.combined and (self.containers or self.servers > 1):
            raise SandboxError("a combined agent needs a sandbox with one server and no containers")
        if self.containers and self.consul_socket:
            raise SandboxError("a sandbox with containers has no Consul socket")
        if self.workload_identity and not (self.consul and self.consul_acls):
            raise SandboxError("workload identity needs a Consul with ACLs")
        if self.workload_identity and self.tls and self.tls.mutual:
            raise SandboxError("Consul shows no certificate when it fetches Nomad's keys; use TLS that is not mutual")

    def consul_binary(self) -> Path:
        return debian_consul.binary() if self.workload_identity else binaries.fetch("consul", binaries.CONSUL_VERSION)

    def server_names(self, first: str) -> list[str]:
        return [first, *(f"server{number}" for number in range(2, self.servers + 1))]


class Sandbox(cluster.Sandbox):
    cleanup_script = Path(__file__).with_name("cleanup.py")

    def __init__(self, layout: Layout | None = None) -> None:
        self.layout = layout or Layout()
        self.network: Network | None = None
        self.regions: list[NomadCluster] = []
        self._consul: ConsulCluster | None = None
        self._identities: dict[NomadCluster, WorkloadIdentity] = {}
        super().__init__()

    def _configure(self) -> None:
        layout = self.layout
        if layout.containers:
            self._enter_network()
        self.shared = SharedResources(self.folder, self.ports, layout.tls, self.network)
        if layout.consul:
            self._consul = ConsulCluster(
                self.shared,
                layout.consul_binary(),
                acls=layout.consul_acls,
                unix_socket=layout.consul_socket,
                config=layout.consul_config,
            )
            self._clusters.append(self._consul)
            apart = layout.separate_consul_server or layout.containers or layout.servers > 1 or not layout.hosts
            self._consul.add_servers(layout.server_names("server" if apart else "host1"))
        if layout.nomad:
            self._add_region("nomad", combined=layout.combined)
        for _ in range(layout.hosts):
            self.add_host(start=False)

    def _enter_network(self) -> None:
        if missing := lacking():
            raise SandboxError(f"a sandbox with containers needs {' and '.join(missing)}")
        # Download everything first, because the sandbox's network has no way out.
        docker.programs()
        self.layout.consul_binary()
        binaries.fetch("nomad", self.layout.nomad_version)
        self.network = Network()

    def _add_region(self, name: str, *, combined: bool = False) -> NomadCluster:
        layout = self.layout
        region = NomadCluster(self.shared, name, version=layout.nomad_version, acls=layout.nomad_acls)
        self.regions.append(region)
        self._clusters.append(region)
        if layout.workload_identity:
            self._identities[region] = WorkloadIdentity(self.consul, region)
        for index, server in enumerate(layout.server_names("host1" if combined else "server")):
            region.add_server(
                server,
                self._consul.servers[index] if self._consul else None,
                merged(self.identity_config(region), layout.server_config, layout.client_config if combined else None),
                heartbeat=layout.heartbeat,
                relay=layout.relay and not layout.containers,
                client=combined,
            )
        return region

    def identity_config(self, region: NomadCluster) -> Json:
        """What each of the region's agents needs for workload identity, if the sandbox has it."""
        return self._identities[region].agent_config if region in self._identities else {}

    def identity(self, region: NomadCluster | None = None) -> WorkloadIdentity:
        return present(self._identities.get(region or self.nomad), "workload identity")

    @property
    def consul(self) -> ConsulCluster:
        return present(self._consul, "Consul")

    @property
    def nomad(self) -> NomadCluster:
        return present(self.regions[0] if self.regions else None, "Nomad")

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
        machine = Machine(name, self.folder / f"machine-{name}", self.network) if self.network else None
        if self._consul:
            is_server = self._consul.server.name == name
            consul = self._consul.server if is_server else self._consul.add_agent(name, consul_config, machine)
        if self.regions:
            region = region or self.nomad
        if region and nomad:
            is_server = region.server.config["name"] == name
            config = merged(self.identity_config(region), self.layout.client_config, client_config)
            client = region.server if is_server else region.add_client(name, consul, config, machine)
        self.hosts.append(host := Host(name, consul, client, region, machine))
        if start:
            self._start(host.agents)
        return host

    def add_region(self) -> NomadCluster:
        """Start a second Nomad cluster on the same Consul. Give it hosts with `add_host(region=...)`."""
        region = self._add_region(f"nomad{len(self.regions) + 1}")
        self._start([*region.servers])
        return region

    def start(self) -> Self:
        self._start(self.agents)
        return self

    def _start(self, agents: list[AgentProcess]) -> None:
        for agent in agents:
            if agent.machine:
                agent.machine.boot(wait=False)
        consuls = [agent for agent in agents if isinstance(agent, ConsulProcess)]
        nomads = [agent for agent in agents if isinstance(agent, NomadProcess)]
        servers = [agent for agent in nomads if "server" in agent.config]
        _start_together([agent for agent in consuls if agent in self.consul.servers])
        for consul in consuls:
            consul.start(wait=False)
        self.give_nomad_tokens()
        _start_together([*servers, *consuls])
        for region, identity in self._identities.items():
            if region.server in servers:
                identity.set_up()
        _start_together([agent for agent in nomads if agent not in servers])

    def give_nomad_tokens(self) -> None:
        """Give each Nomad agent that lacks one a Consul token of its own. Consul's server must be up."""
        if not (self._consul and self._consul.management_token):
            return
        rules = AGENT_POLICY if self.layout.workload_identity else NOMAD_POLICY
        for agent in self.agents:
            if isinstance(agent, NomadProcess) and not agent.consul_token:
                agent.use_consul_token(self.consul.create_token(rules))

    def environment(self, host: Host | None = None) -> dict[str, str]:
        """The official variables that lead to a host's agents, with tokens that may do what a sweep needs."""
        # Only a program inside a machine may take that host's agents for its own.
        agents = host.agents if host else self.host.agents if self.hosts and not self.network else []
        variables: dict[str, str | None] = {}
        if self._consul:
            consul = next((agent for agent in agents if isinstance(agent, ConsulProcess)), self._consul.server)
            variables |= {"CONSUL_HTTP_ADDR": consul.local_url, "CONSUL_HTTP_TOKEN": self._consul.reconciler_token}
        if self.regions:
            region = host.region if host else self.nomad
            nomad = next((agent for agent in agents if isinstance(agent, NomadProcess)), region.server)
            variables |= {"NOMAD_ADDR": nomad.local_url, "NOMAD_TOKEN": region.reconciler_token}
        if tls := self.layout.tls:
            files = {"CACERT": tls.ca_file, "CLIENT_CERT": tls.cert_file, "CLIENT_KEY": tls.key_file}
            variables |= {f"{tool}_{name}": str(path) for tool in ("CONSUL", "NOMAD") for name, path in files.items()}
        return {name: value for name, value in variables.items() if value}

    def run_job(self, job: Json, *, region: NomadCluster | None = None) -> list[Json]:
        """Submit a job; return its allocations once they run and the catalog has their services."""
        allocations = (region or self.nomad).run(job)
        if self._consul:
            services = {group["Name"]: _lasting_services(group) for group in job["TaskGroups"]}
            self.wait_for_entries(allocations, sum(services[allocation["TaskGroup"]] for allocation in allocations))
        return allocations

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            if self.network:
                stack.callback(self.network.close)
            for region in self.regions:
                stack.callback(region.close)
            stack.callback(super().close)
            for host in self.hosts:
                if host.machine:
                    stack.callback(host.machine.power_cut)


def _start_together(agents: Sequence[AgentProcess]) -> None:
    for agent in agents:
        agent.start(wait=False)
    for agent in agents:
        agent.wait_ready()


def _lasting_services(group: Json) -> int:
    tasks = [task for task in group["Tasks"] if not task.get("Lifecycle") or task["Lifecycle"].get("Sidecar")]
    services = [service for owner in (group, *tasks) for service in owner.get("Services") or ()]
    return sum(service.get("Provider") != "nomad" for service in services)
