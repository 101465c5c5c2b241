"""Each finding about the agents, on a sandbox that is really broken that way."""

import json
import signal
import socket
import subprocess
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from reconciler.sandbox.api import Tls
from reconciler.sandbox.cluster import Host
from reconciler.sandbox.jobs import web_job
from tests.doctor.diagnosis import Diagnosis, diagnose
from tests.support.certificates import NAMES, make_tls
from tests.support.needs import needs
from tests.support.policies import policy
from tests.support.wait import eventually


def test_an_address_that_does_not_answer_is_a_fault_unless_another_does(cluster, cli, tmp_path):
    closed = f"http://127.0.0.1:{cluster.ports.one()}"
    found = diagnose(cli, CONSUL_HTTP_ADDR=closed, NOMAD_ADDR=closed)
    found.expect("fault", "consul", "connection refused", "CONSUL_HTTP_ADDR").expect("fault", "nomad", "NOMAD_ADDR")
    assert found.faults == {"consul", "nomad"}

    (config := tmp_path / "config.toml").write_text(f'[nomad]\naddresses = ["{closed}", "{cluster.host.nomad.url}"]')
    assert not diagnose(cli, "--config", config, NOMAD_ADDR=None).expect("warning", "nomad", closed).faults


def test_each_mistake_with_tls_is_told_apart(new_sandbox, new_cli, tmp_path):
    authority, tls = trustme.CA(), Tls(tmp_path / "ca.pem", tmp_path / "cert.pem", tmp_path / "key.pem")
    leaf = authority.issue_cert(*NAMES, not_after=datetime.now(UTC) + timedelta(hours=49))
    authority.cert_pem.write_to_path(tls.ca_file)
    leaf.cert_chain_pems[0].write_to_path(tls.cert_file)
    leaf.private_key_pem.write_to_path(tls.key_file)
    box = new_sandbox(tls=tls)
    cli = new_cli(box)

    found = diagnose(cli, NOMAD_SKIP_VERIFY="true").expect("warning", "nomad tls", "not verified")
    found.expect("warning", "consul tls", f"{box.host.consul.url} expires in 48h", f"{tls.cert_file} expires in 48h")
    assert not found.faults

    found = diagnose(cli, CONSUL_CACERT=make_tls(tmp_path / "other").ca_file, NOMAD_TLS_SERVER_NAME="wrong.example")
    found.expect("fault", "consul tls", "not trusted", "CONSUL_CACERT").expect("fault", "nomad tls", "TLS_SERVER_NAME")

    plain = box.host.consul.url.replace("https", "http")
    found = diagnose(cli, CONSUL_HTTP_ADDR=plain, NOMAD_CLIENT_CERT=None, NOMAD_CLIENT_KEY=None)
    # Whether the alert or the reset arrives first is a matter of timing; both name the fix.
    assert "https://" in found.said("fault", "consul tls") + found.said("fault", "consul"), found
    assert "NOMAD_CLIENT_CERT" in found.said("fault", "nomad tls") + found.said("fault", "nomad"), found


def test_plain_http_to_another_address_than_loopback_is_a_warning(cluster, cli):
    # Linux sends this address to the host itself.
    found = diagnose(cli, CONSUL_HTTP_ADDR=f"http://0.0.0.0:{cluster.host.consul.port}")
    found.expect("warning", "consul tls", "in the clear")


