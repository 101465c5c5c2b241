"""A node is purged under its running client, which registers it again."""

from tests.support.cluster_scope import CLUSTER, QUICK, config, entry_id, fleet_env, passes
from tests.support.observer import Observer
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually

ONCE = {"RestartPolicy": {"Attempts": 0, "Mode": "fail"}, "ReschedulePolicy": {"Attempts": 0, "Unlimited": False}}


def batch(name):
    return job(name, group(tasks=[task(services=[service(name)])], **ONCE), Type="batch")


def end_with_an_entry(box, spec, allocation):
    """Returns an entry of the allocation, made once it has ended with no order to stop."""

    def ended():
        box.host.kill_tasks(allocation["ID"])
        [now] = [found for found in box.nomad.allocations(spec) if found["ID"] == allocation["ID"]]
        return now["ClientStatus"] in {"complete", "failed"} and now

    assert eventually(ended, "the allocation to end")["DesiredStatus"] == "run"
    eventually(lambda: not box.entries(allocation), "Nomad to deregister it")
    key = entry_id(allocation["ID"])
    box.host.consul.api.put("/v1/agent/service/register", {"ID": key, "Name": spec["ID"], "Port": box.ports.one()})
    return key


def test_an_allocation_that_is_older_than_its_node_is_not_finished_by_nomads_word(new_sandbox, new_cli):
    box = new_sandbox(heartbeat="2s")
    node_id, [older] = box.host.nomad.node_id, box.run_job(batch("older"))
    scheduler = box.nomad.api.get("/v1/operator/scheduler/configuration")["SchedulerConfig"]
    with Proxy(box.nomad.server) as proxy:
        cli = new_cli(box, env=fleet_env(box) | {"NOMAD_ADDR": proxy.url})
        # The daemon keeps the node from before the purge, unless it reads that one node again.
        proxy.streams.drop(lambda event: event["Topic"] == "Node")
        first = {}
        proxy.on(r"^GET /v1/nodes\b", lambda _, forward: first.setdefault("answer", forward()))
        daemon = cli.daemon(*CLUSTER, "--interval", "1h", *config(cli, QUICK))
        eventually(lambda: passes(daemon), "its first pass")
        # The client is faster than the scheduler, which would mark the allocation lost.
        box.nomad.api.put("/v1/operator/scheduler/configuration", scheduler | {"PauseEvalBroker": True})
        box.nomad.purge_node(node_id)
        eventually(lambda: [n for n in box.nomad.api.get("/v1/nodes") if n["Status"] == "ready"], "it to be back")
        held = end_with_an_entry(box, batch("older"), older)
        eventually(lambda: held in daemon.log, "the daemon to judge it")
        assert held in Observer(box.host.consul).catalog() and "allocation_finished" not in daemon.log
        result = cli("plan", *CLUSTER, "--json")
        assert result.verdicts([held]) == {("hold", "unconfirmed")}
        assert "though not told to stop" in result.findings[held]["detail"]
        assert "the Nomad client does not have it" in result.findings[held]["detail"]

        box.nomad.api.put("/v1/operator/scheduler/configuration", scheduler)
        [newer] = box.run_job(batch("newer"))
        finished = end_with_an_entry(box, batch("newer"), newer)
        eventually(lambda: finished in cli("history", "--json").stdout, "an ordinary failure's entry to go")
