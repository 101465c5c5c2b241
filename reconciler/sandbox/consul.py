"""A Consul datacenter: its servers, and any number of client agents."""

from functools import cached_property
from uuid import uuid4

from reconciler.sandbox import binaries
from reconciler.sandbox.agent import Agent, Json, Site, Token, merged
from reconciler.sandbox.machine import Machine
from reconciler.sandbox.servers import Servers
from reconciler.sandbox.wait import SandboxError, until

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


class ConsulAgent(Agent):
    config_flag = "-config-file"

    @property
    def name(self) -> str:
        return str(self.config["node_name"])

    @property
    def _http_key(self) -> str:
        return "https" if self.site.tls else "http"

    @property
    def url(self) -> str:
        return str(self.config.get("addresses", {}).get("http") or super().url)

    def wait_ready(self) -> None:
        try:
            self._wait_for_catalog()
        except SandboxError:
            # Now and then a 1.7.3 client panics in a race of its own start-up.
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

    def services(self) -> Json:
        """What this agent holds, by service ID."""
        return dict(self.api.get("/v1/agent/services"))

    def register(self, service_id: str, name: str, *, token: str | None = None, **fields: object) -> None:
        """Register a service with the agent, and wait until the catalog has it."""
        api = self.api.using(token) if token else self.api
        api.put("/v1/agent/service/register", {"ID": service_id, "Name": name, **fields})
        self.until(
            lambda: service_id in self.api.get(f"/v1/catalog/node/{self.name}")["Services"], f"to sync {service_id}"
        )


class ConsulCluster(Servers[ConsulAgent]):
    def __init__(self, site: Site, *, acls: bool, unix_socket: bool, config: Json | None) -> None:
        super().__init__()
        self._site = site
        self._unix_socket = unix_socket
        self._config = config
        self.binary = binaries.fetch("consul", binaries.CONSUL_VERSION)
        self.version = binaries.version_of(self.binary)
        self.management_token = str(uuid4()) if acls else None

    def _raft_address(self, server: ConsulAgent) -> str:
        return f"{server.address}:{server.config['ports']['server']}"

    def _gossip_addresses(self) -> list[str]:
        return [f"{server.address}:{server.config['ports']['serf_lan']}" for server in self.servers]

    def add_servers(self, names: list[str]) -> None:
        alone = {"bootstrap": True}
        # A server that is down stays a peer, so that the majority is always the same.
        together = {"bootstrap_expect": len(names), "autopilot": {"cleanup_dead_servers": False}}
        role: Json = {"server": True, **(together if names[1:] else alone)}
        self.servers = [self._add(name, role, None, None) for name in names]
        for server in self.servers if names[1:] else ():
            server.config |= {"retry_join": self._gossip_addresses(), "retry_interval": "1s"}

    def add_agent(self, name: str, config: Json | None = None, machine: Machine | None = None) -> ConsulAgent:
        """Configure a client agent without starting it."""
        return self._add(name, {"retry_join": self._gossip_addresses(), "retry_interval": "1s"}, config, machine)

    def _add(self, name: str, role: Json, config: Json | None, machine: Machine | None) -> ConsulAgent:
        address = machine.address if machine else self._site.address
        ports, tls = self._site.ports, self._site.tls
        folder = self._site.folder / f"consul-{name}"
        base: Json = {
            "node_name": name,
            "bind_addr": address,
            "advertise_addr": address,
            "client_addr": "0.0.0.0" if machine else address,
            "disable_update_check": True,
            "disable_coordinates": True,
            "performance": {"raft_multiplier": 1},
            "connect": {"enabled": True},
            "ports": {"http": ports.one(), "serf_lan": ports.one(), "server": ports.one(), "serf_wan": -1, "dns": -1},
        }
        if self.version >= (1, 14):
            base["ports"]["grpc_tls"] = -1
        base |= role
        if self.management_token:
            first = "initial_management" if self.version >= (1, 11) else "master"
            tokens = dict.fromkeys(["agent", first] if "server" in role else ["agent"], self.management_token)
            base["primary_datacenter"] = "dc1"
            # Without a cache, a revoked token stops working on every agent at once.
            base["acl"] = {"enabled": True, "default_policy": "deny", "tokens": tokens, "token_ttl": "1ms"}
            base["acl"]["policy_ttl"] = "1ms"
        if tls:
            base["ports"] |= {"https": base["ports"]["http"], "http": -1}
            base |= {"ca_file": str(tls.ca_file), "cert_file": str(tls.cert_file), "key_file": str(tls.key_file)}
            base["verify_incoming_https"] = tls.mutual
        elif self._unix_socket:
            base["addresses"] = {"http": f"unix://{folder}/http.sock"}
        config = merged(base, self._config, config)
        agent = ConsulAgent(self._site, self.binary, folder, config, self.management_token, machine)
        self.agents.append(agent)
        return agent

    def create_token(self, rules: str, **fields: object) -> Token:
        """A token with one policy of its own. `fields` go into the request, such as `SecretID` or `ExpirationTTL`."""
        policy = self.api.put("/v1/acl/policy", {"Name": f"policy-{uuid4()}", "Rules": rules})
        token = self.api.put("/v1/acl/token", {"Policies": [{"ID": policy["ID"]}], **fields})
        return Token(token["AccessorID"], token["SecretID"], policy["ID"])

    def revoke(self, token: Token) -> None:
        self.api.delete(f"/v1/acl/token/{token.accessor}")

    @cached_property
    def reconciler_token(self) -> str | None:
        return self.create_token(RECONCILER_POLICY).secret if self.management_token else None

    def catalog(self, node: str) -> Json:
        """What the catalog holds for a node, by service ID."""
        return dict((self.api.get(f"/v1/catalog/node/{node}") or {}).get("Services") or {})

    def make_ghost(self, agent: ConsulAgent, service_id: str, name: str, **fields: object) -> None:
        """Leave an entry in the catalog alone: the agent deregisters it with a token that no longer exists."""
        token = self.create_token('service_prefix "" { policy = "write" }')
        agent.register(service_id, name, token=token.secret, **fields)
        self.revoke(token)
        agent.api.put(f"/v1/agent/service/deregister/{service_id}")
        until(lambda: service_id not in agent.services(), f"the agent to drop {service_id}")

    def snapshot(self) -> bytes:
        return self.api.request("GET", "/v1/snapshot")

    def restore(self, snapshot: bytes) -> None:
        self.api.request("PUT", "/v1/snapshot", snapshot)
