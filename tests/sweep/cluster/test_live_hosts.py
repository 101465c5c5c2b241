"""Cluster scope on hosts that are up, seen from a Consul agent and the Nomad server alone."""

import pytest

from tests.support.cluster_scope import (
    CLUSTER,
    QUICK,
    config,
    entry_id,
    finished_allocation,
    fleet_env,
    wait_for_client_check,
    wake_anti_entropy,
)
from tests.support.observer import Observer
from tests.support.sandbox.jobs import group, job, service, task, web_job
from tests.support.wait import eventually


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    return new_module_sandbox(hosts=3)


@pytest.fixture(scope="module")
def finished(box):
    return finished_allocation(box)


@pytest.fixture(scope="module")
def bare(box):
    """With no Nomad client, which would tidy the agent by itself."""
    return box.add_host("bare", nomad=False)


@pytest.fixture
def fleet(box, new_cli):
    return new_cli(box, env=fleet_env(box))


def test_ghosts_on_other_hosts_go_and_their_live_neighbours_stay(box, fleet, finished):
    live = box.entries(*box.run_job(web_job(host="host2")))
    ended, forgotten = entry_id(finished), entry_id()
    box.consul.make_ghost(box.hosts[1].consul, ended, "web")
    box.consul.make_ghost(box.hosts[2].consul, forgotten, "web")

    first = fleet("sync", *CLUSTER, "--json")
    assert (first.code, first.findings[ended]["outcome"]) == (0, "removed")
    assert first.verdicts([forgotten]) == {("hold", "unconfirmed")}
    assert first.json["tokens"] is None
    wait_for_client_check(box, box.hosts[2])
    forced = ("sync", *CLUSTER, "--json", "--force", "--grace", "0")
    assert fleet(*forced).verdicts([forgotten]) == {("hold", "unconfirmed")}
    wake_anti_entropy(box, box.hosts[2])
    eventually(lambda: fleet(*forced).verdicts([forgotten]) == {("remove", "allocation_forgotten")}, "it to go")
    observer = Observer(box.hosts[1].consul)
    assert live <= observer.everywhere() and ended not in observer.catalog()
    assert forgotten not in observer.catalog("host3")


def test_an_entry_that_a_live_agent_holds_is_never_a_lasting_success(box, bare, fleet, finished, new_cli):
    held = entry_id(finished)
    bare.consul.register(held, "web")
    for _ in range(3):
        finding = fleet("sync", *CLUSTER, "--json").findings[held]
        assert finding["outcome"] == "removed"
        assert "may not last" in finding["detail"] and "run node scope there" in finding["detail"]
        wake_anti_entropy(box, bare)
        eventually(lambda: held in box.consul.catalog(bare.name), "the agent to put it back", timeout=120)

    result = fleet("sync", *CLUSTER, "--json")
    assert (result.code, result.findings[held]["outcome"]) == (1, "returned")
    assert "the Consul agent on bare still holds it: run node scope there" in result.findings[held]["detail"]
    new_cli(box, bare)("sync")
    assert held not in Observer(bare.consul).anywhere()


def test_a_node_daemon_and_the_cluster_daemon_run_side_by_side(box, bare, fleet, finished, new_cli):
    daemons = fleet.daemon(*CLUSTER, *config(fleet, QUICK)), new_cli(box, bare).daemon()
    for _ in range(5):
        bare.consul.api.put("/v1/agent/service/register", {"ID": entry_id(finished), "Name": "web"})
    eventually(lambda: not Observer(bare.consul).anywhere(), "the entries to go from both layers")
    for daemon in daemons:
        daemon.wait_healthy()
        assert daemon.metric("removals_total", outcome="failed") == 0


def test_a_failed_allocation_keeps_its_entries_while_a_task_still_runs(box, fleet):
    cleanup = task("cleanup", services=[service("cleanup")], Lifecycle={"Hook": "poststop"})
    failing = task(command=["/bin/false"], RestartPolicy={"Attempts": 0, "Mode": "fail"})
    broken = job("broken", group(tasks=[failing, cleanup], ReschedulePolicy={"Attempts": 0, "Unlimited": False}))
    box.nomad.submit(broken)
    [allocation] = box.nomad.wait_for(broken, "failed")
    serving = eventually(lambda: box.entries(allocation), "the poststop task's service")
    result = fleet("sync", *CLUSTER, "--json", "--grace", "0")
    assert result.verdicts(serving) == {("keep", "allocation_live")}


def test_a_namespace_that_the_token_cannot_read_is_held(box, fleet):
    box.nomad.api.put("/v1/namespace/secret", {"Name": "secret"})
    hidden = box.entries(*box.run_job(web_job(Namespace="secret")))
    token = box.nomad.create_token('node { policy = "read" }\nnamespace "default" { capabilities = ["read-job"] }')
    result = fleet("sync", *CLUSTER, "--json", "--grace", "0", env={"NOMAD_TOKEN": token.secret})
    assert (result.code, result.verdicts(hidden)) == (1, {("hold", "allocation_hidden")})
    assert "read-job" in result.stderr


@pytest.mark.parametrize("scope", ["node", "cluster"])
def test_a_client_that_comes_back_on_another_address_loses_its_old_entry(box, fleet, new_cli, scope):
    host = box.hosts[2]
    cli = fleet if scope == "cluster" else new_cli(box, host, env={"NOMAD_ADDR": box.nomad.server.url})

    def clients():
        return {key for key in box.consul.catalog(host.name) if key.startswith("_nomad-client-")}

    cli("sync", "--scope", scope)
    old = clients()
    host.nomad.restart(new_port=True)
    new = eventually(lambda: clients() - old, "the new entry")
    result = cli("sync", "--scope", scope, "--json")
    assert old and result.verdicts(old) == {("remove", "agent_superseded")}
    assert (result.code, result.verdicts(new)) == (0, {("keep", "nomad_agent")})
    assert clients() == new
    if scope == "node":
        assert not old & host.consul.services().keys()


def test_two_nomad_clusters_on_one_consul_leave_each_others_entries_alone(box, fleet):
    region = box.add_region()
    box.add_host("foreign", region=region)
    theirs = box.entries(*box.run_job(job("theirs", group(services=[service("theirs")])), region=region))
    ours = box.entries(*box.run_job(job("ours", group(services=[service("ours")]), host="host1")))

    flags = ("sync", *CLUSTER, "--json", "--grace", "0")
    assert fleet(*flags).verdicts(theirs) == {("keep", "other_cluster")}
    # From the same state folder, as on an operator's own machine.
    own_key = config(fleet, 'cluster = { lock_key = "consul-reconciler/leader/second" }')
    result = fleet(*flags, *own_key, env=fleet_env(box, region=region))
    assert (result.verdicts(ours), result.verdicts(theirs)) == (
        {("keep", "other_cluster")},
        {("keep", "allocation_live")},
    )
    assert result.json["breaker"] is None
