"""What `doctor` says of a healthy sandbox, and of tokens that fall short."""

import pytest

from reconciler.sandbox.jobs import web_job
from tests.doctor.diagnosis import diagnose, unique
from tests.support.policies import policy
from tests.support.proxy import Proxy, rewrite

READ_ALL = policy("consul-plan")


def test_a_healthy_host_has_no_fault_and_an_old_consul_is_only_a_warning(cluster, cli, run_job):
    run_job(web_job())
    found = diagnose(cli)
    assert not found.faults, found
    for name in ("consul", "nomad", "consul leader", "nomad leader", "consul token", "nomad token", "consul rights"):
        found.expect("ok", name)
    for name in ("nomad rights", "nomad version", "link", "clients", "ghosts", "registrations", "connections", "state"):
        found.expect("ok", name)
    found.expect("warning", "consul version", "1.7.3", "the token that registered it", "upgrade to 1.15.0")
    found.expect("skipped", "drain_on_shutdown", 'agent { policy = "read" }')

    text = cli("doctor")
    assert text.code == 0 and "fix: upgrade to 1.15.0" in text.stdout and "No faults, " in text.stdout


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


def test_tokens_near_expiry_and_management_tokens_are_warnings(cluster, cli):
    consul = cluster.consul.create_token(policy("consul-node"), ExpirationTTL="10m").secret
    nomad = cluster.nomad.create_token(policy("nomad-read"), ExpirationTTL="2h").secret
    found = diagnose(cli, CONSUL_HTTP_TOKEN=consul, NOMAD_TOKEN=nomad)
    found.expect("warning", "consul token", "expires in", "token_file").expect(
        "warning", "nomad token", "expires in 1h"
    )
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
    assert not diagnose(cli, CONSUL_HTTP_TOKEN=reader, CONSUL_RECONCILER_DRY_RUN="true").faults


def test_a_closer_nomad_rule_that_hides_a_namespace_is_named(cluster, cli, run_job):
    cluster.nomad.api.put(f"/v1/namespace/{(space := unique('team'))}", {"Name": space})
    run_job(web_job(Namespace=space))
    rules = f'{policy("nomad-read")}\nnamespace "{space}" {{ capabilities = ["list-jobs"] }}'
    found = diagnose(cli, NOMAD_TOKEN=cluster.nomad.create_token(rules).secret)
    found.expect("warning", "nomad rights", f'namespace "{space}" {{ capabilities = ["read-job"] }}')
    found.expect("fault", "pass", "may not read some allocations")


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


@pytest.mark.full
def test_a_consul_without_the_known_bugs_gets_no_warning(cluster, cli):
    """A stand-in: only the version in the real agent's answer is changed."""
    with Proxy(cluster.host.consul) as proxy:
        proxy.on("/v1/agent/self", rewrite(lambda me: me | {"Config": me["Config"] | {"Version": "1.21.3+ent"}}))
        diagnose(cli, CONSUL_HTTP_ADDR=proxy.url).expect("ok", "consul version", "1.21.3")


@pytest.mark.full
def test_a_token_for_one_namespace_or_some_services_is_a_warning_while_it_is_enough(cluster, cli):
    nomad = cluster.nomad.create_token(policy("nomad-read").replace('namespace "*"', 'namespace "default"')).secret
    consul = cluster.consul.create_token(f'{READ_ALL}\nservice_prefix "nomad" {{ policy = "write" }}').secret
    found = diagnose(cli, NOMAD_TOKEN=nomad, CONSUL_HTTP_TOKEN=consul)
    found.expect("warning", "nomad rights", "only the namespaces default", 'namespace "*"')
    assert not found.expect("warning", "consul rights", "not those of every service", "`include`").faults


@pytest.mark.full
def test_a_host_with_declared_jobs_needs_write_on_their_names_only(cluster, cli, tmp_path):
    (jobs := tmp_path / "jobs").mkdir(0o755)
    task = 'task "t" {\ndriver = "command"\nconfig { running = ["true"] }\nservice { name = "web" }\n}'
    (jobs / "edge.hcl").write_text(f'job "edge" {{\ngroup "g" {{\n{task}\n}}\n}}\n')
    args, enough = ("--no-nomad", "--jobs", jobs), cluster.consul.create_token(policy("consul-declared")).secret
    assert not diagnose(cli, *args, CONSUL_HTTP_TOKEN=enough).expect("ok", "job files").faults
    found = diagnose(cli, *args, CONSUL_HTTP_TOKEN=cluster.consul.create_token(READ_ALL).secret)
    found.expect("fault", "consul rights", 'service "web" { policy = "write" }')
