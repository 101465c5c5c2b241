"""Following Nomad's servers when they are old, send no events, or lose their leader."""

import json
from contextlib import ExitStack

import pytest

from tests.conftest import OLDEST_NOMAD
from tests.daemon.following import SCOPES, Follower, Hosts
from tests.scenarios.test_deposed_leader import cut_off, rpc, run_in_group
from tests.support.needs import needs
from tests.support.wait import eventually

pytestmark = pytest.mark.full


def test_the_oldest_nomad_sends_the_events_through_a_server_and_through_a_client(new_sandbox):
    box = new_sandbox(nomad_version=OLDEST_NOMAD, heartbeat="1h")
    hosts = Hosts(box)
    for scope in SCOPES:
        for agent in (box.nomad.server, box.host.nomad):
            with Follower(hosts, scope, nomad=agent) as follower:
                running = follower.run()
                follower.start()
                follower.removes_on_an_event(running)


def test_servers_without_an_event_broker_are_followed_by_blocking_queries(new_sandbox):
    hosts = Hosts(new_sandbox(heartbeat="1h", server_config={"server": {"enable_event_broker": False}}))
    for scope in SCOPES:
        with Follower(hosts, scope) as follower:
            follower.does_without_the_stream()


@pytest.mark.parametrize("scope", SCOPES)
def test_a_daemon_leaves_a_leader_that_is_cut_off_and_fails_if_it_has_no_other_address(own_network, new_sandbox, scope):
    needs("setpriv")
    box = new_sandbox(servers=3, heartbeat="1h", start=False)
    servers, old = box.nomad.servers, box.nomad.servers[0]
    run_in_group(old)
    hosts = Hosts(box.start())

    def old_leads():
        if (leader := box.nomad.leader()) is not old:
            leader.api.put("/v1/operator/raft/transfer-leadership", address=rpc(old))
        return leader is old

    with ExitStack() as stack:
        follower, stranded = (stack.enter_context(Follower(hosts, scope, nomad=old)) for _ in range(2))
        running = follower.run()
        eventually(old_leads, "the first server to lead", interval=1)
        addresses = json.dumps([follower.nomad.url, *(server.url for server in servers[1:])])
        follower.start(settings=f"[nomad]\naddresses = {addresses}", env={"NOMAD_ADDR": None})
        stranded.start("--dry-run")
        follower.subscribed()

        peers = cut_off(old, servers)
        eventually(lambda: box.nomad.current_leader() in peers, "a new leader")
        running.end()
        follower.removes(running)
        follower.daemon.wait_healthy()
        stranded.daemon.wait_healthy(503)
        assert "leader" in stranded.daemon.health()[1]
