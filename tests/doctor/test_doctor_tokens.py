"""What `doctor` says of a healthy sandbox, and of tokens that fall short."""

import pytest

from tests.doctor.diagnosis import diagnose, diagnose_under, unique
from tests.support.needs import needs
from tests.support.policies import policy
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import group, job, task, web_job
from tests.support.wait import eventually

READ_ALL = policy("consul-plan")


def test_a_healthy_host_has_no_fault_and_an_old_consul_is_only_a_warning(cluster, cli, run_job):
    run_job(web_job())
    found = diagnose(cli)
    assert not found.faults, found
    for name in ("consul", "nomad", "consul leader", "nomad leader", "consul token", "nomad token", "consul rights"):
        found.expect("ok", name)
    for name in ("nomad rights", "nomad version", "link", "clients", "ghosts", "registrations", "connections", "state"):
        found.expect("ok", name)
    if old := cluster.consul.version < (1, 15):
        found.expect("warning", "consul version", "the token that registered it", "upgrade to 1.15.0")
    found.expect("warning" if old else "ok", "consul version", cluster.consul.release)
    found.expect("skipped", "drain_on_shutdown", 'agent { policy = "read" }')

    text = cli("doctor")
    assert text.code == 0 and ("fix: upgrade to 1.15.0" in text.stdout) == old and "No faults, " in text.stdout


def test_doctor_only_reads(cluster, cli):
    with Proxy(cluster.host.consul) as consul, Proxy(cluster.host.nomad) as nomad:
        diagnose(cli, "--restore-eligibility", CONSUL_HTTP_ADDR=consul.url, NOMAD_ADDR=nomad.url)
    others = {str(request) for request in (*consul.requests, *nomad.requests) if request.method != "GET"}
    assert others == {"POST /v1/internal/acl/authorize"} and nomad.requests
    assert not cli.state_dir.exists()


def test_either_agent_can_be_left_out(cluster, cli):
    closed = f"http://127.0.0.1:{cluster.ports.one()}"
    assert not diagnose(cli, "--no-nomad", NOMAD_ADDR=closed).expect("ok", "consul rights").faults
    assert not diagnose(cli, "--no-consul", CONSUL_HTTP_ADDR=closed).expect("ok", "nomad version").faults


def test_cluster_scope_asks_for_the_lock_too(cluster, cli):
    found = diagnose(cli, "--scope", "cluster").expect("ok", "link", "1 of 1")
    found.expect("warning", "consul rights", 'session_prefix "" { policy = "write" }', "consul-reconciler/leader/")
    token = cluster.consul.create_token(policy("consul-cluster")).secret
    found = diagnose(cli, "--scope", "cluster", CONSUL_HTTP_TOKEN=token)
    assert not found.faults and not found.said("warning", "consul rights"), found


@pytest.mark.full
def test_revoking_tokens_needs_acl_write_and_only_in_cluster_scope(cluster, cli):
    revoking = ("--scope", "cluster", "--revoke-tokens")
    short = cluster.consul.create_token(policy("consul-cluster")).secret
    found = diagnose(cli, *revoking, CONSUL_HTTP_TOKEN=short)
    assert found.expect("fault", "consul rights", "cannot revoke tokens", 'acl = "write"').faults == {"consul rights"}
    assert not diagnose(cli, "--revoke-tokens", CONSUL_HTTP_TOKEN=short).faults

    enough = cluster.consul.create_token(policy("consul-cluster", "consul-revoke-tokens")).secret
    found = diagnose(cli, *revoking, CONSUL_HTTP_TOKEN=enough).expect("ok", "consul rights", "revoke tokens")
    assert not found.faults and not found.said("warning", "consul rights"), found
    found = diagnose(cli, "--scope", "cluster", CONSUL_HTTP_TOKEN=enough)
    found.expect("warning", "consul rights", "may write ACLs", "consul-cluster.hcl")


@pytest.mark.full
def test_cluster_scope_names_a_configured_lock_key_and_needs_every_node(cluster, cli, tmp_path):
    (config := tmp_path / "config.toml").write_text('scope = "cluster"\n[cluster]\nlock_key = "locks/reconciler"')
    token = cluster.consul.create_token(policy("consul-cluster").replace('node_prefix ""', 'node "host1"')).secret
    found = diagnose(cli, "--config", config, CONSUL_HTTP_TOKEN=token)
    found.expect("warning", "consul rights", 'key "locks/reconciler" { policy = "write" }')
    found.expect("fault", "consul rights", "cannot read every node", 'node_prefix "" { policy = "read" }')


