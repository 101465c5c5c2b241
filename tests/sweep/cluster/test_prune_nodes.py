"""Dead nodes, and the login tokens that name them."""

import socket
from types import SimpleNamespace
from uuid import uuid4

import pytest

from reconciler.model.address import parse_address
from tests.support.cluster_scope import (
    CLUSTER,
    HEARTBEAT,
    QUICK,
    config,
    entry_id,
    fleet_env,
    put_in_catalog,
    wait_dead,
)
from tests.support.policies import policy
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import group, job, web_job
from tests.support.wait import eventually

PRUNE = (*CLUSTER, "--grace", "0", "--prune-nodes", "1s")
DENY = 'service "vault" { policy = "deny" }'


@pytest.fixture(scope="module")
def world(new_module_sandbox):
    """host1 lives. host2 and host3 have died, and so has a host that never ran Nomad."""
    box = new_module_sandbox(hosts=3, heartbeat=HEARTBEAT, workload_identity=True)
    bare = box.add_host("bare", nomad=False)
    living = box.add_host("living", nomad=False)
    jobs = [web_job(host=host.name) for host in box.hosts[:2]]
    for spec in jobs:
        box.run_job(spec)
    ids = {host.name: host.nomad.node_id for host in box.hosts[:3]}
    dead = [*box.hosts[1:3], bare]
    for host in dead:
        host.power_cut()
    wait_dead(box, *dead)
    eventually(lambda: sum(n["Status"] == "down" for n in box.nomad.api.get("/v1/nodes")) == 2, "two nodes to be down")
    box.nomad.wait_for(jobs[1], "lost")
    return SimpleNamespace(box=box, ids=ids, living=living)


def in_catalog(box):
    return {node["Node"] for node in box.consul.api.get("/v1/catalog/nodes")}


def members(box):
    return {member["Name"] for member in box.consul.api.get("/v1/agent/members")}


def nodes(result):
    return {finding["id"]: finding for finding in result.json["leftovers"] if finding["kind"] == "node"}


def until_tried(cli, name, *flags, **how):
    def tried():
        result = cli("sync", *PRUNE, "--json", *flags, **how)
        return nodes(result)[name]["verdict"] == "remove" and result

    return eventually(tried, f"{name} to be due")


def login(box, **meta):
    return box.identity().login(**meta).accessor


def verdicts(result):
    return {token["id"]: (token["outcome"] or token["verdict"], token["reason"]) for token in result.json["tokens"]}


@pytest.mark.full
def test_the_login_token_of_a_living_host_stays_with_no_entries_and_with_its_client_down(new_sandbox, new_cli):
    box = new_sandbox(heartbeat=HEARTBEAT, workload_identity=True)
    cli, node_id = new_cli(box, env=fleet_env(box, "consul-revoke-tokens")), box.host.nomad.node_id
    token, sync = login(box, node_id=node_id), ("sync", *CLUSTER, "--json", "--grace", "0", "--revoke-tokens")
    assert verdicts(cli(*sync)) == {token: ("keep", "allocation_live")}
    box.host.nomad.kill()
    eventually(lambda: box.nomad.api.get(f"/v1/node/{node_id}")["Status"] == "down", "the node to be down")
    assert verdicts(held := cli(*sync)) == {token: ("hold", "unconfirmed")} and "host1 is alive" in held.stdout


@pytest.mark.full
def test_the_tokens_of_a_task_that_outlives_its_wiped_client_stay_until_the_host_is_dead(new_sandbox, new_cli):
    box = new_sandbox(heartbeat="2s", separate_consul_server=True, workload_identity=True)
    cli, node_id = new_cli(box, env=fleet_env(box, "consul-revoke-tokens")), box.host.nomad.node_id
    [allocation] = box.nomad.run(job("orphan", group()))
    identity = {"Description": f"_nomad_si [own] [{allocation['ID']}] [t]", "ServiceIdentities": [{"ServiceName": "a"}]}
    imitated = box.consul.api.put("/v1/acl/token", identity)["AccessorID"]
    tokens, own = {login(box, node_id=node_id), imitated}, config(cli, 'cluster.nomad_cluster_id = "own"')
    sync = ("sync", *CLUSTER, "--json", "--grace", "0", "--revoke-tokens", *own)
    box.host.nomad.forget()
    box.host.nomad.start()
    box.nomad.wait_for({"ID": "orphan"}, "lost")
    assert verdicts(cli(*sync)) == dict.fromkeys(tokens, ("hold", "unconfirmed"))
    box.nomad.stop_job({"ID": "orphan"}, purge=True)
    assert verdicts(cli(*sync)) == dict.fromkeys(tokens, ("hold", "unconfirmed"))
    assert allocation["ID"] in box.host.tasks()

    box.host.power_cut()
    wait_dead(box, box.host)
    eventually(lambda: {n["Status"] for n in box.nomad.api.get("/v1/nodes")} == {"down"}, "the node to be down")
    assert {key: outcome for key, (outcome, _) in verdicts(cli(*sync)).items()} == dict.fromkeys(tokens, "removed")


