"""A daemon follows secrets on a real Vault. The leased ones are Consul tokens, so Consul says whether one is valid."""

import json
import re

import pytest

from reconciler.sandbox.api import ApiError
from tests.jobs.templates.declaring import becomes, has_rendered, hup, replace, reports, template, text_of
from tests.support.certificates import make_tls
from tests.support.cli import ROOT
from tests.support.proxy import Proxy
from tests.support.sandbox.vault import READ_ALL, VaultAgent
from tests.support.wait import consistently, eventually

NO_CREDS = 'path "consul/roles/*" { capabilities = ["read"] }'


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def pin(vault, task, name, out):
    """A task whose file is already right."""
    vault.put(name, pin="first")
    out.write_text("first")
    task.declare(hup(out, data=f'{{{{ (secret "secret/{name}").Data.data.pin }}}}'))


@pytest.fixture(scope="module")
def leased(vault, consul_only):
    """Returns a template that reads a new role with these times."""
    consul = consul_only.consul
    consul.api.put("/v1/acl/policy", {"Name": "leased", "Rules": ""})
    vault.api.put("/v1/sys/mounts/consul", {"type": "consul"})
    vault.api.put("/v1/consul/config/access", {"address": consul.server.url, "token": consul.management_token})

    def role(name, ttl, max_ttl):
        vault.api.put(f"/v1/consul/roles/{name}", {"consul_policies": "leased", "ttl": ttl, "max_ttl": max_ttl})
        return f'{{{{ with secret "consul/creds/{name}" }}}}{{{{ .Data.token }}}}{{{{ end }}}}'

    return role


@pytest.fixture
def is_valid(consul_only):
    def ask(token):
        try:
            return bool(consul_only.consul.api.using(token).get("/v1/acl/token/self"))
        except ApiError as error:
            assert error.status == 403
            return False

    return ask


def leases(vault, name):
    return vault.api.get(f"/v1/sys/leases/lookup/consul/creds/{name}/", list=True)["data"]["keys"]


def test_a_dry_run_and_doctor_make_no_credential(leased, vault, cli, task, start, name, out):
    task.declare(template(out, data=leased(name, "1h", "1h")))
    dry = cli("render", "--no-nomad", "--jobs", task.jobs, "--dry-run")
    assert dry.code == 0 and "a dry run does not read it" in dry.stderr
    assert "a dry run does not read it" in cli("doctor", "--no-nomad", "--jobs", task.jobs).stdout
    denied = cli(
        "render", "--no-nomad", "--jobs", task.jobs, "--dry-run", env=vault.variables(vault.create_token(NO_CREDS))
    )
    assert denied.code == 1 and f'path "consul/creds/{name}"' in denied.stderr
    daemon = start("--dry-run")
    eventually(lambda: "a dry run does not read it" in daemon.log)
    with pytest.raises(ApiError, match="404"):
        leases(vault, name)


@pytest.mark.full
def test_a_restart_of_the_daemon_keeps_the_lease_and_tells_no_task(leased, is_valid, vault, task, start, name, out):
    task.declare(hup(out, data=leased(name, "10m", "1h")))
    daemon = start()
    first = eventually(lambda: text_of(out))
    eventually(lambda: task.told)
    daemon.stop()
    has_rendered(start())
    assert text_of(out) == first and is_valid(first) and task.settled() == ["SIGHUP"]
    [lease] = leases(vault, name)
    renewed = vault.api.put("/v1/sys/leases/lookup", {"lease_id": f"consul/creds/{name}/{lease}"})
    assert renewed["data"]["last_renewal"]


def test_a_rotated_secret_reaches_the_file_and_signals_once(pin, vault, task, start, name, out):
    with Proxy(vault) as proxy:
        start(env={"VAULT_ADDR": proxy.url})

        def is_read_twice_more():
            reads = proxy.count("GET /v1/secret/data/")
            eventually(lambda: proxy.count("GET /v1/secret/data/") >= reads + 2)

        is_read_twice_more()
        assert task.told == []
        vault.put(name, pin="second")
        becomes(out, "second")
        eventually(lambda: task.told)
        is_read_twice_more()
        assert task.told == ["SIGHUP"]


def test_a_seal_a_refusal_and_a_deletion_each_keep_the_last_good_file(pin, vault, task, start, name, out):
    daemon = start(env={"VAULT_TOKEN": vault.create_token(policy=name)})
    for fault, words, mend in [
        (vault.seal, "Vault is sealed", vault.unseal),
        (lambda: vault.set_policy(name, "# Nothing."), "add to its policy", lambda: vault.set_policy(name, READ_ALL)),
        (lambda: vault.api.delete(f"/v1/secret/data/{name}"), "does not exist", lambda: vault.put(name, pin="first")),
    ]:
        fault()
        try:
            reports(daemon, words)
            assert text_of(out) == "first"
        finally:
            mend()
        reports(daemon)
    vault.put(name, pin="second")
    becomes(out, "second")
    assert eventually(lambda: task.told) == ["SIGHUP"]


