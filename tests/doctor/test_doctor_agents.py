"""Each finding about the agents and their entries, on a sandbox that is really broken that way."""

import signal
import socket
from contextlib import ExitStack
from uuid import uuid4

import pytest

from tests.doctor.diagnosis import diagnose, diagnose_under
from tests.support.needs import needs
from tests.support.policies import policy
from tests.support.sandbox.cluster import Host
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually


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
        found = diagnose(cli, "--no-nomad")
        # From 1.9 it answers 429 first, which the close may overtake.
        refusals = ["closed the connection", *["too many concurrent connections"] * (box.consul.version >= (1, 9))]
        assert any(refusal in found.said("fault", "consul") for refusal in refusals), found
        found.expect("fault", "connections", "takes no more", "http_max_conns_per_client = ")

        agent.config["limits"] = {"http_max_conns_per_client": 400}
        agent.write_config()
        agent.send(signal.SIGHUP)
        eventually(lambda: agent.api.get("/v1/status/leader"), "the agent to take another connection")
        hold(100)
        assert not diagnose(cli, "--no-nomad").expect("ok", "connections").faults


@pytest.mark.full
def test_a_revoked_token_of_nomads_is_named_behind_ghosts_and_missing_services(new_sandbox, new_cli, nomad_version):
    box = new_sandbox(nomad_version=nomad_version)
    cli, client = new_cli(box), box.host.nomad
    stale = box.entries(*box.run_job(old := web_job("old")))
    box.consul.keep_ghosts(box.host.consul, "old", "old-group")
    box.consul.revoke(client.consul_token)
    box.nomad.stop_job(old)
    box.nomad.submit(new := web_job("new"))
    box.nomad.wait_for(old, "complete")
    box.nomad.wait_for(new, "running")
    for entry in stale:
        box.host.consul.api.put(f"/v1/agent/service/deregister/{entry}")

    found = diagnose(cli).expect("warning", "entries", "2 of", "stale")
    token = "its own token" if box.consul.version >= (1, 15) else "the token that registered each, which was probably"
    found.expect("fault", "ghosts", "old, old-group", token, "`sync`")
    found.expect("fault", "registrations", "new, new-group", 'service "new" { policy = "write" }')
    if nomad_version == "1.6.3":
        found.expect("warning", "nomad version", "registers nothing more", "upgrade to 1.9.1")
        found.expect("fault", "registrations", "run `sync`: before 1.9.1")
    else:
        found.expect("fault", "registrations", "Nomad's log has Consul's refusal")

    client.restart()
    eventually(lambda: "unique.consul.name" not in client.node()["Attributes"], "the node to lose its attributes")
    found = diagnose(cli).expect("fault", "link", "cannot read its Consul agent", "own Consul token")
    found.expect("fault", "registrations", "repair the Nomad client's own Consul token")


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


@pytest.mark.full
def test_the_wrong_nomad_cluster_and_two_clients_on_one_agent_are_faults(new_sandbox, new_cli):
    box = new_sandbox()
    cli, other = new_cli(box), box.add_region()
    wrong = {"NOMAD_ADDR": other.server.url, "NOMAD_TOKEN": other.reconciler_token}
    # With no entry of Nomad's on the node, the wrong cluster is only a warning.
    eventually(
        lambda: any(entry.startswith("_nomad-client-") for entry in box.consul.catalog(box.host.name)),
        "the Nomad client to register itself",
    )
    diagnose(cli, **wrong).expect("fault", "link", "no client of this Nomad region", "NOMAD_ADDR")
    diagnose(cli, **wrong, CONSUL_RECONCILER_OWN_ALL_NODES="true").expect("ok", "link", "own_all_nodes is set")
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


@pytest.mark.full
def test_without_acls_no_token_is_blamed_for_a_ghost(new_sandbox, new_cli):
    box = new_sandbox(nomad=False, consul_acls=False)
    cli, ghost = new_cli(box), {"Node": "host1", "SkipNodeUpdate": True, "Service": {"Service": "billing"}}

    def with_a_ghost():  # The agent's full sync may drop it first.
        box.consul.api.put("/v1/catalog/register", ghost)
        return diagnose(cli, "--no-nomad").expect("fault", "ghosts", "billing", "straight into the catalog")

    found = eventually(with_a_ghost).expect("ok", "consul version", box.consul.release)
    assert "token" not in found.said("fault", "ghosts")