@pytest.mark.full
def test_a_node_stays_while_a_task_outlives_both_its_agents(new_sandbox, new_cli):
    box = new_sandbox(heartbeat="2s", separate_consul_server=True)
    cli, [allocation] = new_cli(box, env=fleet_env(box, "consul-prune-nodes")), box.run_job(web := web_job())
    for agent in box.host.agents:
        agent.kill()
    wait_dead(box, box.host)
    box.nomad.wait_for(web, "lost")
    assert [nodes(cli("sync", *PRUNE, "--json"))["host1"]["verdict"] for _ in range(3)] == ["hold"] * 3
    assert len(box.entries(allocation)) == 2
    box.host.power_cut()
    assert nodes(until_tried(cli, "host1"))["host1"]["outcome"] == "removed"


def test_login_tokens_that_name_a_dead_node_are_reported_and_revoked_only_when_asked(world, new_cli):
    box, cli = world.box, new_cli(world.box, env=fleet_env(world.box, "consul-revoke-tokens"))

    def listed():
        return {token["AccessorID"] for token in box.consul.api.get("/v1/acl/tokens")}

    live, dead, unknown = (login(box, node_id=key) for key in (world.ids["host1"], world.ids["host2"], str(uuid4())))
    login(box)  # It names no node, nor do those of Nomad's own services before 2.0.5.
    logins = {key: token["Description"] for key, token in box.identity().tokens().items()}
    box.consul.api.put("/v1/acl/token", {"Description": logins[dead]})  # No login made this one.

    def naming(host, verdict):
        return {key: verdict for key, description in logins.items() if world.ids[host] in description}

    before, others = listed(), naming("host1", ("keep", "allocation_live")) | {unknown: ("hold", "unconfirmed")}
    assert live in others and sum("nomad_service_" in description for description in logins.values()) >= 4
    in_grace = cli("sync", *CLUSTER, "--json", "--revoke-tokens")
    assert verdicts(in_grace)[dead] == ("hold", "unconfirmed") and "still has entries" in in_grace.stdout

    assert cli("sync", *CLUSTER, "--grace", "0").code == 0  # The entries go first.
    reported = cli("sync", *CLUSTER, "--json", "--grace", "0")
    assert (reported.code, verdicts(reported)) == (0, others | naming("host2", ("hold", "not_enabled")))
    shown = cli("plan", *CLUSTER, "--grace", "0").stdout
    assert dead in shown and "--revoke-tokens" in shown and "Nothing is stale" not in shown
    assert "its host is dead" in cli("explain", dead, *CLUSTER, "--grace", "0").stdout
    assert listed() == before

    # Nomad forgets a node a day after it went down.
    box.nomad.api.put(f"/v1/node/{world.ids['host2']}/purge")
    revoked = cli("sync", *CLUSTER, "--json", "--grace", "0", "--revoke-tokens")
    gone = naming("host2", ("removed", "host_dead"))
    assert (revoked.code, verdicts(revoked)) == (0, others | gone)
    assert listed() == before - gone.keys() and dead in cli("history").stdout


