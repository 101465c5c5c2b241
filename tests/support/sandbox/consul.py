"""Adds several servers, TLS, Unix sockets, ghosts and snapshots to the Consul datacenter."""

import json
from pathlib import Path

from reconciler.sandbox import consul
from reconciler.sandbox.agent import AclToken, Json
from reconciler.sandbox.wait import until
from tests.support.sandbox.agent import AgentProcess, SharedResources, merged
from tests.support.sandbox.machine import Machine
from tests.support.sandbox.servers import Servers


class ConsulProcess(AgentProcess, consul.ConsulProcess):
    @property
    def _http_key(self) -> str:
        return "https" if self.shared.tls else "http"

    @property
    def url(self) -> str:
        return str(self.config.get("addresses", {}).get("http") or super().url)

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


class ConsulCluster(Servers, consul.ConsulCluster):
    def __init__(
        self, shared: SharedResources, binary: Path, *, acls: bool, unix_socket: bool, config: Json | None
    ) -> None:
        super().__init__(shared, binary)
        self._unix_socket = unix_socket
        self._config = config
        self._undeletable: dict[ConsulProcess, set[str]] = {}
        if not acls:
            self.management_token = None

    def _raft_address(self, server: ConsulProcess) -> str:
        return f"{server.address}:{server.config['ports']['server']}"

    def add_servers(self, names: list[str]) -> None:
        if len(names) == 1:
            self.add_server(names[0])
            return
        # A server that is down stays a peer, so that the majority is always the same.
        role = {"server": True, "bootstrap_expect": len(names), "autopilot": {"cleanup_dead_servers": False}}
        self.servers = [self._add(name, role) for name in names]
        for server in self.servers:
            server.config |= self._join_config()

    def add_agent(self, name: str, config: Json | None = None, machine: Machine | None = None) -> ConsulProcess:
        """Configure a client agent without starting it."""
        return self._add(name, self._join_config(), config, machine)

    def _add(self, name: str, role: Json, config: Json | None = None, machine: Machine | None = None) -> ConsulProcess:
        folder = self._folder(name)
        base = self._base_config(name, machine.address if machine else self.shared.address) | role
        if machine:
            base["client_addr"] = "0.0.0.0"
        if self.management_token:
            base |= self._acl_config(role)
        if tls := self.shared.tls:
            base["ports"] |= {"https": base["ports"]["http"], "http": -1}
            files = {"ca_file": str(tls.ca_file), "cert_file": str(tls.cert_file), "key_file": str(tls.key_file)}
            if self.version >= (1, 12):
                base["tls"] = {"defaults": files, "https": {"verify_incoming": tls.mutual}}
            else:
                base |= files | {"verify_incoming_https": tls.mutual}
        elif self._unix_socket:
            base["addresses"] = {"http": f"unix://{folder}/http.sock"}
        config = merged(base, self._config, config)
        agent = ConsulProcess(self.shared, self.binary, folder, config, self.management_token, machine)
        self.agents.append(agent)
        return agent

    def make_ghost(self, agent: ConsulProcess, service_id: str, name: str, **fields: object) -> None:
        """Make an entry that only the catalog has. The agent deregisters it with a token that may not delete it."""
        self.keep_ghosts(agent, name)
        token = self.create_token('service_prefix "" { policy = "write" }')
        agent.register(service_id, name, token=token.secret, **fields)
        self.revoke(token)
        agent.api.put(f"/v1/agent/service/deregister/{service_id}")
        until(lambda: service_id not in agent.services(), f"the agent to drop {service_id}")

    def keep_ghosts(self, agent: ConsulProcess, *names: str) -> None:
        """Call it besides revoking the token that registered these services, which is enough only before 1.15."""
        if self.version >= (1, 15):
            self.limit_agent_token(agent, *names)

    def limit_agent_token(self, agent: ConsulProcess, *names: str) -> AclToken:
        """From 1.15 the agent deletes with its own token. Until it restarts, that cannot delete these services."""
        kept = self._undeletable[agent] = self._undeletable.get(agent, set()) | set(names)
        # Write on the node would allow every delete.
        rules = ['node_prefix "" { policy = "read" }', 'service_prefix "" { policy = "write" }']
        token = self.create_token(
            "\n".join([*rules, *(f'service {json.dumps(n)} {{ policy = "read" }}' for n in kept)])
        )
        agent.api.put("/v1/agent/token/agent", {"Token": token.secret})
        return token

    def restore_agent_token(self, agent: ConsulProcess) -> None:
        if self._undeletable.pop(agent, None):
            agent.api.put("/v1/agent/token/agent", {"Token": self.management_token})

    def snapshot(self) -> bytes:
        return self.api.request("GET", "/v1/snapshot")

    def restore(self, snapshot: bytes) -> None:
        self.api.request("PUT", "/v1/snapshot", snapshot)
