"""A host dies that was one of Nomad's three servers."""

import pytest

from tests.scenarios.watching import PATIENCE, removals
from tests.support.cluster_scope import CLUSTER, HEARTBEAT, fleet_env, wait_dead
from tests.support.sandbox.agent import merged
from tests.support.wait import eventually

pytestmark = pytest.mark.full

# As real hosts do, it has an address that the other servers do not share.
ADDRESS = "127.0.0.3"
KEPT = {("keep", "nomad_agent")}


def add_third_server(box, *, client):
    host = box.add_host("server3", start=False)
    agent, like = host.nomad, box.nomad.server.config
    agent.address = ADDRESS
    own = {"bind_addr": ADDRESS, "advertise": dict.fromkeys(("http", "rpc", "serf"), ADDRESS)}
    agent.config = merged(agent.config, own, {"server": like["server"]}, {"server": {"bootstrap_expect": 0}})
    if not client:
        del agent.config["client"]
    box.give_nomad_tokens()
    host.start()

    def votes():
        return [server["Voter"] for server in box.nomad.api.get("/v1/operator/raft/configuration")["Servers"]]

    eventually(lambda: votes() == [True] * 3, "it to vote")
    return host


def agent_entries(box, node):
    return {entry for entry in box.consul.catalog(node) if entry.startswith(("_nomad-server-", "_nomad-client-"))}


@pytest.mark.parametrize("role", ["server", "server_and_client"])
def test_a_dead_servers_entries_go_after_the_grace_period_and_the_living_ones_stay(new_sandbox, new_cli, role):
    box, client = new_sandbox(servers=2, hosts=0, heartbeat=HEARTBEAT), role != "server"
    host = add_third_server(box, client=client)
    # A server registers its HTTP, RPC and gossip ports.
    counts = {"server": 3, "server2": 3, host.name: 3 + client}
    eventually(lambda: {node: len(agent_entries(box, node)) for node in counts} == counts, "the agents' entries")
    own, others = agent_entries(box, host.name), agent_entries(box, "server") | agent_entries(box, "server2")
    cli = new_cli(box, env=fleet_env(box))

    def sync(grace):
        return cli("sync", *CLUSTER, "--json", "--grace", grace)

    # Its Consul agent alone is no witness to the death of a server that its peers still hear.
    host.consul.kill()
    wait_dead(box, host)
    assert sync("0").verdicts(own | others) == KEPT

    host.power_cut()

    def noticed():
        members = box.nomad.api.get("/v1/agent/members")["Members"]
        nodes = box.nomad.api.get("/v1/nodes")
        return all(m["Status"] != "alive" for m in members if m["Addr"] == ADDRESS) and all(
            node["Status"] == "down" for node in nodes
        )

    eventually(noticed, "Nomad to notice", timeout=PATIENCE)
    assert sync("1h").verdicts(others) == KEPT and agent_entries(box, host.name) == own
    stateless = new_cli(box, env=cli.env)("plan", *CLUSTER, "--json", "--grace", "0")
    assert (stateless.verdicts(own), stateless.verdicts(others)) == ({("remove", "host_dead")}, KEPT)

    def gone():
        assert sync("1s").verdicts(others) == KEPT
        return not agent_entries(box, host.name)

    eventually(gone, "its entries to go")
    assert removals(cli) == {entry: {"host_dead"} for entry in own}
