"""Hosts that cannot clean up after themselves."""

import time
from types import SimpleNamespace

import pytest

from tests.support.cli import Cli
from tests.support.cluster_scope import (
    CLUSTER,
    HEARTBEAT,
    LOCK,
    QUICK,
    config,
    fleet_env,
    health,
    more_passes,
    wait_dead,
)
from tests.support.observer import Observer
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.sandbox.jobs import web_job
from tests.support.wait import consistently, eventually

GRACE = 3


def only(cli, host, settings=""):
    return config(cli, f'{settings}\n{QUICK}[include]\nnodes = ["{host.name}"]')


@pytest.fixture(scope="module")
def dead_hosts(new_module_sandbox):
    """Two of three hosts have died, and Nomad has since purged them and their jobs."""
    box = new_module_sandbox(hosts=3, heartbeat=HEARTBEAT)
    jobs = [web_job(host=host.name) for host in box.hosts]
    allocations = [box.run_job(job)[0] for job in jobs]
    entries = {host.name: box.entries(allocation) for host, allocation in zip(box.hosts, allocations, strict=True)}

    one_shot, replica = Cli(box, env=fleet_env(box)), Cli(box, env=fleet_env(box))
    assert one_shot("sync", *CLUSTER).code == 0
    session = box.consul.api.put("/v1/session/create", {"LockDelay": "1ms", "Behavior": "delete"})["ID"]
    assert box.consul.api.put(f"/v1/kv/{LOCK}", b"an earlier leader", acquire=session)
    standby = replica.daemon(*CLUSTER, "--grace", f"{GRACE}s", "--interval", "1s", *only(replica, box.hosts[2]))

    for host in box.hosts[1:]:
        host.power_cut()
    wait_dead(box, *box.hosts[1:])
    for job in jobs[1:]:
        box.nomad.wait_for(job, "lost")
    while_lost = {grace: one_shot("plan", *CLUSTER, "--json", "--grace", grace) for grace in ("1h", "0")}

    for host, job in zip(box.hosts[1:], jobs[1:], strict=True):
        box.nomad.stop_job(job, purge=True)
        box.nomad.api.put(f"/v1/node/{host.nomad.node_id}/purge")

    def forgotten():
        box.nomad.collect_garbage()
        return {a["ID"] for a in box.nomad.api.get("/v1/allocations")} == {allocations[0]["ID"]}

    eventually(forgotten, "Nomad to forget the lost allocations")
    yield SimpleNamespace(
        box=box, entries=entries, one_shot=one_shot, standby=standby, session=session, while_lost=while_lost
    )
    replica.close()


def test_a_dead_hosts_lost_allocations_are_held_for_the_grace_period_and_then_go(dead_hosts):
    lost, live = dead_hosts.entries["host2"], dead_hosts.entries["host1"]
    in_grace, after = dead_hosts.while_lost["1h"], dead_hosts.while_lost["0"]
    assert (in_grace.code, in_grace.verdicts(lost)) == (0, {("hold", "unconfirmed")})
    assert (after.code, after.verdicts(lost)) == (3, {("remove", "host_dead")})
    assert after.verdicts(live) == {("keep", "allocation_live")}


@pytest.mark.parametrize("refused_once", [False, True], ids=["before the delete", "before its retry"])
def test_a_host_that_returns_during_the_pass_keeps_its_entries(dead_hosts, new_cli, refused_once):
    """The proxy stands in for the host's return, which a real agent cannot time to the request."""
    box, host = dead_hosts.box, dead_hosts.box.hosts[1]
    cli = new_cli(box, env=fleet_env(box))
    settings = only(cli, host, "own_all_nodes = true")
    before = box.consul.catalog(host.name)
    with Proxy(box.consul.server) as proxy:

        def host_returns():
            proxy.on("^GET /v1/health/node/", rewrite(lambda checks: [c | {"Status": "passing"} for c in checks]))

        def refuse_one(request, forward):
            host_returns()
            return respond(409, {"Errors": [{"OpIndex": 0, "What": "index is stale"}]})(request, forward)

        proxy.on("^PUT /v1/txn", refuse_one) if refused_once else host_returns()
        result = cli("sync", *CLUSTER, "--json", "--grace", "0", *settings, env={"CONSUL_HTTP_ADDR": proxy.url})
    assert proxy.count("^PUT /v1/txn") == refused_once and box.consul.catalog(host.name) == before
    assert result.code == 1 and "its host has returned meanwhile" in result.stdout


