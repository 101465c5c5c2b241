"""A client returns with its state wiped, while containers that show no port on the host run on."""

import pytest

from tests.scenarios.docker_host import HEARTBEAT, DockerHost
from tests.scenarios.watching import SERVING, UNCONFIRMED

SHAPES = ("alloc_address", "no_port")
SYNC = ("sync", "--json", "--grace", "0")


@pytest.mark.full
def test_containers_that_a_wiped_client_left_running_are_held_with_and_without_earlier_state(new_sandbox, new_cli):
    box = new_sandbox(containers=True, heartbeat=HEARTBEAT)
    docker = DockerHost(box, new_cli(box, box.host), SHAPES)
    docker.return_wiped()
    assert docker.while_running() == {shape: {SERVING} for shape in SHAPES}
    stateless = new_cli(box, box.host)(*SYNC)
    assert (stateless.code, stateless.verdicts(docker.entries_of(SHAPES))) == (0, {SERVING})

    docker.kill()
    assert docker.once_dead() == {shape: {"allocation_forgotten"} for shape in SHAPES}


@pytest.mark.full
def test_where_processes_are_hidden_they_are_still_held_and_doctor_names_the_cure(new_sandbox, new_cli):
    box = new_sandbox(containers=True, heartbeat=HEARTBEAT)
    docker = DockerHost(box, new_cli(box, box.host, hidepid=True), SHAPES)
    docker.return_wiped()
    # The first one's port answers on the host's own bridge.
    held = {"alloc_address": {SERVING}, "no_port": {UNCONFIRMED}}
    assert docker.while_running() == held
    stateless = new_cli(box, box.host, hidepid=True)(*SYNC)
    assert {shape: stateless.verdicts(docker.entries[shape]) for shape in SHAPES} == held

    def host_check(cli):
        [check] = [check for check in cli("doctor", "--json").json["checks"] if check["name"] == "host"]
        return check

    blind = host_check(docker.cli)
    assert blind["status"] in ("warning", "fault") and "hidepid" in blind["fix"], blind
    assert host_check(new_cli(box, box.host))["status"] == "ok"
