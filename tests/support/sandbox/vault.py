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
    """KV version 1 is at `kv/`, and version 2 at `secret/`."""

    def __init__(self, box):
        folder = box.folder / f"vault-{uuid4().hex[:8]}"
        self.tls = make_tls(folder.with_name(f"{folder.name}-tls"), mutual=False)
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
        listener = {"tcp": {"address": f"127.0.0.1:{self.port}", **files}}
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