def test_a_lease_is_renewed_and_replaced_before_its_end(leased, is_valid, vault, task, start, keys, name, out):
    keys.put("k", "0")
    both = out.with_name("both")
    secret = leased(name, "6s", "14s")
    task.declare(hup(out, data=secret), template(both, data=f"{secret} {keys.read('k')}"))
    start()
    first = eventually(lambda: text_of(out))
    for value in "12":
        keys.put("k", value)
        becomes(both, f"{first} {value}")
    [lease] = leases(vault, name)

    def last_renewal():
        lookup = vault.api.put("/v1/sys/leases/lookup", {"lease_id": f"consul/creds/{name}/{lease}"})
        return lookup["data"]["last_renewal"]

    eventually(last_renewal, "a renewal")
    assert text_of(out) == first

    def first_is_revoked():
        gone = not is_valid(first)
        if gone and text_of(out) == first:
            pytest.fail("the file held a revoked secret")
        return gone

    eventually(first_is_revoked)
    eventually(lambda: lease not in leases(vault, name), "Vault to drop the lease of the token that it has deleted")
    assert is_valid(text_of(out)) and len(leases(vault, name)) == 1
    assert eventually(lambda: task.told[1:]) == ["SIGHUP"]


def test_a_new_token_in_the_file_takes_over_the_leases(leased, is_valid, vault, task, start, configure, name, out):
    """Vault revokes a token's leases with it, however long they had left."""
    file, old = out.with_name("token"), vault.create_token()
    file.write_text(old)
    configure(f"token_file = {json.dumps(str(file))}")
    task.declare(template(out, data=leased(name, "1h", "1h")))
    daemon = start(env={"VAULT_TOKEN": None})
    first = eventually(lambda: text_of(out))

    replace(file, vault.create_token())
    eventually(lambda: text_of(out) != first)
    vault.revoke(old)
    eventually(lambda: not is_valid(first))
    assert is_valid(text_of(out))
    reports(daemon)


@pytest.mark.full
def test_secrets_stay_valid_while_vault_agent_replaces_the_token(leased, is_valid, vault, task, start, name, out):
    file, kv = out.with_name("token"), out.with_name("kv")
    [sink] = re.findall(r'sink "file" {.*?^   }', (ROOT / "docs/vault.md").read_text(), re.M | re.S)
    agent = VaultAgent(vault, sink.replace("/etc/consul-reconciler/tokens/vault.token", str(file)), token_ttl="15s")
    vault.put(name, pin="first")
    task.declare(hup(out, data=leased(name, "1h", "1h")), hup(kv, data=f'{{{{ (secret "secret/{name}").Data.data }}}}'))
    daemon = start(env={"VAULT_TOKEN": None, "VAULT_TOKEN_FILE": file})
    reports(daemon, "cannot be read")  # At a first boot, the daemon may start before the agent.
    agent.start()
    try:
        old_token, first = file.read_text(), eventually(lambda: text_of(out))
        reports(daemon)
        failures = daemon.log.count("template failed")
        eventually(lambda: task.told == ["SIGHUP"], "the signal for the first files")

        eventually(lambda: not is_valid(first), "the first token to end, and its lease with it")
        assert file.read_text() != old_token and is_valid(text_of(out)) and len(leases(vault, name)) == 1
        eventually(lambda: task.told == ["SIGHUP"] * 2, "one signal for the new secret")
        vault.put(name, pin="second")
        becomes(kv, "map[pin:second]")
        assert daemon.log.count("template failed") == failures
        assert old_token not in daemon.log and file.read_text() not in daemon.log
    finally:
        agent.stop()


@pytest.mark.full
def test_a_new_client_certificate_is_used_without_a_restart(pin, vault, start, name, out):
    own = make_tls(out.with_name("tls"))
    files = {"VAULT_CLIENT_CERT": own.cert_file, "VAULT_CLIENT_KEY": own.key_file}
    daemon = start(env={"VAULT_ADDR": vault.mutual_url, **files})
    reports(daemon, "present a certificate")
    vault.put(name, pin="second")
    replace(own.cert_file, vault.client.cert_file.read_text())
    replace(own.key_file, vault.client.key_file.read_text())
    becomes(out, "second")
    reports(daemon)


@pytest.mark.full
def test_a_lease_outlasts_a_bad_edit_and_a_seal(leased, is_valid, vault, task, start, name, out):
    source = out.with_name("source")
    source.write_text(secret := leased(name, "10s", "1h"))
    task.declare(template(out, source=source))
    daemon = start()
    first = eventually(lambda: text_of(out))

    replace(source, "{{ if }}")
    reports(daemon, "missing value")
    consistently(lambda: is_valid(first), "the secret in the last good file", seconds=12)
    replace(source, f"{secret}!")
    becomes(out, f"{first}!")

    vault.seal()
    try:
        reports(daemon, "Vault is sealed")
    finally:
        vault.unseal()
    reports(daemon)
    assert text_of(out) == f"{first}!" and is_valid(first)


@pytest.mark.full
def test_a_revoked_lease_is_replaced_at_its_next_renewal(leased, is_valid, vault, task, start, name, out):
    task.declare(template(out, data=leased(name, "6s", "1h")))
    start()
    first = eventually(lambda: text_of(out))
    vault.api.put(f"/v1/sys/leases/revoke-prefix/consul/creds/{name}")
    eventually(lambda: text_of(out) != first)
    assert is_valid(text_of(out))
