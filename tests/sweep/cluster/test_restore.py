"""Nomad's servers forget allocations that go on serving."""

import shutil

import pytest

from reconciler.sandbox.api import ApiError
from tests.support.cluster_scope import CLUSTER, QUICK, config, finished_allocation, fleet_env, more_passes
from tests.support.sandbox.api import Api
from tests.support.sandbox.jobs import group, job, service, web_job
from tests.support.wait import eventually


@pytest.mark.parametrize("loss", ["restore", pytest.param("rebuild", marks=pytest.mark.full)])
def test_allocations_that_the_servers_forgot_are_held_with_and_without_earlier_state(new_sandbox, new_cli, loss):
    box = new_sandbox(hosts=3, nomad_acls=False)
    # A client with no allocation that its servers know follows their whole index, and would stop the others.
    # Batch jobs, since a deployment's health report would move the index at a time of its own choosing.
    batch = {"host": "host2", "Type": "batch"}
    box.run_job(job("older", group(), **batch))
    snapshot = box.nomad.snapshot()
    checked = box.entries(*box.run_job(web_job(**batch)))
    unchecked = box.entries(*box.run_job(job("quiet", group(services=[service("quiet")]), **batch)))
    before = box.consul.catalog("host2")
    eventually(lambda: not any(c["ServiceID"] in checked for c in box.consul.api.get("/v1/health/state/critical")))
    cli = new_cli(box, env=fleet_env(box))
    daemon = cli.daemon(*CLUSTER, "--grace", "0", "--interval", "500ms", *config(cli, QUICK))

    if loss == "restore":
        box.nomad.restore(snapshot)
    else:
        box.nomad.rebuild()
        # A client registers again only when something about its node changes.
        box.hosts[1].nomad.api.request("POST", "/v1/client/metadata", b'{"Meta": {"rebuilt": "yes"}}')
    box.hosts[1].nomad.wait_ready()
    eventually(lambda: daemon.metric("entries", reason="still_serving") == 3, "the daemon to hold them")

    result = new_cli(box, env=cli.env)("sync", *CLUSTER, "--json", "--grace", "0")
    assert result.verdicts(checked | unchecked) == {("hold", "still_serving")}

    if loss == "restore":
        finished_allocation(box, "host1")  # Takes Nomad's index past the old one.
        eventually(lambda: "index went back" not in daemon.health()[1], "the plainest sign of a restore to go")
    more_passes(daemon)
    assert (daemon.metric("held_entries"), daemon.metric("stale_entries")) == (3, 0)
    assert box.consul.catalog("host2") == before
    for entry in checked | unchecked:
        serving = Api(f"http://127.0.0.1:{before[entry]['Port']}").request("GET", "/").decode()
        with pytest.raises(ApiError, match="alloc not found"):
            box.nomad.api.get(f"/v1/allocation/{serving}")


def test_what_was_lost_on_a_live_host_and_then_collected_is_held_beside_a_ready_client(new_sandbox, new_cli):
    box, quiet = new_sandbox(heartbeat="3s"), job("quiet", group(services=[service("quiet")]))
    [allocation] = box.run_job(quiet)
    [entry], client = box.entries(allocation), box.host.nomad
    cli = new_cli(box, env=fleet_env(box))
    server = Api(f"http://127.0.0.1:{box.consul.catalog(box.host.name)[entry]['Port']}")
    eventually(lambda: server.request("GET", "/"), "the task to listen")
    client.kill()
    box.nomad.wait_for(quiet, "lost")
    assert cli("sync", *CLUSTER, "--json", "--grace", "0").verdicts([entry]) == {("hold", "unconfirmed")}

    box.nomad.stop_job(quiet, purge=True)
    eventually(lambda: box.nomad.collect_garbage() or not box.nomad.api.get("/v1/allocations"), "it to be collected")
    # Without its data the client never gets round to stopping the task.
    shutil.rmtree(client.data_dir / "client")
    client.start()

    assert cli("sync", *CLUSTER, "--json", "--grace", "0").verdicts([entry]) == {("hold", "still_serving")}
    assert entry in box.consul.catalog(box.host.name)
    assert server.request("GET", "/").decode() == allocation["ID"]