@pytest.mark.full
def test_agents_that_have_lost_their_servers_answer_and_have_no_leader(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    cli = new_cli(box)
    box.consul.server.kill()
    box.nomad.server.kill()
    found = diagnose(cli).expect("ok", "consul").expect("ok", "nomad")
    found.expect("fault", "consul leader", "quorum").expect("fault", "nomad leader", "quorum")


def test_connections_near_and_at_the_limit_get_a_cure_that_works(new_sandbox, new_cli):
    box = new_sandbox(nomad=False)
    agent, cli = box.host.consul, new_cli(box)
    with ExitStack() as held:

        def hold(count):
            for _ in range(count):
                held.enter_context(socket.create_connection(("127.0.0.1", agent.port)))

        hold(170)
        found = diagnose(cli, "--no-nomad")
        assert not found.expect("warning", "connections", "limit is 200", "http_max_conns_per_client = 400").faults
        hold(40)
        found = diagnose(cli, "--no-nomad").expect("fault", "consul", "closed the connection")
        found.expect("fault", "connections", "127.0.0.1 holds 200", "http_max_conns_per_client = 400")

        agent.config["limits"] = {"http_max_conns_per_client": 400}
        agent.write_config()
        agent.send(signal.SIGHUP)
        eventually(lambda: agent.api.get("/v1/status/leader"), "the agent to take another connection")
        hold(100)
        assert not diagnose(cli, "--no-nomad").expect("ok", "connections").faults


def test_a_revoked_token_of_nomads_is_named_behind_ghosts_and_missing_services(new_sandbox, new_cli, nomad_version):
    box = new_sandbox(nomad_version=nomad_version)
    cli, client = new_cli(box), box.host.nomad
    stale = box.entries(*box.run_job(old := web_job("old")))
    box.consul.revoke(client.consul_token)
    box.nomad.stop_job(old)
    box.nomad.submit(new := web_job("new"))
    box.nomad.wait_for(old, "complete")
    box.nomad.wait_for(new, "running")
    for entry in stale:
        box.host.consul.api.put(f"/v1/agent/service/deregister/{entry}")

    found = diagnose(cli).expect("warning", "entries", "2 of", "stale")
    found.expect("fault", "ghosts", "old, old-group", "the token that registered each, which was probably", "`sync`")
    found.expect("fault", "registrations", "new, new-group", 'service "new" { policy = "write" }')
    if nomad_version == "1.6.3":
        found.expect("warning", "nomad version", "registers nothing more", "upgrade to 1.9.1")

    client.restart()
    eventually(lambda: "unique.consul.name" not in client.node()["Attributes"], "the node to lose its attributes")
    diagnose(cli).expect("fault", "link", "cannot read its Consul agent", "own Consul token")


def test_someone_elses_ghost_and_an_entry_that_the_agent_cannot_sync_are_found(new_sandbox, new_cli):
    box = new_sandbox(nomad=False)
    agent, cli = box.host.consul, new_cli(box)
    box.consul.make_ghost(agent, "billing;1", "billing")
    token = box.consul.create_token('service "search" { policy = "write" }')
    agent.register("search-1", "search", token=token.secret)
    box.consul.revoke(token)
    box.consul.api.put("/v1/catalog/deregister", {"Node": agent.name, "ServiceID": "search-1"})
    found = diagnose(cli, "--no-nomad").expect("fault", "ghosts", "consul-reconciler remove 'billing;1'")
    logged = "Service deregistration blocked by ACLs"
    assert logged in found.said("fault", "ghosts") and logged in agent.log
    found.expect("fault", "registrations", "holds search and has not put it in the catalog")


def test_the_wrong_nomad_cluster_and_two_clients_on_one_agent_are_faults(new_sandbox, new_cli):
    box = new_sandbox()
    cli, other = new_cli(box), box.add_region()
    wrong = {"NOMAD_ADDR": other.server.url, "NOMAD_TOKEN": other.reconciler_token}
    diagnose(cli, **wrong).expect("fault", "link", "no client of this Nomad region", "NOMAD_ADDR")
    diagnose(cli, "--scope", "cluster", **wrong).expect("fault", "link", "0 of 1")

    second = box.nomad.add_client("second", box.host.consul, None)
    box.give_nomad_tokens()
    Host("second", None, second, box.nomad).start()
    for scope in ("node", "cluster"):
        diagnose(cli, "--scope", scope).expect("fault", "clients", f":{second.port}", "a Consul agent of its own")


@pytest.mark.full
def test_without_acls_no_token_is_asked_for(new_sandbox, new_cli, nomad_version):
    box = new_sandbox(consul_acls=False, nomad_acls=False, nomad_version=nomad_version)
    found = diagnose(new_cli(box)).expect("ok", "consul token", "ACLs are off").expect("ok", "nomad token", "are off")
    assert not found.expect("ok", "drain_on_shutdown", "not used").faults


def test_a_drain_on_shutdown_that_will_not_work_says_why(new_sandbox, new_cli, nomad_version):
    drain = {"client": {"drain_on_shutdown": {"deadline": "1m", "force": True}}}
    box = new_sandbox(nomad_version=nomad_version, client_config=drain)
    token = box.nomad.create_token(policy("nomad-doctor") + policy("nomad-drain")).secret
    cli, client = new_cli(box, env={"NOMAD_TOKEN": token}), box.host.nomad
    found = diagnose(cli).expect("fault", "drain_on_shutdown", "neither leave_on_interrupt nor leave_on_terminate")
    found.expect("warning", "drain_on_shutdown", "ignores its `force`", "restore_eligibility = true")

    client.config |= {"leave_on_interrupt": True, "leave_on_terminate": True}
    del client.config["client"]["drain_on_shutdown"]["force"]
    client.restart()
    found = diagnose(cli, "--restore-eligibility")
    if nomad_version == "1.6.3":
        found.expect("fault", "drain_on_shutdown", "exits 5s into the drain", "consul-reconciler-drain.service")
    else:
        assert not found.expect("ok", "drain_on_shutdown", "will drain").faults


@pytest.mark.full
def test_a_returning_entry_an_open_breaker_and_a_client_that_is_down_are_reported(new_sandbox, new_cli):
    box = new_sandbox(heartbeat="2s")
    cli, env = new_cli(box), {"NOMAD_ADDR": box.nomad.server.url}
    before = box.nomad.snapshot()
    [allocation] = box.run_job(web := web_job())
    box.nomad.stop_job(web)
    box.nomad.wait_for(web, "complete")
    box.host.nomad.kill()
    for _ in range(4):
        box.host.consul.register(f"_nomad-task-{allocation['ID']}-server-again-http", "again")
        cli("sync", env=env)
    eventually(lambda: box.nomad.api.get(f"/v1/node/{box.host.nomad.node_id}")["Status"] == "down")
    found = diagnose(cli, **env).expect("fault", "entries", "again keep coming back", "restart that Nomad client")
    found.expect("warning", "link", "no Nomad client on the Consul node host1 is ready")

    box.nomad.restore(before)
    diagnose(cli, **env).expect("warning", "brakes", "the breaker is open", "as after a restore", "sync --force")


@pytest.mark.full
def test_a_container_that_cannot_see_the_hosts_ports_is_a_warning(new_sandbox, new_cli):
    needs("root")
    cli = new_cli(new_sandbox(nomad=False, consul_socket=True))
    argv = ["unshare", "--net", *cli.argv("doctor", "--json", "--no-nomad")]
    done = subprocess.run(argv, env=cli.environment(), capture_output=True, check=False)
    found = Diagnosis(done.returncode, json.loads(done.stdout)).expect("warning", "host", "network namespace")
    assert not found.expect("skipped", "connections").faults


@pytest.mark.full
def test_a_host_without_a_client_and_another_clusters_node_are_warnings(new_sandbox, new_cli):
    box = new_sandbox()
    edge = box.add_host(nomad=False)
    assert not diagnose(new_cli(box, edge)).expect("warning", "link", "--no-nomad").faults
    box.add_host("theirs", region=box.add_region())
    eventually(lambda: box.consul.catalog("theirs"), "their client to register")
    found = diagnose(new_cli(box), "--scope", "cluster")
    assert not found.expect("warning", "link", "1 of 3", "theirs", "another cluster's").faults
