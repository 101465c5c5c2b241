"""Adds several servers, TLS, containers, snapshots and cut-off clients to the Nomad region."""

from reconciler.sandbox import nomad, processes
from reconciler.sandbox.agent import LOOPBACK, AclToken, Json
from reconciler.sandbox.wait import SandboxError
from tests.support.sandbox import docker
from tests.support.sandbox.agent import AgentProcess, SharedResources, merged
from tests.support.sandbox.consul import ConsulProcess
from tests.support.sandbox.machine import Machine
from tests.support.sandbox.relay import Relay
from tests.support.sandbox.servers import Servers

_DOCKER = {
    "endpoint": f"unix://{docker.SOCKET}",
    "infra_image": docker.PAUSE_IMAGE,
    "gc": [{"image": False}],
    "disable_log_collection": True,
}

_CONTAINERS = {
    "client": {
        "network_interface": "eth0",
        "cni_path": "/usr/lib/cni",
        # 1.6.3 looks the task's user up inside the chroot.
        "chroot_env": {path: path for path in (docker.BUSYBOX, "/etc/passwd")},
        "options": {"driver.allowlist": "raw_exec,exec,docker"},
    },
    "plugin": [{"raw_exec": [{"config": [{"enabled": True}]}]}, {"docker": [{"config": [_DOCKER]}]}],
    # Measuring each task every second is most of what an idle host would do.
    "telemetry": {"collection_interval": "10m"},
}


class NomadProcess(AgentProcess, nomad.NomadProcess):
    consul_token: AclToken | None = None

    def use_consul_token(self, token: AclToken) -> None:
        """The agent uses the token from its next start."""
        self.consul_token = token
        self.config["consul"]["token"] = token.secret
        self.write_config()

    def forget(self) -> None:
        """Kill the client alone and delete its state. It returns with a new node ID, while its tasks run on."""
        self.kill()
        processes.remove_folder(self.data_dir / "client")

    def _bootstrap_acls(self) -> None:
        if self.api.token:
            super()._bootstrap_acls()

    def _node_is_ready(self) -> bool:
        if self.machine and not (self.node()["Drivers"] or {}).get("docker", {}).get("Healthy"):
            return False
        return super()._node_is_ready()


class NomadCluster(Servers, nomad.NomadCluster):
    def __init__(self, shared: SharedResources, name: str, *, version: str, acls: bool) -> None:
        super().__init__(shared, version)
        self.name = name
        self._relays: list[Relay] = []
        if not acls:
            self.management_token = None

    def _join_config(self) -> Json:
        return {"client": {"servers": [self._raft_address(server) for server in self.servers]}}

    def _raft_address(self, server: NomadProcess) -> str:
        advertised = server.config["advertise"]["rpc"]
        return advertised if ":" in advertised else f"{advertised}:{server.config['ports']['rpc']}"

    def add_server(
        self, name: str, consul: ConsulProcess | None, config: Json | None, *, heartbeat: str, relay: bool, client: bool
    ) -> NomadProcess:
        """All servers must be added before the first one starts."""
        base = self._common_config(name, consul, None) | self._server_config(heartbeat)
        if relay:
            self._relays.append(Relay(self.shared.ports.one(), base["ports"]["rpc"]))
            base["advertise"]["rpc"] = f"{LOOPBACK}:{self._relays[-1].port}"
        self.servers.append(
            self._add_process(name, merged(base, self._client_config() if client else None, config), None)
        )
        if self.servers[1:]:
            self._join_servers()
        return self.servers[-1]

    def _join_servers(self) -> None:
        peers = [f"{server.address}:{server.config['ports']['serf']}" for server in self.servers]
        for server in self.servers:
            server.config["server"]["bootstrap_expect"] = len(peers)
            server.config["server"]["server_join"] = {"retry_join": peers, "retry_interval": "1s"}
            # A server that is down stays a peer, so that the majority is always the same.
            server.config["autopilot"] = {"cleanup_dead_servers": False}

    def add_client(
        self, name: str, consul: ConsulProcess | None, config: Json | None, machine: Machine | None = None
    ) -> NomadProcess:
        client = merged(self._client_config(), _CONTAINERS if machine else None, self._join_config())
        return self._add_process(name, merged(self._common_config(name, consul, machine), client, config), machine)

    def _add_process(self, name: str, config: Json, machine: Machine | None) -> NomadProcess:
        folder = self.shared.folder / f"{self.name}-{name}"
        self.agents.append(NomadProcess(self.shared, self.binary, folder, config, self.management_token, machine))
        return self.agents[-1]

    def _common_config(self, name: str, consul: ConsulProcess | None, machine: Machine | None) -> Json:
        # Nomad cannot be told that there is no Consul, and its default address might be a real one.
        consul_address = consul.local_url.split("://")[1] if consul else f"{LOOPBACK}:{self.shared.ports.one()}"
        config = self._base_config(name, machine.address if machine else self.shared.address, consul_address)
        config["acl"]["enabled"] = bool(self.management_token)
        config["consul"]["auto_advertise"] = bool(consul)
        if machine:
            config["bind_addr"] = "0.0.0.0"
        if consul and consul.url.startswith("unix:"):
            config["consul"]["address"] = consul.url
        if tls := self.shared.tls:
            files = {"ca_file": str(tls.ca_file), "cert_file": str(tls.cert_file), "key_file": str(tls.key_file)}
            config["tls"] = {"http": True, "rpc": True, "verify_https_client": tls.mutual, **files}
            config["consul"] |= {"ssl": True, **files}
        return config

    def close(self) -> None:
        for relay in self._relays:
            relay.close()

    def stop_job(self, job: Json, *, purge: bool = False) -> None:
        self.api.delete(f"/v1/job/{job['ID']}", namespace=job.get("Namespace", "default"), purge=purge)

    def collect_garbage(self) -> None:
        self.api.put("/v1/system/gc")

    def snapshot(self) -> bytes:
        return self.api.request("GET", "/v1/operator/snapshot")

    def restore(self, snapshot: bytes) -> None:
        self.api.request("PUT", "/v1/operator/snapshot", snapshot)

    def rebuild(self) -> None:
        """Start the servers again with no data. Only the management token survives."""
        for server in self.servers:
            server.wipe()
        self.__dict__.pop("reconciler_token", None)
        for server in self.servers:
            server.start(wait=False)
        for server in self.servers:
            server.wait_ready()

    def purge_node(self, node_id: str) -> None:
        self.api.put(f"/v1/node/{node_id}/purge")

    def cut_off(self, client: NomadProcess) -> None:
        """Drop and refuse the client's connections to the servers. Its API and its tasks go on."""
        if self.shared.network:
            self.shared.network.refuse(client.address, [server.config["ports"]["rpc"] for server in self.servers])
        elif not self._relays:
            raise SandboxError("cutting a client off needs a sandbox with relay=True or containers=True")
        for relay in self._relays:
            relay.cut_off |= {client}

    def reconnect(self, client: NomadProcess) -> None:
        if self.shared.network:
            self.shared.network.admit(client.address)
        for relay in self._relays:
            relay.cut_off -= {client}