def test_a_dead_hosts_entry_stays_while_its_udp_port_is_open_or_its_clients_port_answers(world, new_cli):
    """Sockets of the test stand in for the task and for a client that is cut off from its servers."""
    box, cli = world.box, new_cli(world.box, env=fleet_env(world.box))
    sync = ("sync", *CLUSTER, "--json", "--grace", "0", *config(cli, '[include]\nnodes = ["host3"]'))
    client = parse_address(box.nomad.api.get(f"/v1/node/{world.ids['host3']}")["HTTPAddr"])
    with socket.socket(type=socket.SOCK_DGRAM) as task:
        task.bind(("127.0.0.1", 0))
        udp = {"ID": entry_id(), "Service": "dns", "Port": task.getsockname()[1]}
        node = {"Node": "host3", "Address": "127.0.0.1", "SkipNodeUpdate": True}
        box.consul.api.put("/v1/catalog/register", node | {"Service": udp})
        with socket.create_server(client):
            portless = put_in_catalog(box, "host3", entry_id())
            assert "client answers" in cli(*sync).findings[portless]["detail"]
        result = cli(*sync)
        assert result.verdicts([portless]) == {("remove", "host_dead")}
        assert "may serve UDP" in result.findings[udp["ID"]]["detail"]
    assert cli(*sync).verdicts([udp["ID"]]) == {("remove", "host_dead")}


def test_a_token_without_the_policy_prunes_nothing_and_is_told_the_rules(world, new_cli):
    box, cli = world.box, new_cli(world.box, env=fleet_env(world.box))
    off = cli("sync", *CLUSTER, "--json", "--grace", "0")
    assert (off.code, nodes(off)) == (0, {})
    refused = nodes(result := until_tried(cli, "host3"))["host3"]
    assert (result.code, refused["outcome"]) == (1, "failed") and 'operator = "write"' in refused["detail"]
    assert "host3" in in_catalog(box) & members(box)
    assert "cannot prune nodes" in cli("doctor", *PRUNE).stdout


def test_a_token_that_cannot_see_every_service_prunes_nothing(world, new_cli):
    box = world.box
    rules = 'agent_prefix "" { policy = "read" } node_prefix "" { policy = "write" } operator = "write"'
    cli = new_cli(box, env=fleet_env(box) | {"CONSUL_HTTP_TOKEN": box.consul.create_token(rules).secret})
    detail = nodes(cli("sync", *PRUNE, "--json"))["host3"]["detail"]
    assert "cannot see every service" in detail and "host3" in in_catalog(box)


@pytest.mark.parametrize("agent", ["server", "client"])
def test_a_node_stays_while_a_deny_rule_hides_its_last_service(world, new_cli, agent):
    box = world.box
    token = box.consul.create_token(policy("consul-cluster", "consul-prune-nodes") + DENY)
    asked = box.consul.server if agent == "server" else world.living.consul
    cli = new_cli(box, env=fleet_env(box) | {"CONSUL_HTTP_TOKEN": token.secret, "CONSUL_HTTP_ADDR": asked.url})
    only = config(cli, '[include]\nnodes = ["host3"]')
    assert cli("sync", *CLUSTER, "--grace", "0", *only).code == 0  # Its client's entry goes.
    until_tried(cli, "host3", "--dry-run", *only)
    put_in_catalog(box, "host3", "vault", "vault")
    try:
        held = nodes(cli("sync", *PRUNE, "--json", *only))["host3"]
        assert "vault" in box.consul.catalog("host3")
        assert held["verdict"] == "hold" and "cannot see every service" in held["detail"]
    finally:
        box.consul.api.put("/v1/catalog/deregister", {"Node": "host3", "ServiceID": "vault"})


@pytest.mark.parametrize("change", ["was back", "has a service"])
def test_a_node_that_changes_during_the_pass_stays(world, new_cli, change):
    box, cli = world.box, new_cli(world.box, env=fleet_env(world.box, "consul-prune-nodes"))
    only = config(cli, '[include]\nnodes = ["host3"]')
    assert cli("sync", *CLUSTER, "--grace", "0", *only).code == 0  # Its client's entry goes.
    until_tried(cli, "host3", "--dry-run", *only)

    def change_first(request, forward):
        if b"operator" in request.body:
            node = {"Node": "host3", "Address": "127.0.0.1", "SkipNodeUpdate": True}
            check = {"CheckID": "serfHealth", "Name": "Serf Health Status", "Status": "critical", "Notes": "was back"}
            new = {"Check": check} if change == "was back" else {"Service": {"Service": "new"}}
            box.consul.api.put("/v1/catalog/register", node | new)
        return forward()

    with Proxy(box.consul.server) as proxy:
        proxy.on("^POST /v1/internal/acl/authorize", change_first)
        result = cli("sync", *PRUNE, "--json", *only, env={"CONSUL_HTTP_ADDR": proxy.url})
    assert "host3" in in_catalog(box) & members(box)
    assert "changed meanwhile" in nodes(result)["host3"]["detail"]
    box.consul.api.put("/v1/catalog/deregister", {"Node": "host3", "ServiceID": "new"})


