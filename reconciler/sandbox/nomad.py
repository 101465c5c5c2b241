"""A Nomad region: one server, and any number of clients."""

from functools import cached_property
from uuid import uuid4

from reconciler.sandbox import binaries
from reconciler.sandbox.agent import LOOPBACK, Agent, Json, Site, Token, merged
from reconciler.sandbox.api import Api, ApiError
from reconciler.sandbox.consul import ConsulAgent
from reconciler.sandbox.relay import Relay
from reconciler.sandbox.wait import SandboxError, until

RECONCILER_POLICY = """
node { policy = "read" }
namespace "*" { capabilities = ["read-job"] }
"""

# Without this, a client asks the clouds' metadata addresses where it runs.
_CLOUD_FINGERPRINTS = "env_aws,env_gce,env_azure,env_digitalocean"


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


class NomadCluster:
    def __init__(self, site: Site, name: str, *, version: str, acls: bool) -> None:
        self._site = site
        self._name = name
        self._relay: Relay | None = None
        self.binary = binaries.fetch("nomad", version)
        self.version = binaries.version_of(self.binary)
        self.management_token = str(uuid4()) if acls else None
        self.agents: list[NomadAgent] = []

    @property
    def server(self) -> NomadAgent:
        return self.agents[0]

    @property
    def api(self) -> Api:
        return self.server.api

    def add_server(
        self, name: str, consul: ConsulAgent | None, config: Json | None, *, heartbeat: str, relay: bool, client: bool
    ) -> NomadAgent:
        base = self._common(name, consul)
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
            self._relay = Relay(self._site.ports.one(), base["ports"]["rpc"])
            base["advertise"]["rpc"] = f"{LOOPBACK}:{self._relay.port}"
        return self._add(name, merged(base, self._client() if client else None, config))

    def add_client(self, name: str, consul: ConsulAgent | None, config: Json | None) -> NomadAgent:
        port = self._relay.port if self._relay else self.server.config["ports"]["rpc"]
        servers = {"client": {"servers": [f"{LOOPBACK}:{port}"]}}
        return self._add(name, merged(self._common(name, consul), self._client(), servers, config))

    def _add(self, name: str, config: Json) -> NomadAgent:
        folder = self._site.folder / f"{self._name}-{name}"
        self.agents.append(NomadAgent(self._site, self.binary, folder, config, self.management_token))
        return self.agents[-1]

    def _common(self, name: str, consul: ConsulAgent | None) -> Json:
        ports, tls = self._site.ports, self._site.tls
        config: Json = {
            "name": name,
            "bind_addr": LOOPBACK,
            "advertise": dict.fromkeys(("http", "rpc", "serf"), LOOPBACK),
            "ports": {"http": ports.one(), "rpc": ports.one(), "serf": ports.one()},
            "disable_update_check": True,
            "acl": {"enabled": bool(self.management_token), "token_ttl": "1ms", "policy_ttl": "1ms"},
            "consul": {
                # Nomad cannot be told that there is no Consul, and its default address might be a real one.
                "address": consul.url.split("://")[1] if consul else f"{LOOPBACK}:{ports.one()}",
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

    def _client(self) -> Json:
        dynamic = self._site.ports.block()
        # Before 1.7, clients that share a machine would tidy away each other's cgroups.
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

    def close(self) -> None:
        if self._relay:
            self._relay.close()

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
        """Start the server again with no data. Only the management token survives."""
        self.server.wipe()
        self.__dict__.pop("reconciler_token", None)
        self.server.start()

    def cut_off(self, client: NomadAgent) -> None:
        """Drop and refuse the client's connections to the server. Its API and its tasks go on."""
        if not self._relay:
            raise SandboxError("cutting a client off needs a sandbox with relay=True")
        self._relay.cut_off |= {client}

    def reconnect(self, client: NomadAgent) -> None:
        if self._relay:
            self._relay.cut_off -= {client}
