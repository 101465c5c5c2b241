"""Simulated hosts are as good as real ones to Nomad's server, and to cluster scope."""

from tests.support.cluster_scope import CLUSTER, fleet_env
from tests.support.sandbox.simulated import SimulatedHosts


def test_only_the_entry_of_the_allocation_that_completed_is_removed(new_sandbox, new_cli):
    box = new_sandbox(hosts=0, heartbeat="1h")
    hosts = SimulatedHosts(box)
    finished, *live = hosts.run(hosts.add(3), each=2)
    hosts.complete([finished])

    result = new_cli(box, env=fleet_env(box))("sync", *CLUSTER, "--json")

    assert result.verdicts([finished.entry]) == {("remove", "allocation_finished")}
    assert len(live) == 5
    assert {entry for node in hosts.nodes for entry in box.consul.catalog(node.name)} == {a.entry for a in live}
