"""Node scope searches for its Nomad node only when there may be a new one."""

import pytest

from tests.daemon.following import SEARCH, Follower, Hosts
from tests.support.cluster_scope import HEARTBEAT, more_passes
from tests.support.wait import eventually

pytestmark = pytest.mark.full


def watches_its_node(follower):
    watch = rf"^GET /v1/node/{follower.hosts.box.host.nomad.node_id}\?.*index="
    eventually(lambda: follower.nomad.count(watch), "a watch on the client's node")


def test_no_pass_searches_while_the_client_is_down_and_a_reinstalled_one_is_found(new_sandbox):
    box = new_sandbox(heartbeat=HEARTBEAT)
    client, api = box.host.nomad, box.nomad.api
    with Follower(Hosts(box, simulated=0), "node") as follower:
        daemon, old = follower.start(), client.node_id
        client.wipe()
        eventually(lambda: api.get(f"/v1/node/{old}")["Status"] == "down", "the node to be down")
        follower.settle()
        for eligibility in ("ineligible", "eligible"):  # Each moves the index of the nodes.
            api.put(f"/v1/node/{old}/eligibility", {"Eligibility": eligibility})
            assert follower.cli("sync").code == 0
        assert daemon.stop() == 0
        daemon = follower.start(interval="100ms")
        more_passes(daemon, 3)
        assert daemon.stop() == 0
        follower.start()
        assert follower.nomad.count(SEARCH) == 1

        client.start()
        assert client.node_id != old
        watches_its_node(follower)


def test_a_client_that_is_reinstalled_before_its_old_node_is_down_is_found_by_its_first_entry(new_sandbox):
    box = new_sandbox(heartbeat="1h")
    client = box.host.nomad
    with Follower(Hosts(box, simulated=0), "node") as follower:
        follower.start()
        box.nomad.api.put(f"/v1/node/{client.node_id}/eligibility", {"Eligibility": "ineligible"})
        client.wipe()
        client.start()
        running = follower.run()
        watches_its_node(follower)
        follower.settle()
        follower.removes_on_an_event(running)