def test_the_daemon_prunes_a_linked_dead_node_once_it_holds_nobody_elses_service(world, new_cli):
    box, cli = world.box, new_cli(world.box, env=fleet_env(world.box, "consul-prune-nodes"))
    assert cli("sync", *CLUSTER, "--grace", "0").code == 0  # Its client's entry goes.
    everyone = in_catalog(box)
    put_in_catalog(box, "host3", "database", "database")
    box.consul.api.put("/v1/kv/consul-reconciler/paused", b"")
    daemon = cli.daemon(*PRUNE, "--interval", "1s", *config(cli, QUICK))
    eventually(lambda: daemon.metric("leftovers", kind="node", reason="unconfirmed"), "the node to be reported")
    assert "`remove --node host3 database`" in cli("explain", "host3", *PRUNE).stdout

    box.consul.api.put("/v1/catalog/deregister", {"Node": "host3", "ServiceID": "database"})
    eventually(lambda: daemon.metric("leftovers", kind="node", reason="paused"), "the pause to hold it")
    assert in_catalog(box) == everyone
    box.consul.api.delete("/v1/kv/consul-reconciler/paused")
    eventually(lambda: "host3" not in in_catalog(box) | members(box), "the node to be pruned")
    eventually(lambda: daemon.metric("leftover_removals_total", kind="node", outcome="removed"), "it to be counted")
    assert in_catalog(box) & members(box) >= everyone - {"host2", "host3"} >= {"host1", "bare"}
    assert "node_dead" in cli("history").stdout and "force-leave" not in daemon.log


def test_a_node_that_only_the_catalog_has_is_pruned(world, new_cli):
    """As after a restore of Consul: it has no `serfHealth`, and is no member."""
    box, cli = world.box, new_cli(world.box, env=fleet_env(world.box, "consul-prune-nodes"))
    if "host3" in members(box):
        box.consul.api.put("/v1/agent/force-leave/host3", prune="1")
    eventually(lambda: "host3" not in in_catalog(box) | members(box), "the node to be gone")
    box.consul.api.put("/v1/catalog/register", {"Node": "host3", "Address": "127.0.0.1"})
    assert nodes(until_tried(cli, "host3"))["host3"]["outcome"] == "removed"
    assert "host3" not in in_catalog(box)


@pytest.mark.full
def test_an_agent_that_has_forgotten_the_member_says_that_the_others_may_keep_it(new_sandbox, new_cli):
    box = new_sandbox(hosts=2, heartbeat=HEARTBEAT, separate_consul_server=True)
    asked, dead = box.hosts
    cli = new_cli(box, env=fleet_env(box, "consul-prune-nodes") | {"CONSUL_HTTP_ADDR": asked.consul.url})
    dead.power_cut()
    wait_dead(box, dead)
    asked.consul.restart()
    pruned = nodes(until_tried(cli, "host2"))["host2"]
    assert pruned["outcome"] == "removed" and "run `consul force-leave -prune host2` there" in pruned["detail"]
    assert "host2" in members(box) - in_catalog(box)


def test_a_pruned_node_is_gone_although_another_nodes_id_begins_like_its_name(new_sandbox, new_cli):
    box = new_sandbox(heartbeat=HEARTBEAT)
    host = box.add_host("db1")
    other = {"ID": f"db1{str(uuid4())[3:]}", "Node": "other", "Address": "127.0.0.2", "Service": {"Service": "billing"}}
    box.consul.api.put("/v1/catalog/register", other)
    cli = new_cli(box, env=fleet_env(box, "consul-prune-nodes"))
    eventually(lambda: box.consul.catalog("db1"), "its client's entry")
    assert cli("sync", *CLUSTER).code == 0  # It learns the link.
    host.power_cut()
    wait_dead(box, host)

    def outcome():
        return nodes(cli("sync", *PRUNE, "--json")).get("db1", {}).get("outcome")

    assert eventually(outcome, "an attempt to prune it") == "removed"
    assert "db1" not in in_catalog(box) and "billing" in box.consul.catalog("other")
