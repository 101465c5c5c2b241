"""The Nomad client crashes and stays down. Its tasks run on, and die later."""

from tests.scenarios import docker_host
from tests.scenarios.faults import wait_status
from tests.scenarios.watching import LIVE, SERVING, Watcher, removals
from tests.support.cluster_scope import HEARTBEAT, more_passes
from tests.support.layouts import also_with_workload_identity
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually


@also_with_workload_identity
def test_a_daemon_with_only_its_clients_address_goes_on_judging_after_that_client_crashes(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True, heartbeat=HEARTBEAT)
    host, allocations = box.host, box.run_job(web_job())
    entries, cli = box.entries(*allocations), new_cli(box)
    assert cli.env["NOMAD_ADDR"] == host.nomad.url
    watcher = Watcher(cli)
    watcher.wait_for(entries, LIVE)
    more_passes(watcher.daemon)

    host.nomad.kill()
    wait_status(box, allocations, "lost")
    watcher.wait_for(entries, SERVING)
    watcher.daemon.wait_healthy()
    assert not removals(cli)

    host.nomad.power_cut()
    assert watcher.wait_removed(box, host.name, entries) == {entry: {"task_dead"} for entry in entries}


def test_bridge_mode_containers_that_die_after_their_client_go_and_the_hold_shows_until_then(new_sandbox, new_cli):
    box = new_sandbox(containers=True, heartbeat=docker_host.HEARTBEAT)
    docker = docker_host.DockerHost(box, new_cli(box, box.host), ("bridge",))
    daemon = docker.watcher.daemon
    eventually(lambda: not box.consul.api.get("/v1/health/state/critical"), "the container to pass its check")
    assert (daemon.metric("held_entries"), daemon.metric("oldest_hold_seconds")) == (0, 0)

    box.host.nomad.kill()
    docker.wait_status("lost")
    assert docker.while_running() == {"bridge": {SERVING}}
    assert (daemon.metric("held_entries", passing="true"), daemon.metric("stale_entries")) == (2, 0)
    age = daemon.metric("oldest_hold_seconds")
    assert age > 0
    eventually(lambda: daemon.metric("oldest_hold_seconds") > age, "the hold to age")

    # Its group service has no check, and so would take traffic for ever.
    docker.kill()
    assert docker.once_dead() == {"bridge": {"task_dead"}}
    more_passes(daemon)
    assert (daemon.metric("held_entries"), daemon.metric("oldest_hold_seconds")) == (0, 0)
