"""Consul nodes that are not what their names say: cloned, renamed, or left behind by a host that is gone."""

import pytest

from tests.scenarios.faults import disarm_nomad, wait_status
from tests.scenarios.watching import LIVE, UNCONFIRMED, removals
from tests.support.cluster_scope import CLUSTER, HEARTBEAT, entry_id, fleet_env, wait_dead
from tests.support.layouts import also_with_workload_identity
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually


def complaints(doctor):
    return [check for check in doctor.json["checks"] if check["status"] in ("fault", "warning")]


@also_with_workload_identity
def test_a_cloned_host_leaves_the_entries_of_the_host_whose_name_it_has_and_names_the_clash(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    original = box.host
    entries = box.entries(*box.run_job(web_job()))
    clone = box.add_host("clone", consul_config={"node_name": original.name}, start=False)
    box.give_nomad_tokens()
    clone.start()
    ids = {host.consul.api.get("/v1/agent/self")["Config"]["NodeID"] for host in (original, clone)}
    assert len(ids) == 2 and entries <= clone.consul.api.get(f"/v1/catalog/node/{original.name}")["Services"].keys()

    cli = new_cli(box, clone)
    for command in (("shutdown", "--force"), ("startup",), ("sync", "--grace", "0")):
        result = cli(*command)
        assert entries <= box.consul.catalog(original.name).keys()
        assert result.code == 1
        assert original.name in result.stdout + result.stderr and "node ID" in result.stdout + result.stderr
    assert not removals(cli)

    doctor = cli("doctor", "--json")
    faults = [check for check in doctor.json["checks"] if check["status"] == "fault"]
    assert doctor.code == 1 and faults
    assert all(original.name in check["detail"] and "node ID" in check["detail"] for check in faults), faults
    # Whatever else it warns of must be as true of the original.
    usual = {check["name"] for check in complaints(new_cli(box, original)("doctor", "--json"))}
    assert [check for check in complaints(doctor) if check not in faults and check["name"] not in usual] == []


@pytest.mark.full
def test_a_renamed_consul_agent_stays_linked_to_its_running_client(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    host = box.host
    live = box.entries(*box.run_job(web_job()))
    host.consul.api.put("/v1/agent/leave")
    host.consul.stop()
    # Gossip refuses a second name for a node ID for as long as it remembers the first.
    box.consul.api.put(f"/v1/agent/force-leave/{host.name}", prune=True)
    eventually(lambda: host.name not in {m["Name"] for m in box.consul.api.get("/v1/agent/members")}, "the old name")
    host.consul.config["node_name"] = "renamed"
    host.consul.start()
    eventually(lambda: live <= box.consul.catalog("renamed").keys(), "the entries under the new name")
    assert host.nomad.node()["Attributes"]["unique.consul.name"] == host.name

    cli = new_cli(box)
    doctor = cli("doctor", "--json")
    assert doctor.code == 0 and "NOMAD_ADDR" not in str(complaints(doctor)), complaints(doctor)

    disarm_nomad(box, host)
    host.consul.register(stale := entry_id(), "web")
    planned = new_cli(box, env=fleet_env(box))("plan", *CLUSTER, "--json", "--grace", "0")
    assert planned.verdicts(live) == {LIVE} and "marks it" in planned.findings[stale]["detail"]
    result = cli("sync", "--json")
    assert (result.verdicts(live), result.verdicts([stale])) == ({LIVE}, {("remove", "allocation_forgotten")})
    assert stale not in box.consul.catalog("renamed").keys() | host.consul.services().keys()


@also_with_workload_identity
def test_a_terminated_host_with_no_serf_health_and_no_member_is_cleaned_after_the_grace_period(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True, heartbeat=HEARTBEAT)
    host, allocations = box.host, box.run_job(web_job())
    entries = box.entries(*allocations)
    before = box.consul.api.get(f"/v1/catalog/node/{host.name}")
    host.power_cut()
    wait_dead(box, host)
    box.consul.api.put(f"/v1/agent/force-leave/{host.name}", prune=True)
    eventually(lambda: not box.consul.catalog(host.name), "Consul to drop the node")
    eventually(lambda: host.name not in {m["Name"] for m in box.consul.api.get("/v1/agent/members")}, "no member")
    # As when the agent's last syncs reach the leader after its leave: they bring the node back without its check.
    node = {key: before["Node"][key] for key in ("ID", "Node", "Address")}
    for service in before["Services"].values():
        box.consul.api.put("/v1/catalog/register", {**node, "Service": service})
    assert box.consul.api.get(f"/v1/health/node/{host.name}") == []
    wait_status(box, allocations, "lost")

    cli = new_cli(box, env=fleet_env(box))
    in_grace = cli("sync", *CLUSTER, "--json", "--grace", "1h")
    assert in_grace.verdicts(entries) == {UNCONFIRMED}
    assert not any("is alive" in in_grace.findings[entry]["detail"] for entry in entries)
    eventually(lambda: cli("sync", *CLUSTER, "--grace", "1s") and not box.consul.catalog(host.name), "them to go")
    assert removals(cli) == {entry: {"host_dead"} for entry in before["Services"]}