@pytest.mark.full
def test_a_workload_identity_is_judged_by_its_jobs_policies_until_its_allocation_ends(cluster, cli, run_job):
    [allocation] = run_job(own := job(unique("reconciler"), group(tasks=[task(Identity={"File": True})])))
    # A link, since the socket's own path is too long to connect to.
    (secrets := cli.folder / "secrets").symlink_to(
        cluster.host.nomad.data_dir / "alloc" / allocation["ID"] / "server" / "secrets"
    )
    identity, api = {"NOMAD_TOKEN_FILE": secrets / "nomad_token"}, {"NOMAD_ADDR": f"unix://{secrets}/api.sock"}
    found = diagnose(cli, **identity).expect("ok", "nomad token", "a workload identity")
    found.expect("fault", "nomad rights", "cannot read nodes", "cannot read allocations")

    attached = {
        "Name": own["ID"],
        "Rules": policy("nomad-read"),
        "JobACL": {"Namespace": "default", "JobID": own["ID"]},
    }
    cluster.nomad.api.put(f"/v1/acl/policy/{own['ID']}", attached)
    found = diagnose(cli, "--restore-eligibility", **identity, **api).expect("ok", "nomad leader").expect("ok", "link")
    assert not found.expect("skipped", "nomad rights", 'node { policy = "write" }').faults
    diagnose(cli, **api, NOMAD_TOKEN=None).expect("fault", "nomad", "401", "api.sock needs a valid token")

    ended = (secrets / "nomad_token").read_text()
    cluster.nomad.stop_job(own)
    cluster.nomad.wait_for(own, "complete")
    assert diagnose(cli, NOMAD_TOKEN=ended).expect("fault", "nomad token", "expired").faults == {"nomad token"}


@pytest.mark.full
def test_a_nomad_token_that_has_expired_is_a_fault(new_sandbox, new_cli, nomad_version):
    box = new_sandbox(nomad_version=nomad_version, server_config={"acl": {"token_min_expiration_ttl": "1s"}})
    cli, token = new_cli(box), box.nomad.create_token(policy("nomad-read"), ExpirationTTL="1s").secret
    eventually(lambda: cli("plan", env={"NOMAD_TOKEN": token}).code == 1, "the token to expire")
    assert diagnose(cli, NOMAD_TOKEN=token).expect("fault", "nomad token", "expired").faults == {"nomad token"}


def test_revoked_tokens_are_named_as_such(cluster, cli):
    consul, nomad = cluster.consul.create_token(READ_ALL), cluster.nomad.create_token(policy("nomad-read"))
    cluster.consul.revoke(consul)
    cluster.nomad.revoke(nomad)
    found = diagnose(cli, CONSUL_HTTP_TOKEN=consul.secret, NOMAD_TOKEN=nomad.secret)
    found.expect("fault", "consul token", "revoked").expect("fault", "nomad token", "revoked")
    assert found.faults == {"consul token", "nomad token"}


def test_with_no_tokens_every_missing_rule_is_named(cli):
    found = diagnose(cli, CONSUL_HTTP_TOKEN=None, NOMAD_TOKEN=None)
    found.expect(
        "fault", "consul rights", 'agent_prefix "" { policy = "read" }', 'service_prefix "" { policy = "write" }'
    )
    found.expect("fault", "nomad rights", 'node { policy = "read" }', 'namespace "*" { capabilities = ["read-job"] }')


def test_a_token_file_that_is_missing_or_open_to_all_is_reported(cluster, cli, tmp_path):
    tmp_path.chmod(0o755)
    (path := tmp_path / "nomad.token").write_text(cluster.nomad.reconciler_token)
    path.chmod(0o644)
    found = diagnose(cli, CONSUL_HTTP_TOKEN_FILE=tmp_path / "none", NOMAD_TOKEN_FILE=path)
    found.expect("ok", "consul leader").expect("fault", "consul token", "none cannot be read")
    found.expect("warning", "nomad token", f"chmod o-r {path}")

    path.write_text(cluster.nomad.reconciler_token[:20])
    (tmp_path / "consul.token").write_text(f"token = {cluster.consul.reconciler_token}")
    found = diagnose(cli, CONSUL_HTTP_TOKEN_FILE=tmp_path / "consul.token", NOMAD_TOKEN_FILE=path)
    found.expect("fault", "consul token", "holds more than a token").expect("fault", "nomad token", "half-written")


@pytest.mark.full
def test_tokens_near_expiry_and_management_tokens_are_warnings(cluster, cli, tmp_path):
    consul = cluster.consul.create_token(policy("consul-node"), ExpirationTTL="10m").secret
    nomad = cluster.nomad.create_token(policy("nomad-read"), ExpirationTTL="2h").secret
    (file := tmp_path / "nomad.token").write_text(nomad)
    found = diagnose(cli, CONSUL_HTTP_TOKEN=consul, NOMAD_TOKEN_FILE=file)
    found.expect("warning", "consul token", "expires in", "use token_file")
    found.expect("warning", "nomad token", "expires in 1h", f"replace it in {file}")
    assert not found.faults

    found = diagnose(cli, CONSUL_HTTP_TOKEN=cluster.consul.management_token, NOMAD_TOKEN=cluster.nomad.management_token)
    found.expect("warning", "consul rights", "consul-node.hcl").expect("warning", "nomad rights", "nomad-read.hcl")
    assert not found.faults


