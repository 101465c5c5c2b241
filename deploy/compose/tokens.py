"""Bootstraps one agent's ACLs, and gives each container of docker-compose.yml its token. Safe to run again.

Usage: tokens.py POLICY_FOLDER TOKEN_FOLDER consul|nomad
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

ADDRESSES = {"consul": "http://127.0.0.1:8500", "nomad": "http://127.0.0.1:4646"}
PATIENCE = 120  # Seconds, for an agent that is still starting.


class Agent:
    def __init__(self, name: str, policies: Path, tokens: Path) -> None:
        self.name, self.policies, self.tokens = name, policies, tokens
        self.management = ""

    def call(self, path: str, body: object = None, method: str = "PUT") -> Any:
        headers = {"Authorization": f"Bearer {self.management}"} if self.management else {}
        data = None if body is None else json.dumps(body).encode()
        request = Request(ADDRESSES[self.name] + path, data, headers, method=method)
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
                    return json.loads(response.read() or "null")
            except OSError as error:
                if time.monotonic() > deadline:
                    sys.exit(f"{self.name}: {path}: {error}; `docker compose down --volumes` starts afresh")
                time.sleep(0.5)

    def keep(self, holder: str, create: Callable[[], Any], mode: int = 0o644) -> str:
        """Each holder has a volume of its own, and its image a user of its own."""
        file = self.tokens / holder / f"{self.name}.token"
        if not file.exists():
            secret = create()["SecretID"]
            file.touch(mode)
            file.write_text(secret)
        return file.read_text()

    def bootstrap(self) -> None:
        self.management = self.keep("management", lambda: self.call("/v1/acl/bootstrap"), 0o600)

    def issue(self, holder: str, policy: str) -> str:
        def create() -> Any:
            document = {"Name": policy, "Rules": (self.policies / f"{policy}.hcl").read_text()}
            if self.name == "nomad":
                self.call(f"/v1/acl/policy/{policy}", document)
                return self.call("/v1/acl/token", {"Name": holder, "Type": "client", "Policies": [policy]})
            if all(known["Name"] != policy for known in self.call("/v1/acl/policies", method="GET")):
                self.call("/v1/acl/policy", document)
            return self.call("/v1/acl/token", {"Description": holder, "Policies": [{"Name": policy}]})

        return self.keep(holder, create)


def set_up_consul(consul: Agent) -> None:
    token = consul.issue("nomad", "consul-agents")
    (consul.tokens / "nomad" / "consul.json").write_text(json.dumps({"consul": {"token": token}}))
    consul.call("/v1/agent/token/agent", {"Token": token})
    consul.issue("reconciler", "consul-node")
    consul.issue("prometheus", "consul-prometheus")
    # In the agent's own configuration the service would need a token that does not exist yet.
    service = {"Name": "consul-reconciler", "Port": 9746, "Tags": ["node"]}
    check = {"HTTP": "http://127.0.0.1:9746/health", "Interval": "10s", "Timeout": "5s"}
    consul.call("/v1/agent/service/register", {**service, "Check": check})


def main(policies: str, tokens: str, name: str) -> None:
    agent = Agent(name, Path(policies), Path(tokens))
    agent.bootstrap()
    if name == "consul":
        set_up_consul(agent)
    else:
        agent.issue("reconciler", "nomad-read")
        # A client that registers before the server has its keyring backs off for a long time.
        while not agent.call("/.well-known/jwks.json", method="GET")["keys"]:
            time.sleep(0.5)
    print(f"{name}: the tokens are in place")


if __name__ == "__main__":
    main(*sys.argv[1:])
