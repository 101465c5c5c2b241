"""Every shape of task against each fault of its host. Running tasks' entries stay, and dead ones go."""

import pytest

from tests.scenarios.docker_host import HEARTBEAT, DockerHost
from tests.scenarios.faults import disarm_nomad
from tests.scenarios.watching import LIVE, SERVING, removals
from tests.support.sandbox.jobs import SHAPES, shaped_job

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


@pytest.fixture
def docker(new_sandbox, new_cli):
    box = new_sandbox(containers=True, heartbeat=HEARTBEAT)
    return DockerHost(box, new_cli(box, box.host))


def test_after_a_power_cut_the_last_boots_entries_go_and_new_ones_stay(docker):
    docker.reboot_without_nomad()
    assert docker.once_dead() == {shape: {"host_rebooted"} for shape in SHAPES}

    docker.host.nomad.start()
    # Not the old jobs' replacements: those jobs may not restart, so one failed start would leave a shape out.
    jobs = {shape: shaped_job(shape) for shape in SHAPES}
    for job in jobs.values():
        docker.box.nomad.submit(job)
    new = {shape: docker.box.entries(*docker.box.run_job(job)) for shape, job in jobs.items()}
    docker.watcher.outlast_grace()
    assert {shape: docker.watcher.verdicts(new[shape]) for shape in SHAPES} == {shape: {LIVE} for shape in SHAPES}
    assert not set().union(*new.values()) & removals(docker.cli).keys()


def test_in_a_partition_entries_stay_until_their_tasks_die(docker):
    disarm_nomad(docker.box, docker.host)
    docker.box.nomad.cut_off(docker.host.nomad)
    docker.wait_status("lost")
    assert docker.while_running() == {shape: {SERVING} for shape in SHAPES}
    assert docker.kill_in_two_halves() == {shape: {"allocation_quiet"} for shape in SHAPES}


def test_after_a_client_crash_entries_stay_until_their_tasks_die(docker):
    docker.host.nomad.kill()
    docker.wait_status("lost")
    assert docker.while_running() == {shape: {SERVING} for shape in SHAPES}
    assert docker.kill_in_two_halves() == {shape: {"task_dead"} for shape in SHAPES}


def test_beside_a_wiped_client_entries_stay_until_their_tasks_die(docker):
    docker.return_wiped()
    assert docker.while_running() == {shape: {SERVING} for shape in SHAPES}
    assert docker.kill_in_two_halves() == {shape: {"allocation_forgotten"} for shape in SHAPES}
