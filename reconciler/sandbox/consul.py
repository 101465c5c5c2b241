"""A Consul datacenter: one server and its client agents."""

from pathlib import Path
from uuid import uuid4

from reconciler.sandbox import binaries
from reconciler.sandbox.agent import LOOPBACK, AclToken, AgentProcess, Cluster, Json, SharedResources
from reconciler.sandbox.wait import SandboxError

RECONCILER_POLICY = """
agent_prefix "" { policy = "read" }
node_prefix "" { policy = "read" }
service_prefix "" { policy = "write" }
key_prefix "consul-reconciler/" { policy = "read" }
"""

# `acl` and `operator` are for the service identity tokens that Nomad creates itself before 1.10.
NOMAD_POLICY = """
agent_prefix "" { policy = "read" }
node_prefix "" { policy = "write" }
service_prefix "" { policy = "write" }
key_prefix "" { policy = "read" }
acl = "write"
operator = "write"
"""


class ConsulProcess(AgentProcess):
    config_flag = "-config-file"

    @property
    def name(self) -> str:
        return str(self.config["node_name"])

    def wait_ready(self) -> None:
        try:
            self._wait_for_catalog()
        except SandboxError:
            # A 1.7.3 client sometimes panics while it starts, because of a race in Consul.
            if self.running or "monitorACLMode" not in self.log[-4000:]:
                raise
            self.start(wait=False)
            self._wait_for_catalog()

    def _wait_for_catalog(self) -> None:
        # Tagged addresses come with the agent's own first sync, which also shows that ACLs work.
        self.until(
            lambda: (self.api.get(f"/v1/catalog/node/{self.name}") or {}).get("Node", {}).get("TaggedAddresses"),
            "to be in the catalog",
        )


class ConsulCluster(Cluster[ConsulProcess]):
    reconciler_policy = RECONCILER_POLICY

    def __init__(self, shared: SharedResources, binary: Path | None = None) -> None:
        super().__init__(shared, binary or binaries.fetch("consul", binaries.CONSUL_VERSION))

    def add_server(self, name: str) -> None:
        self.servers.append(self._add(name, {"server": True, "bootstrap": True}))

    def add_agent(self, name: str) -> ConsulProcess:
        """Configure a client agent without starting it."""
        return self._add(name, self._join_config())

    def _add(self, name: str, role: Json) -> ConsulProcess:
        config = self._base_config(name, LOOPBACK) | role | self._acl_config(role)
        self.agents.append(ConsulProcess(self.shared, self.binary, self._folder(name), config, self.management_token))
        return self.agents[-1]

    def _folder(self, name: str) -> Path:
        return self.shared.folder / f"consul-{name}"

    def _base_config(self, name: str, address: str) -> Json:
        ports = self.shared.ports
        config: Json = {
            "node_name": name,
            "bind_addr": address,
            "advertise_addr": address,
            "client_addr": address,
            "disable_update_check": True,
            "disable_coordinates": True,
            "performance": {"raft_multiplier": 1},
            "connect": {"enabled": True},
            "ports": {"http": ports.one(), "serf_lan": ports.one(), "server": ports.one(), "serf_wan": -1, "dns": -1},
        }
        if self.version >= (1, 14):
            config["ports"]["grpc_tls"] = -1
        return config

    def _join_config(self) -> Json:
        addresses = [f"{server.address}:{server.config['ports']['serf_lan']}" for server in self.servers]
        return {"retry_join": addresses, "retry_interval": "1s"}

    def _acl_config(self, role: Json) -> Json:
        first = "initial_management" if self.version >= (1, 11) else "master"
        tokens = dict.fromkeys(["agent", first] if "server" in role else ["agent"], self.management_token)
        # Without a cache, a revoked token stops working on every agent at once.
        acl = {"enabled": True, "default_policy": "deny", "tokens": tokens, "token_ttl": "1ms", "policy_ttl": "1ms"}
        return {"primary_datacenter": "dc1", "acl": acl}

    def create_token(self, rules: str, **fields: object) -> AclToken:
        """A token with one policy of its own. `fields` go into the request, such as `SecretID` or `ExpirationTTL`."""
        policy = self.api.put("/v1/acl/policy", {"Name": f"policy-{uuid4()}", "Rules": rules})
        token = self.api.put("/v1/acl/token", {"Policies": [{"ID": policy["ID"]}], **fields})
        return AclToken(token["AccessorID"], token["SecretID"], policy["ID"])

    def catalog(self, node: str) -> Json:
        """What the catalog holds for a node, by service ID."""
        return dict((self.api.get(f"/v1/catalog/node/{node}") or {}).get("Services") or {})
