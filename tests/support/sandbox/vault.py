"""A real Vault server beside a sandbox, with TLS. It keeps its data in memory, and ends with the sandbox."""

import json
from dataclasses import replace
from uuid import uuid4

from reconciler.sandbox import binaries
from tests.support.certificates import make_tls
from tests.support.sandbox.agent import AgentProcess

VERSION = "2.0.1"
READ_ALL = 'path "*" { capabilities = ["read", "list"] }'


class Vault(AgentProcess):
    """KV version 1 is at `kv/`, and version 2 at `secret/`. At `mutual_url` it wants the certificate `client`."""

    def __init__(self, box):
        folder = box.folder / f"vault-{uuid4().hex[:8]}"
        self.tls = make_tls(folder.with_name(f"{folder.name}-tls"), mutual=False)
        self.client = make_tls(folder.with_name(f"{folder.name}-client"))
        self._mutual_address = f"127.0.0.1:{box.ports.one()}"
        self.mutual_url = f"https://{self._mutual_address}"
        shared = replace(box.host.consul.shared, tls=self.tls, network=None)
        super().__init__(shared, binaries.fetch("vault", VERSION), folder, {"ports": {"http": box.ports.one()}}, None)
        self.start()
        made = self.api.put("/v1/sys/init", {"secret_shares": 1, "secret_threshold": 1})
        self._key, self._management_token = made["keys"][0], made["root_token"]
        self.unseal()
        self.api.put("/v1/sys/mounts/kv", {"type": "kv"})
        self.mount_version_2("secret")

    @property
    def argv(self):
        return [str(self.binary), "server", f"-config={self.config_file}"]

    @property
    def environment(self):
        return super().environment | {"HOME": str(self.folder)}

    def write_config(self):
        files = {"tls_cert_file": str(self.tls.cert_file), "tls_key_file": str(self.tls.key_file)}
        mutual = {"tls_require_and_verify_client_cert": True, "tls_client_ca_file": str(self.client.ca_file)}
        listener = [
            {"tcp": {"address": f"127.0.0.1:{self.port}", **files}},
            {"tcp": {"address": self._mutual_address, **files, **mutual}},
        ]
        self.config_file.write_text(json.dumps({"storage": {"inmem": {}}, "listener": listener, "disable_mlock": True}))

    def wait_ready(self):
        self.until(lambda: self.api.get("/v1/sys/seal-status"), "to listen")

    def seal(self):
        self.api.put("/v1/sys/seal")

    def unseal(self):
        self.api.put("/v1/sys/unseal", {"key": self._key})
        self.until(lambda: self.api.get("/v1/sys/mounts"), "to be unsealed")

    def mount_version_2(self, path):
        self.api.put(f"/v1/sys/mounts/{path}", {"type": "kv", "options": {"version": "2"}})
        self.until(lambda: self.api.get(f"/v1/{path}/config"), "to set up the mount")

    def put(self, name, **fields):
        """Writes a new version of `secret/NAME`."""
        self.api.put(f"/v1/secret/data/{name}", {"data": fields})

    def set_policy(self, name, rules):
        self.api.put(f"/v1/sys/policies/acl/{name}", {"policy": rules})

    def create_token(self, rules=READ_ALL, *, policy=None):
        policy = policy or uuid4().hex
        self.set_policy(policy, rules)
        return self.api.put("/v1/auth/token/create", {"policies": [policy]})["auth"]["client_token"]

    def revoke(self, token):
        self.api.put("/v1/auth/token/revoke", {"token": token})

    def variables(self, token=None):
        token = token or self.create_token()
        return {"VAULT_ADDR": self.url, "VAULT_CACERT": str(self.tls.ca_file), "VAULT_TOKEN": token}


class VaultAgent(AgentProcess):
    """Logs in with AppRole, and again before each token ends. `sink` is the HCL of its sink."""

    def __init__(self, vault, sink, token_ttl):
        super().__init__(vault.shared, vault.binary, vault.folder / f"agent-{uuid4().hex[:8]}", {}, None)
        name = self.folder.name
        vault.set_policy(name, READ_ALL)
        vault.api.put(f"/v1/sys/auth/{name}", {"type": "approle"})
        role = f"/v1/auth/{name}/role/host"
        vault.api.put(role, {"token_policies": [name], "token_ttl": token_ttl, "token_max_ttl": token_ttl})
        (self.folder / "role-id").write_text(vault.api.get(f"{role}/role-id")["data"]["role_id"])
        (self.folder / "secret-id").write_text(vault.api.put(f"{role}/secret-id")["data"]["secret_id"])
        (self.folder / "agent.hcl").write_text(f"""
            vault {{
              address = "{vault.url}"
              ca_cert = "{vault.tls.ca_file}"
            }}
            auto_auth {{
              method "approle" {{
                mount_path = "auth/{name}"
                config = {{ role_id_file_path = "role-id", secret_id_file_path = "secret-id" }}
              }}
              {sink}
            }}
        """)

    @property
    def argv(self):
        return [str(self.binary), "agent", "-config=agent.hcl"]

    @property
    def environment(self):
        return super().environment | {"HOME": str(self.folder)}

    def wait_ready(self):
        self.until(lambda: "token written" in self.log, "to write its token")
