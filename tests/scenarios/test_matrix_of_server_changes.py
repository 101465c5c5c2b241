"""Every shape of task against a purge, a restore and a drain. Running tasks' entries stay, and dead ones go."""

import pytest

from tests.scenarios.docker_host import SLOW_STOPS, DockerHost, slow_to_stop
from tests.scenarios.faults import disarm_nomad, snapshot_that_stops_no_task
from tests.scenarios.watching import LIVE, SERVING
from tests.support.layouts import also_with_workload_identity
from tests.support.sandbox.jobs import SHAPES
from tests.support.wait import eventually

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


@also_with_workload_identity
def test_purged_jobs_entries_stay_until_their_tasks_die(new_sandbox, new_cli):
    box = new_sandbox(containers=True, client_config=SLOW_STOPS)
    docker = DockerHost(box, new_cli(box, box.host), change=slow_to_stop)
    disarm_nomad(box, box.host)
    for job in docker.jobs.values():
        box.nomad.stop_job(job, purge=True)
    eventually(lambda: box.nomad.api.get("/v1/allocations") == [], "the servers to forget them")
    docker.watcher.wait_for(docker.entries_of(SHAPES), SERVING)  # While the tasks run, only the audit sees a purge.
    assert docker.while_running() == {shape: {SERVING} for shape in SHAPES}
    assert docker.kill_in_two_halves() == {shape: {"allocation_forgotten"} for shape in SHAPES}


def test_after_a_restore_entries_stay_until_their_tasks_die(new_sandbox, new_cli):
    box = new_sandbox(containers=True)
    cli = new_cli(box, box.host)  # First, so that its token is in the snapshot.
    snapshot = snapshot_that_stops_no_task(box, box.host)
    # Batch jobs, since a deployment's health report would move the index at a time of its own choosing.
    docker = DockerHost(box, cli, Type="batch")
    disarm_nomad(box, box.host)
    box.nomad.restore(snapshot)
    eventually(lambda: len(box.nomad.api.get("/v1/allocations")) == 1, "the servers to forget them")
    assert docker.while_running() == {shape: {SERVING} for shape in SHAPES}
    assert docker.kill_in_two_halves() == {shape: {"allocation_quiet"} for shape in SHAPES}


def test_in_a_drain_entries_stay_until_their_tasks_die(new_sandbox, new_cli):
    box = new_sandbox(containers=True, client_config=SLOW_STOPS)
    docker = DockerHost(box, new_cli(box, box.host), change=slow_to_stop)
    disarm_nomad(box, box.host)
    box.nomad.api.put(f"/v1/node/{box.host.nomad.node_id}/drain", {"DrainSpec": {"Deadline": -1}})
    eventually(lambda: {a["DesiredStatus"] for a in box.nomad.api.get("/v1/allocations")} == {"stop"}, "the drain")
    assert docker.while_running() == {shape: {LIVE} for shape in SHAPES}
    assert docker.kill_in_two_halves() == {shape: {"allocation_finished"} for shape in SHAPES}