def test_a_purged_host_is_cleaned_by_its_remembered_link_or_own_all_nodes_and_its_node_stays(dead_hosts, new_cli):
    box, host, stale = dead_hosts.box, dead_hosts.box.hosts[1], dead_hosts.entries["host2"]
    stranger = new_cli(box, env=fleet_env(box))
    unlinked = stranger("sync", *CLUSTER, "--json", "--grace", "0")
    assert (unlinked.code, unlinked.verdicts(stale)) == (0, {("keep", "other_cluster")})
    owning = stranger("plan", *CLUSTER, "--json", "--grace", "0", *only(stranger, host, "own_all_nodes = true"))
    assert owning.verdicts(stale) == {("remove", "host_dead")}

    def sync():
        return dead_hosts.one_shot("sync", *CLUSTER, "--json", "--grace", "1s", *only(dead_hosts.one_shot, host))

    assert sync().verdicts(stale) == {("hold", "unconfirmed")}
    observer = Observer(box.host.consul)
    eventually(lambda: sync().code == 0 and not observer.catalog(host.name), "its entries and its client's to go")
    assert host.name in {node["Node"] for node in observer.client.catalog.nodes()[1]}
    assert dead_hosts.entries["host1"] <= observer.everywhere()


def test_a_standby_keeps_its_own_links_and_as_leader_starts_the_grace_afresh(dead_hosts):
    box, standby, stale = dead_hosts.box, dead_hosts.standby, dead_hosts.entries["host3"]
    assert health(standby)["standby"] and health(standby)["status"] == "ok"
    more_passes(standby, 1)
    consistently(lambda: stale <= box.consul.catalog("host3").keys(), "the entries", seconds=GRACE)

    released = time.monotonic()
    box.consul.api.put(f"/v1/session/destroy/{dead_hosts.session}")
    eventually(lambda: not box.consul.catalog("host3"), "the new leader to clean the host")
    assert time.monotonic() - released >= GRACE


def test_a_task_that_accepts_connections_is_held_although_both_agents_of_its_host_have_crashed(new_sandbox, new_cli):
    box, job = new_sandbox(separate_consul_server=True, heartbeat="3s"), web_job()
    [allocation] = box.run_job(job)
    host, entries, cli = box.host, box.entries(allocation), new_cli(box, env=fleet_env(box))
    checks = f"/v1/health/checks/{job['ID']}"
    eventually(lambda: [check["Status"] for check in box.consul.api.get(checks)] == ["passing"], "the task to listen")
    host.nomad.kill()
    host.consul.kill()
    wait_dead(box, host)
    box.nomad.wait_for(job, "lost")
    sync = ("sync", *CLUSTER, "--json", "--grace", "0")
    assert cli(*sync).verdicts(entries) == {("hold", "still_serving")}
    assert entries <= box.consul.catalog(host.name).keys()

    host.kill_tasks(allocation["ID"])
    assert cli(*sync).verdicts(entries) == {("remove", "host_dead")}


@pytest.mark.full
def test_the_breaker_holds_when_half_of_the_fleet_fails_and_is_noticed_host_by_host(new_sandbox, new_cli):
    box = new_sandbox(hosts=4, heartbeat=HEARTBEAT)
    first, second = box.hosts[2:]
    box.run_job(web_job(host=first.name))
    job = web_job(host=second.name)
    held = box.entries(*box.run_job(job))
    cli = new_cli(box, env=fleet_env(box))
    flags = (*CLUSTER, "--grace", "1s", *config(cli, f"{QUICK}breaker_nodes = 1\nbreaker_percent = 30"))
    daemon = cli.daemon(*flags, "--interval", "1s")

    first.power_cut()
    eventually(lambda: not box.consul.catalog(first.name), "the first host to be cleaned")
    second.power_cut()
    eventually(lambda: daemon.metric("entries", reason="breaker") >= len(held), "the breaker to hold the second")
    assert daemon.metric("breaker_open") == 1
    assert (daemon.health()[0], health(daemon)["status"]) == (200, "degraded")
    assert "2 of 4 nodes" in health(daemon)["causes"][0]
    result = cli("sync", *flags, "--json")
    assert (result.code, result.verdicts(held)) == (3, {("hold", "breaker")})
    assert "2 of 4 nodes" in result.json["breaker"] and held <= box.consul.catalog(second.name).keys()

    advised = result.json["breaker"].split("`")[1].split()
    assert cli(*advised, *flags[flags.index("--config") :]).code == 0
    assert not held & box.consul.catalog(second.name).keys()
    more_passes(daemon)
    assert daemon.metric("breaker_open") == 0