@pytest.mark.full
def test_a_node_that_is_not_in_the_catalog_is_a_fault(new_sandbox, new_cli):
    box = new_sandbox(nomad=False)
    cli = new_cli(box)

    def without_the_node():  # The servers may put it back first.
        box.consul.api.put("/v1/catalog/deregister", {"Node": "host1"})
        return diagnose(cli, "--no-nomad").expect("fault", "pass", "does not have the node host1")

    eventually(without_the_node).expect("skipped", "entries")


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
    # Removals do not count while a client that has just started is ready.
    eventually(lambda: box.nomad.api.get(f"/v1/node/{box.host.nomad.node_id}")["Status"] == "down")
    for _ in range(4):
        box.host.consul.register(f"_nomad-task-{allocation['ID']}-server-again-http", "again")
        cli("sync", env=env)
    found = diagnose(cli, **env).expect("fault", "entries", "again keep coming back", "restart that Nomad client")
    found.expect("warning", "link", "no Nomad client on the Consul node host1 is ready")

    box.nomad.restore(before)
    diagnose(cli, **env).expect("warning", "brakes", "the breaker is open", "as after a restore", "sync --force")


@pytest.mark.full
def test_a_client_that_cannot_be_asked_is_a_warning_and_explains_a_hold(new_sandbox, new_cli):
    box = new_sandbox()
    cli, scope = new_cli(box, env={"NOMAD_ADDR": box.nomad.server.url}), ("--scope", "cluster")
    box.consul.make_ghost(box.host.consul, entry := f"_nomad-task-{uuid4()}-server-taken-http", "taken")
    diagnose(cli, *scope).expect("ok", "nomad clients")
    assert cli("explain", entry, "--json", *scope).json["explanation"]["client"] == "lacks the allocation"

    box.host.nomad.kill()  # Its node stays ready for a minute.
    diagnose(cli, *scope).expect("warning", "nomad clients", "host1 could not be asked", f":{box.host.nomad.port}")
    said = cli("explain", entry, "--json", *scope)
    assert said.verdicts([entry]) == {("hold", "unconfirmed")}
    assert "does not know allocation" in said.json["explanation"]["nomad"]
    assert "could not be asked" in said.json["explanation"]["client"]


def test_a_container_that_cannot_see_the_hosts_processes_is_a_warning(cli):
    needs("root")
    diagnose(cli).expect("ok", "host", "processes are visible")
    own_processes = ("unshare", "--pid", "--fork", "--mount-proc")
    diagnose_under(own_processes, cli).expect("warning", "host", "processes are not visible", "--pid=host")


@pytest.mark.full
def test_a_container_that_cannot_see_the_hosts_ports_is_a_warning(new_sandbox, new_cli):
    needs("root")
    cli = new_cli(new_sandbox(nomad=False, consul_socket=True))
    without_network = ("unshare", "--net")
    found = diagnose_under(without_network, cli, "--no-nomad").expect("warning", "host", "network namespace")
    assert not found.expect("skipped", "connections").faults
    found = diagnose_under(without_network, cli, NOMAD_ADDR="http://nomad.invalid:4646")
    found.expect("fault", "nomad", "its name does not resolve")


@pytest.mark.full
def test_a_host_without_a_client_and_another_clusters_node_are_warnings(new_sandbox, new_cli):
    box = new_sandbox()
    edge = box.add_host(nomad=False)
    assert not diagnose(new_cli(box, edge)).expect("warning", "link", "--no-nomad").faults
    box.add_host("theirs", region=box.add_region())
    eventually(lambda: box.consul.catalog("theirs"), "their client to register")
    found = diagnose(new_cli(box), "--scope", "cluster")
    assert not found.expect("warning", "link", "1 of 3", "theirs", "another cluster's").faults
