"""A Nomad region: its servers, and any number of clients."""

from functools import cached_property
from uuid import uuid4

from reconciler.sandbox import binaries, docker, processes
from reconciler.sandbox.agent import LOOPBACK, Agent, Json, Site, Token, merged
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.consul import ConsulAgent
from reconciler.sandbox.machine import Machine
from reconciler.sandbox.relay import Relay
from reconciler.sandbox.servers import Servers
from reconciler.sandbox.wait import SandboxError, until

RECONCILER_POLICY = """
node { policy = "read" }
namespace "*" { capabilities = ["read-job"] }
"""

# Without this, a client asks the clouds' metadata addresses where it runs.
_CLOUD_FINGERPRINTS = "env_aws,env_gce,env_azure,env_digitalocean"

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


class NomadAgent(Agent):
    config_flag = "-config"
    consul_token: Token | None = None

    @property
    def is_client(self) -> bool:
        return "client" in self.config

    @property
    def node_id(self) -> str:
        return (self.data_dir / "client" / "client-id").read_text().strip()

    def node(self) -> Json:
        return dict(self.api.get(f"/v1/node/{self.node_id}"))

    def use_consul_token(self, token: Token) -> None:
        """Takes effect at the next start."""
        self.consul_token = token
        self.config["consul"]["token"] = token.secret
        self.write_config()

    def forget(self) -> None:
        """Kill the client alone and delete its state. It returns with a new node ID, while its tasks run on."""
        self.kill()
        processes.remove_folder(self.data_dir / "client")

    def wait_ready(self) -> None:
        self.until(lambda: self.api.get("/v1/status/leader"), "to find a leader")
        if "server" in self.config:
            self._bootstrap_acls()
            if binaries.version_of(self.binary) >= (1, 9):
                # A client that registers before the keyring exists backs off for 15 seconds or more.
                self.until(lambda: self.api.get("/.well-known/jwks.json")["keys"], "to create its keyring")
        if self.is_client:
            self.until(self._node_is_ready, "to be ready")

    def _node_is_ready(self) -> bool:
        node = self.node()
        if self.machine and not (node["Drivers"] or {}).get("docker", {}).get("Healthy"):
            return False
        return bool(node["Status"] == "ready" and node["HTTPAddr"].endswith(f":{self.port}"))

    def _bootstrap_acls(self) -> None:
        def bootstrap() -> bool:
            try:
                self.api.using(None).put("/v1/acl/bootstrap", {"BootstrapSecret": self.api.token})
            except ApiError as error:
                if "already done" not in str(error):
                    raise
            return True

        if self.api.token:
            self.until(bootstrap, "to bootstrap its ACLs")