def test_a_service_that_the_token_may_not_write_is_named_with_its_rule(cluster, cli, run_job):
    run_job(web_job(name := unique("web")))
    rules = f'{READ_ALL}\nservice_prefix "nomad" {{ policy = "write" }}\nservice "{name}" {{ policy = "write" }}'
    found = diagnose(cli, CONSUL_HTTP_TOKEN=cluster.consul.create_token(rules).secret)
    found.expect("fault", "consul rights", f'service "{name}-group" {{ policy = "write" }}')

    reader = cluster.consul.create_token(READ_ALL).secret
    diagnose(cli, CONSUL_HTTP_TOKEN=reader).expect("fault", "consul rights", "only serves `plan`")
    found = diagnose(cli, CONSUL_HTTP_TOKEN=reader, CONSUL_RECONCILER_DRY_RUN="true")
    assert not found.expect("warning", "consul rights", "only serves `plan`").faults


def test_a_closer_nomad_rule_that_hides_a_namespace_is_named(cluster, cli, run_job):
    cluster.nomad.api.put(f"/v1/namespace/{(space := unique('team'))}", {"Name": space})
    run_job(web_job(Namespace=space))
    rules = f'{policy("nomad-read")}\nnamespace "{space}" {{ capabilities = ["list-jobs"] }}'
    found = diagnose(cli, NOMAD_TOKEN=cluster.nomad.create_token(rules).secret)
    found.expect("warning", "nomad rights", f'namespace "{space}" {{ capabilities = ["read-job"] }}')
    found.expect("fault", "pass", "may not read some allocations")

    denied = cluster.nomad.create_token(f'{policy("nomad-read")}\nnamespace "{space}" {{ policy = "deny" }}').secret
    diagnose(cli, NOMAD_TOKEN=denied).expect("warning", "nomad rights", f"the namespace {space}", "drop the `deny`")


@pytest.mark.full
def test_restoring_eligibility_needs_node_write_which_may_come_from_a_role(cluster, cli):
    diagnose(cli, "--restore-eligibility").expect("fault", "nomad rights", 'node { policy = "write" }')
    drains = cluster.nomad.create_token(policy("nomad-drain")).policy
    role = cluster.nomad.api.put("/v1/acl/role", {"Name": unique("role"), "Policies": [{"Name": drains}]})
    token = cluster.nomad.api.put("/v1/acl/token", {"Type": "client", "Roles": [{"ID": role["ID"]}]})["SecretID"]
    assert not diagnose(cli, "--restore-eligibility", NOMAD_TOKEN=token).expect("ok", "nomad rights", "drain").faults


def test_a_pause_and_a_state_folder_that_cannot_be_used_are_warnings(cluster, cli, tmp_path):
    (tmp_path / "file").touch()
    cluster.consul.api.put("/v1/kv/consul-reconciler/paused", b"")
    try:
        found = diagnose(cli, "--state-dir", tmp_path / "file" / "state")
    finally:
        cluster.consul.api.delete("/v1/kv/consul-reconciler/paused")
    assert not found.expect("warning", "brakes", "consul kv delete").expect("warning", "state", "--state-dir").faults


def test_a_corrupt_state_file_is_a_warning(cli):
    cli.state_dir.mkdir()
    (cli.state_dir / "state.db").write_text("not a database" * 100)
    assert not diagnose(cli).expect("warning", "state", "state.db cannot be read", "--state-dir").faults


@pytest.mark.full
def test_a_state_file_that_cannot_be_written_is_a_warning_although_its_folder_can(cli):
    needs("root")
    assert cli("sync").code == 0
    diagnose(cli).expect("ok", "state", "can be used")
    file = cli.state_dir / "state.db"
    read_only = ("unshare", "--mount", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', file)
    diagnose_under(read_only, cli).expect("warning", "state", f"{file} cannot be written")


@pytest.mark.full
def test_a_token_for_one_namespace_or_some_services_is_a_warning_while_it_is_enough(cluster, cli):
    nomad = cluster.nomad.create_token(policy("nomad-read").replace('namespace "*"', 'namespace "default"')).secret
    consul = cluster.consul.create_token(f'{READ_ALL}\nservice_prefix "nomad" {{ policy = "write" }}').secret
    found = diagnose(cli, NOMAD_TOKEN=nomad, CONSUL_HTTP_TOKEN=consul)
    found.expect("warning", "nomad rights", "only the namespaces default", 'namespace "*"')
    assert not found.expect("warning", "consul rights", "not those of every service", "`include`").faults
