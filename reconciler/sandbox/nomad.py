"""A Nomad region: one server and its clients."""

from uuid import uuid4

from reconciler.sandbox import binaries
from reconciler.sandbox.agent import LOOPBACK, AclToken, AgentProcess, Cluster, Json, SharedResources
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.wait import until

RECONCILER_POLICY = """
node { policy = "read" }
namespace "*" { capabilities = ["read-job"] }
"""

# Without this, a client asks the clouds' metadata addresses where it runs.
_CLOUD_FINGERPRINTS = "env_aws,env_gce,env_azure,env_digitalocean"


class NomadProcess(AgentProcess):
    config_flag = "-config"

    @property
    def node_id(self) -> str:
        return (self.data_dir / "client" / "client-id").read_text().strip()

    def node(self) -> Json:
        return dict(self.api.get(f"/v1/node/{self.node_id}"))

    def wait_ready(self) -> None:
        self.until(lambda: self.api.get("/v1/status/leader"), "to find a leader")
        if "server" in self.config:
            self._bootstrap_acls()
            if binaries.version_of(self.binary) >= (1, 9):
                # A client that registers before the keyring exists backs off for 15 seconds or more.
                self.until(lambda: self.api.get("/.well-known/jwks.json")["keys"], "to create its keyring")
        if "client" in self.config:
            self.until(self._node_is_ready, "to be ready")

    def _node_is_ready(self) -> bool:
        node = self.node()
        return bool(node["Status"] == "ready" and node["HTTPAddr"].endswith(f":{self.port}"))

    def _bootstrap_acls(self) -> None:
        def bootstrap() -> bool:
            try:
                self.api.using(None).put("/v1/acl/bootstrap", {"BootstrapSecret": self.api.token})
            except ApiError as error:
                if "already done" not in str(error):
                    raise
            return True

        self.until(bootstrap, "to bootstrap its ACLs")


class NomadCluster(Cluster[NomadProcess]):
    reconciler_policy = RECONCILER_POLICY

    def __init__(self, shared: SharedResources, version: str = binaries.NOMAD_VERSION) -> None:
        super().__init__(shared, binaries.fetch("nomad", version))

    def add_server(self, name: str, consul: AgentProcess, *, heartbeat: str) -> None:
        self.servers.append(self._add(name, consul, self._server_config(heartbeat)))

    def add_client(self, name: str, consul: AgentProcess) -> NomadProcess:
        role = self._client_config()
        role["client"]["servers"] = [f"{LOOPBACK}:{self.server.config['ports']['rpc']}"]
        return self._add(name, consul, role)

    def _add(self, name: str, consul: AgentProcess, role: Json) -> NomadProcess:
        config = self._base_config(name, LOOPBACK, f"{consul.address}:{consul.port}") | role
        folder = self.shared.folder / f"nomad-{name}"
        self.agents.append(NomadProcess(self.shared, self.binary, folder, config, self.management_token))
        return self.agents[-1]

    def _base_config(self, name: str, address: str, consul_address: str) -> Json:
        ports = self.shared.ports
        return {
            "name": name,
            "bind_addr": address,
            "advertise": dict.fromkeys(("http", "rpc", "serf"), address),
            "ports": {"http": ports.one(), "rpc": ports.one(), "serf": ports.one()},
            "disable_update_check": True,
            "acl": {"enabled": True, "token_ttl": "1ms", "policy_ttl": "1ms"},
            "consul": {"address": consul_address, "server_auto_join": False, "client_auto_join": False},
        }

    def _server_config(self, heartbeat: str) -> Json:
        server = {
            "enabled": True,
            "bootstrap_expect": 1,
            "num_schedulers": 1,
            "raft_multiplier": 1,
            "heartbeat_grace": heartbeat,
            "min_heartbeat_ttl": "2s",
            "failover_heartbeat_ttl": "30s",
        }
        return {"server": server}

    def _client_config(self) -> Json:
        dynamic = self.shared.ports.block()
        # Before 1.7, clients that share a machine would delete each other's cgroups.
        raw_exec = {"enabled": True} | ({"no_cgroups": True} if self.version < (1, 7) else {})
        return {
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

    def create_token(self, rules: str, **fields: object) -> AclToken:
        """A token with one policy of its own. `fields` go into the request, such as `ExpirationTTL`."""
        policy = f"policy-{uuid4()}"
        self.api.put(f"/v1/acl/policy/{policy}", {"Name": policy, "Rules": rules})
        token = self.api.put("/v1/acl/token", {"Type": "client", "Policies": [policy], **fields})
        return AclToken(token["AccessorID"], token["SecretID"], policy)

    def submit(self, job: Json) -> None:
        self.api.put("/v1/jobs", {"Job": job}, namespace=job.get("Namespace", "default"))

    def run(self, job: Json) -> list[Json]:
        """Submit a job, and return its allocations once they all run."""
        self.submit(job)
        return self.wait_for(job, "running", sum(group.get("Count", 1) for group in job["TaskGroups"]))

    def allocations(self, job: Json, status: str | None = None) -> list[Json]:
        """The job's allocations, oldest first: all of them, or those with this client status."""
        found = self.api.get(f"/v1/job/{job['ID']}/allocations", namespace=job.get("Namespace", "default"))
        return sorted((a for a in found if status in (None, a["ClientStatus"])), key=lambda a: a["CreateIndex"])

    def wait_for(self, job: Json, status: str, count: int = 1) -> list[Json]:
        def enough() -> list[Json] | None:
            found = self.allocations(job, status)
            return found if len(found) >= count else None

        return until(enough, f"{count} {status} allocations of {job['ID']}", tolerate=(ApiError,))
