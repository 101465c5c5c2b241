"""The Vault Agent example of docs/acls.md as it is written, but with short leases, on a real Vault.

It runs on a host with containers for the sake of its private /etc, its users and its network.
"""

import subprocess
from pathlib import Path
from uuid import uuid4

import pytest

from reconciler.sandbox import binaries
from reconciler.sandbox.api import ApiError
from tests.support.cluster_scope import finished_allocation
from tests.support.ghosts import make_nomad_ghost
from tests.support.manual import examples, run_script
from tests.support.policies import policy
from tests.support.sandbox.jobs import shaped_job
from tests.support.unprivileged import USER
from tests.support.wait import eventually

pytestmark = pytest.mark.full

SECTION = ("acls.md", "With Vault Agent")

# What the example assumes. The units' group is that of the user whom the sandbox runs the daemon as.
ASSUMED = f"""
useradd --system --no-log-init --no-create-home vault
groupadd --non-unique --gid {USER.pw_gid} consul-reconciler
vault secrets enable consul
vault secrets enable nomad
printf %s "$CONSUL_MANAGEMENT" | vault write consul/config/access address="$CONSUL" token=-
printf %s "$NOMAD_MANAGEMENT" | vault write nomad/config/access address="$NOMAD" token=-
vault auth enable approle
vault write auth/approle/role/host token_policies=consul-reconciler
vault read -field=role_id auth/approle/role/host/role-id >role-id
vault write -force -field=secret_id auth/approle/role/host/secret-id >secret-id
"""

LOGIN = """
auto_auth {
  method "approle" {
    config = {
      role_id_file_path                   = "role-id"
      secret_id_file_path                 = "secret-id"
      remove_secret_id_file_after_reading = false
    }
  }
}
"""


def test_the_daemon_goes_on_removing_after_vault_has_replaced_and_revoked_both_tokens(new_sandbox, new_cli):
    vault = binaries.fetch("vault", "2.0.1")
    box = new_sandbox(containers=True)
    machine = box.host.machine
    (folder := box.folder / "vault").mkdir()
    box.consul.api.put("/v1/acl/policy", {"Name": "consul-reconciler-node", "Rules": policy("consul-node")})
    reading = {"Name": "consul-reconciler-read", "Rules": policy("nomad-read")}
    box.nomad.api.put(f"/v1/acl/policy/{reading['Name']}", reading)
    anybody = {"PATH": f"/run/vault:{machine.environment['PATH']}", "VAULT_ADDR": "http://127.0.0.1:8200"}
    operator = anybody | {"VAULT_TOKEN": str(uuid4())}

    def run(script, **env):
        return run_script(machine, script, cwd="/run/vault", env=operator | env)

    def start(name, command, env):
        with (folder / f"{name}.log").open("w") as log:
            argv = ["env", "--chdir=/run/vault", *command.split()]
            machine.popen(argv, env=machine.environment | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    # The user `vault` cannot reach the cache.
    run_script(machine, f"mkdir /run/vault && touch /run/vault/vault && mount --bind {vault} /run/vault/vault")
    start(
        "server",
        "vault server -dev -dev-no-store-token",
        anybody | {"VAULT_DEV_ROOT_TOKEN_ID": operator["VAULT_TOKEN"]},
    )
    eventually(lambda: run("vault token lookup || true"), "Vault to start", interval=1, timeout=120)
    agents = {"CONSUL": box.consul, "NOMAD": box.nomad}
    run(
        ASSUMED,
        **{name: agent.server.url for name, agent in agents.items()},
        **{f"{name}_MANAGEMENT": agent.management_token for name, agent in agents.items()},
    )
    live, finished = box.entries(*box.run_job(shaped_job("raw_exec"))), finished_allocation(box)

    for script in examples(*SECTION):
        run(script.replace("ttl=72h max_ttl=720h", "ttl=10s max_ttl=20s"))
    root = Path(f"/proc/{machine.pid}/root")
    (root / "run/vault/agent.hcl").write_text(LOGIN + examples(*SECTION, "hcl")[0])
    (root / "etc/consul-reconciler/config.toml").write_text(examples(*SECTION, "toml")[0])
    start("agent", "setpriv --reuid=vault --regid=vault --clear-groups vault agent -config=agent.hcl", anybody)

    def tokens():
        return {name: (root / f"etc/consul-reconciler/tokens/{name.lower()}.token").read_text() for name in agents}

    def is_revoked(name, token):
        try:
            agents[name].api.using(token).get("/v1/acl/token/self")
        except ApiError as error:
            return error.status in (403, 404)
        return False

    def see_a_removal(name):
        ghost = make_nomad_ghost(box, f"_nomad-task-{finished}-server-{name}-http", name)
        eventually(lambda: ghost not in box.consul.catalog("host1"), f"the entry of {name} to go")

    eventually(tokens, "Vault Agent to write the tokens")
    cli = new_cli(box, box.host, env=dict.fromkeys(["CONSUL_HTTP_TOKEN", "NOMAD_TOKEN", "CONSUL_RECONCILER_CONFIG"]))
    daemon = cli.daemon("--interval", "2s")
    first = tokens()
    see_a_removal("before")
    eventually(lambda: all(is_revoked(*token) for token in first.items()), "Vault to revoke both tokens")
    see_a_removal("after")

    daemon.wait_healthy()
    assert {record["service"] for record in cli("history", "--json").json["records"]} == {"before", "after"}
    assert live <= box.consul.catalog("host1").keys()
    assert not [token for token in (*first.values(), *tokens().values()) if token in daemon.log]