class NomadCluster(Servers[NomadAgent]):
    def __init__(self, site: Site, name: str, *, version: str, acls: bool) -> None:
        super().__init__()
        self._site = site
        self._name = name
        self._relays: list[Relay] = []
        self.binary = binaries.fetch("nomad", version)
        self.version = binaries.version_of(self.binary)
        self.management_token = str(uuid4()) if acls else None

    def _raft_address(self, server: NomadAgent) -> str:
        advertised = str(server.config["advertise"]["rpc"])
        return advertised if ":" in advertised else f"{advertised}:{server.config['ports']['rpc']}"

    def add_server(
        self, name: str, consul: ConsulAgent | None, config: Json | None, *, heartbeat: str, relay: bool, client: bool
    ) -> NomadAgent:
        """All servers must be added before the first one starts."""
        base = self._common(name, consul, None)
        base["server"] = {
            "enabled": True,
            "bootstrap_expect": 1,
            "num_schedulers": 1,
            "raft_multiplier": 1,
            "heartbeat_grace": heartbeat,
            "min_heartbeat_ttl": "2s",
            "failover_heartbeat_ttl": "30s",
        }
        if relay:
            self._relays.append(Relay(self._site.ports.one(), base["ports"]["rpc"]))
            base["advertise"]["rpc"] = f"{LOOPBACK}:{self._relays[-1].port}"
        self.servers.append(self._add(name, merged(base, self._client(None) if client else None, config), None))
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
        self, name: str, consul: ConsulAgent | None, config: Json | None, machine: Machine | None = None
    ) -> NomadAgent:
        servers = {"client": {"servers": [self._raft_address(server) for server in self.servers]}}
        return self._add(
            name, merged(self._common(name, consul, machine), self._client(machine), servers, config), machine
        )

    def _add(self, name: str, config: Json, machine: Machine | None) -> NomadAgent:
        folder = self._site.folder / f"{self._name}-{name}"
        self.agents.append(NomadAgent(self._site, self.binary, folder, config, self.management_token, machine))
        return self.agents[-1]

    def _common(self, name: str, consul: ConsulAgent | None, machine: Machine | None) -> Json:
        ports, tls = self._site.ports, self._site.tls
        address = machine.address if machine else self._site.address
        config: Json = {
            "name": name,
            "bind_addr": "0.0.0.0" if machine else address,
            "advertise": dict.fromkeys(("http", "rpc", "serf"), address),
            "ports": {"http": ports.one(), "rpc": ports.one(), "serf": ports.one()},
            "disable_update_check": True,
            "acl": {"enabled": bool(self.management_token), "token_ttl": "1ms", "policy_ttl": "1ms"},
            "consul": {
                # Nomad cannot be told that there is no Consul, and its default address might be a real one.
                "address": consul.local_url.split("://")[1] if consul else f"{LOOPBACK}:{ports.one()}",
                "auto_advertise": bool(consul),
                "server_auto_join": False,
                "client_auto_join": False,
            },
        }
        if consul and consul.url.startswith("unix:"):
            config["consul"]["address"] = consul.url
        if tls:
            files = {"ca_file": str(tls.ca_file), "cert_file": str(tls.cert_file), "key_file": str(tls.key_file)}
            config["tls"] = {"http": True, "rpc": True, "verify_https_client": tls.mutual, **files}
            config["consul"] |= {"ssl": True, **files}
        return config

    def _client(self, machine: Machine | None) -> Json:
        dynamic = self._site.ports.block()
        # Before 1.7, clients that share a machine would tidy away each other's cgroups.
        raw_exec = {"enabled": True} | ({"no_cgroups": True} if self.version < (1, 7) else {})
        config = {
            "client": {
                "enabled": True,
                "network_interface": "lo",
                "cpu_total_compute": 100_000,
                "memory_total_mb": 100_000,
                "min_dynamic_port": dynamic[0],
                "max_dynamic_port": dynamic[-1],
                "gc_disk_usage_threshold": 99,
                "options": {"fingerprint.denylist": _CLOUD_FINGERPRINTS, "driver.allowlist": "raw_exec"},
            },
            "plugin": [{"raw_exec": [{"config": [raw_exec]}]}],
        }
        return merged(config, _CONTAINERS if machine else None)

    def close(self) -> None:
        for relay in self._relays:
            relay.close()

    def create_token(self, rules: str, **fields: object) -> Token:
        """A token with one policy of its own. `fields` go into the request, such as `ExpirationTTL`."""
        policy = f"policy-{uuid4()}"
        self.api.put(f"/v1/acl/policy/{policy}", {"Name": policy, "Rules": rules})
        token = self.api.put("/v1/acl/token", {"Type": "client", "Policies": [policy], **fields})
        return Token(token["AccessorID"], token["SecretID"], policy)

    def revoke(self, token: Token) -> None:
        self.api.delete(f"/v1/acl/token/{token.accessor}")

    @cached_property
    def reconciler_token(self) -> str | None:
        return self.create_token(RECONCILER_POLICY).secret if self.management_token else None

    def submit(self, job: Json) -> None:
        self.api.put("/v1/jobs", {"Job": job}, namespace=job.get("Namespace", "default"))

    def allocations(self, job: Json, status: str | None = None) -> list[Json]:
        """The job's allocations, oldest first: all of them, or those with this client status."""
        found = self.api.get(f"/v1/job/{job['ID']}/allocations", namespace=job.get("Namespace", "default"))
        return sorted((a for a in found if status in (None, a["ClientStatus"])), key=lambda a: a["CreateIndex"])

    def wait_for(self, job: Json, status: str, count: int = 1) -> list[Json]:
        def enough() -> list[Json] | None:
            found = self.allocations(job, status)
            return found if len(found) >= count else None

        return until(enough, f"{count} {status} allocations of {job['ID']}", tolerate=(ApiError,))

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

    def cut_off(self, client: NomadAgent) -> None:
        """Drop and refuse the client's connections to the servers. Its API and its tasks go on."""
        if self._site.network:
            self._site.network.refuse(client.address, [server.config["ports"]["rpc"] for server in self.servers])
        elif not self._relays:
            raise SandboxError("cutting a client off needs a sandbox with relay=True or containers=True")
        for relay in self._relays:
            relay.cut_off |= {client}

    def reconnect(self, client: NomadAgent) -> None:
        if self._site.network:
            self._site.network.admit(client.address)
        for relay in self._relays:
            relay.cut_off -= {client}
