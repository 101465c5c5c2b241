"""A template reads Consul and Vault with its task's own tokens. Real workload identity."""

import pytest

from tests.jobs.apply.edited_job import client_tokens
from tests.jobs.templates.declaring import tokens
from tests.support.sandbox.vault import Vault
from tests.support.wait import eventually

pytestmark = pytest.mark.full


def start(box, new_cli, app, **env):
    daemon = new_cli(box, env=env).daemon("--templates")
    eventually(lambda: "current" in app.apply("any", "--dry-run").stdout, "the daemon's first report")
    return daemon


def test_a_task_reads_consul_with_its_own_token_and_one_without_gets_no_more_than_anyone(
    new_sandbox, new_cli, new_app, tmp_path
):
    box = new_sandbox(workload_identity=True)
    box.consul.api.put("/v1/kv/colour", b"blue")
    own, bare, text = new_app(box), new_app(box), '{{ key "colour" }}'
    own.run("one", in_task="consul {}")
    bare.run("one")
    with start(box, new_cli, own, **client_tokens(box)):
        own.applies(text)
        box.consul.api.put("/v1/kv/colour", b"red")
        own.has_read("red")

    with start(box, new_cli, bare, **tokens(box)):  # This daemon may read every key.
        bare.path(bare.ids[0], "secrets/consul_token").symlink_to(own.path(own.ids[0], "secrets/consul_token"))
        refused = bare.apply(text)
        assert refused.code == 1 and "the task has no Consul token" in refused.stderr and bare.reads() == [["one"]]

    (config := tmp_path / "config.toml").write_text(f'trusted_jobs = ["{bare.name}"]')
    start(box, new_cli, bare, **tokens(box), CONSUL_RECONCILER_CONFIG=config)
    bare.applies(text)
    assert bare.reads() == [["one", "red"]]


def test_a_task_reads_vault_with_its_own_token_and_never_the_daemons(new_sandbox, new_cli, new_app):
    box = new_sandbox(start=False)
    box.consul.server.start()
    vault = Vault(box)
    for agent in (box.nomad.server, box.host.nomad):
        identity = {"default_identity": {"aud": ["vault.io"], "ttl": "1h"}} if agent is box.nomad.server else {}
        agent.config["vault"] = {"enabled": True, "address": vault.url, "ca_file": str(vault.tls.ca_file), **identity}
        agent.write_config()
    box.start()
    vault.api.put("/v1/sys/auth/jwt-nomad", {"type": "jwt"})
    jwks = f"{box.nomad.server.url}/.well-known/jwks.json"
    vault.api.put("/v1/auth/jwt-nomad/config", {"jwks_url": jwks, "default_role": "workloads"})
    role = {"role_type": "jwt", "bound_audiences": ["vault.io"], "user_claim": "nomad_job_id", "token_period": "30m"}
    vault.api.put("/v1/auth/jwt-nomad/role/workloads", role | {"token_policies": ["tasks"]})
    vault.set_policy("tasks", 'path "secret/data/mine" { capabilities = ["read"] }')
    for name in ("mine", "theirs"):
        vault.put(name, pin=f"pin of {name}")

    def reading(name):
        return f'{{{{ (secret "secret/{name}").Data.data.pin }}}}'

    own, bare = new_app(box), new_app(box)
    own.run("one", in_task="vault { disable_file = true }")
    bare.run("one")
    start(box, new_cli, own, **client_tokens(box), **vault.variables())
    own.applies(reading("mine"))
    assert "the task's Vault token is denied" in own.apply(reading("theirs")).stderr
    assert "the task has no Vault token" in bare.apply(reading("mine")).stderr
    assert (own.reads(), bare.reads()) == ([["one", "pin of mine"]], [["one"]])
