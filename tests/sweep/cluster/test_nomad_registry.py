"""Nomad's own registry on real agents."""

import socket

import pytest

from tests.doctor.diagnosis import diagnose
from tests.support.cluster_scope import (
    CLUSTER,
    HEARTBEAT,
    config,
    finished_allocation,
    fleet_env,
    health,
    more_passes,
    passes,
)
from tests.support.policies import policy
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually

SWEEP = (*CLUSTER, "--sweep-nomad-registry")
NOW = ("--json", "--grace", "0")
PAUSE = "/v1/kv/consul-reconciler/paused"
RIGHT = "delete-service-registration"
PURGED = ("reported", "removed", "daemon", "alone", "changed")


def native_job(name, *services, port="http", **fields):
    registered = [service(own, port, Provider="nomad") for own in services or [name]]
    return job(name, group(tasks=[task(services=registered)]), **fields)


def records(box, name, namespace="default"):
    return box.nomad.api.get(f"/v1/service/{name}", namespace=namespace)


def run(box, spec):
    """Returns the job's allocation once its last service is registered."""
    [allocation] = box.nomad.run(spec)
    name = spec["TaskGroups"][0]["Tasks"][0]["Services"][-1]["Name"]
    eventually(lambda: records(box, name, spec.get("Namespace", "default")), "its record")
    return allocation


def answers(record, kind):
    with socket.socket(type=kind) as caller:
        caller.settimeout(2)
        caller.connect((record["Address"], record["Port"]))
        caller.send(b"?")
        return caller.recv(512)


def said(result, name):
    [found] = [f for f in result.json["leftovers"] if (f["kind"], f["service"]) == ("nomad_service", name)]
    return found["verdict"], found["reason"], found["outcome"]


def may_delete(box, name="nomad-registry"):
    return {"NOMAD_TOKEN": box.nomad.create_token(policy("nomad-read", name)).secret}


def only(cli, name):
    return config(cli, f'include = {{ services = ["{name}", "live"] }}')


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    """A job was purged while its host was dead. Each test has one of its services, in the namespace `team`."""
    box = new_module_sandbox(hosts=2, heartbeat=HEARTBEAT)
    if box.nomad.version < (1, 10, 4):
        pytest.skip("this Nomad deletes the records of a node that goes down")
    box.nomad.api.put("/v1/namespace/team", {"Name": "team"})
    purged, dead = native_job("purged", *PURGED, host="host2", Namespace="team"), box.hosts[1]
    run(box, native_job("live", host="host1"))
    run(box, purged)
    dead.nomad.power_cut()
    box.nomad.stop_job(purged, purge=True)
    eventually(lambda: box.nomad.api.get(f"/v1/node/{dead.nomad.node_id}")["Status"] == "down", "the node to go down")
    yield box
    assert records(box, "live")


@pytest.fixture
def cli(box, new_cli):
    return new_cli(box, env=fleet_env(box))


def test_a_record_of_a_job_purged_on_a_dead_host_is_shown_and_changes_no_exit_code(box, cli):
    result = cli("sync", *CLUSTER, *NOW, env=may_delete(box))
    assert (result.code, result.json["warnings"]) == (0, [])
    assert said(result, "reported") == ("hold", "not_enabled", None)
    assert said(result, "live") == ("keep", "allocation_live", None)
    table = cli("plan", *CLUSTER).stdout
    assert "reported" in table and "Nothing is stale" not in table
    assert not diagnose(cli, *CLUSTER, "--grace", "0").expect("warning", "nomad registry", "reported").faults
    assert records(box, "reported", "team")


def test_it_is_removed_on_request_with_the_right_and_no_brake(box, cli):
    flags, env = (*SWEEP, *NOW, *only(cli, "removed")), may_delete(box)
    denied = cli("sync", *flags)
    assert (denied.code, said(denied, "removed")) == (1, ("remove", "host_dead", "failed")) and RIGHT in denied.stdout
    assert cli("sync", *flags, "--dry-run", env=env).code == 3
    box.consul.api.put(PAUSE, b"")
    try:
        assert said(cli("sync", *flags, env=env), "removed") == ("hold", "paused", None)
    finally:
        box.consul.api.delete(PAUSE)
    [record] = records(box, "removed", "team")

    result = cli("sync", *flags, env=env)

    assert (result.code, said(result, "removed")) == (0, ("remove", "host_dead", "removed"))
    assert not records(box, "removed", "team") and records(box, "reported", "team")
    assert record["ID"] in cli("history", "--json").stdout


def test_the_daemon_keeps_its_findings_through_changes_and_removes_when_the_grace_period_ends(box, cli):
    with Proxy(box.nomad.server) as proxy:
        env = may_delete(box) | {"NOMAD_ADDR": proxy.url}
        daemon = cli.daemon(*SWEEP, *only(cli, "daemon"), "--grace", "2s", "--interval", "1h", env=env)
        eventually(lambda: daemon.metric("leftover_removals_total", kind="nomad_service", outcome="removed") == 1)
        assert not records(box, "daemon", "team")
        reads, before = proxy.count("/v1/service"), passes(daemon)
        finished_allocation(box)
        eventually(lambda: passes(daemon) > before, "a pass for the change")
        assert proxy.count("/v1/service") == reads
        assert daemon.metric("leftovers", kind="nomad_service", reason="allocation_live") == 1


def test_without_consul_the_daemon_removes_it_and_doctor_names_a_missing_right(box, cli):
    alone, nowhere = (*SWEEP, "--no-consul"), {"CONSUL_HTTP_ADDR": f"http://127.0.0.1:{box.ports.one()}"}
    env = may_delete(box) | nowhere
    assert diagnose(cli, *alone, **nowhere).expect("fault", "nomad rights", RIGHT).faults == {"nomad rights"}
    assert not diagnose(cli, *alone, **env).expect("ok", "nomad rights", "remove records").faults

    daemon = cli.daemon(*alone, *only(cli, "alone"), "--grace", "1s", "--interval", "1h", env=env)

    eventually(lambda: not records(box, "alone", "team"), "the record to go")
    assert health(daemon)["status"] == "ok" and daemon.get("/v1/status")[0] == 200


@pytest.mark.full
def test_an_unread_registry_is_a_warning_where_it_is_only_reported_and_never_clean_without_consul(box, cli):
    with Proxy(box.nomad.server) as proxy:
        proxy.on("^GET /v1/services", respond(404, "404 page not found"))
        beside, swept = (cli("plan", *flags, env={"NOMAD_ADDR": proxy.url}) for flags in (CLUSTER, SWEEP))
    assert (beside.code, swept.code) == (0, 1) and "could not check Nomad's own registry" in beside.stderr
    blind = box.nomad.create_token('node { policy = "read" }')
    result = cli("plan", *CLUSTER, "--no-consul", env={"NOMAD_TOKEN": blind.secret})
    assert result.code == 1 and "read-job" in result.stderr


@pytest.mark.full
@pytest.mark.parametrize("fault", ["the record changes", "the allocation is back", "the delete does nothing"])
def test_a_record_is_read_again_before_its_delete_and_after_it(box, cli, fault):
    [record], [live] = records(box, "changed", "team"), records(box, "live")
    running = box.nomad.api.get(f"/v1/allocation/{live['AllocID']}") | {"ID": record["AllocID"]}
    with Proxy(box.nomad.server) as proxy:

        def back(request, forward):
            return respond(200, running)(request, forward) if proxy.count("changed.*filter=") else forward()

        rules = {
            "the record changes": ("changed.*filter=", rewrite(lambda found: [found[0] | {"ModifyIndex": 10**6}])),
            "the allocation is back": (f"/v1/allocation/{record['AllocID']}", back),
            "the delete does nothing": ("^DELETE", respond(200)),
        }
        proxy.on(*rules[fault])
        result = cli("sync", *SWEEP, *NOW, *only(cli, "changed"), env=may_delete(box) | {"NOMAD_ADDR": proxy.url})
    assert (result.code, said(result, "changed")[2]) == (1, "failed")
    assert records(box, "changed", "team") == [record]


@pytest.mark.full
def test_many_allocations_are_listed_and_an_unchanged_registry_is_not_read_again(box, cli):
    sleeper = task(services=[service("many", None, Provider="nomad")], command=["/bin/sleep", "600"])
    box.nomad.run(many := job("many", group(tasks=[sleeper], ports=(), count=20), host="host1", Type="batch"))
    eventually(lambda: len(records(box, "many")) == 20, "their records")
    with Proxy(box.nomad.server) as proxy:
        daemon = cli.daemon(*CLUSTER, "--no-consul", "--interval", "300ms", env={"NOMAD_ADDR": proxy.url})
        more_passes(daemon, 3)
        assert daemon.metric("leftovers", kind="nomad_service", reason="allocation_live") == 21
        assert proxy.count("/v1/service/many") == 1
        assert not any(proxy.count(f"/v1/allocation/{record['AllocID']}") for record in records(box, "many"))
    box.nomad.stop_job(many)


@pytest.mark.full
def test_a_task_that_registers_again_after_a_restore_keeps_its_record(new_sandbox, new_cli):
    box = new_sandbox(consul=False)
    # A client with no allocation that its servers know follows their whole index, and would stop the others.
    box.nomad.run(job("older", group(), Type="batch"))
    snapshot = box.nomad.snapshot()
    spec = native_job("forgotten", port=None, Type="batch")
    spec["TaskGroups"][0]["RestartPolicy"] = {"Attempts": 5, "Delay": 10**9, "Interval": 60 * 10**9, "Mode": "fail"}
    allocation = run(box, spec)["ID"]
    box.nomad.restore(snapshot)
    assert not records(box, "forgotten")
    box.host.kill_tasks(allocation)
    eventually(lambda: records(box, "forgotten"), "the restarted task to register again")

    result = new_cli(box, env=may_delete(box))("sync", *SWEEP, *NOW, "--no-consul")

    assert said(result, "forgotten") == ("hold", "still_serving", None)
    assert records(box, "forgotten") and allocation in box.host.tasks()


@pytest.mark.full
@pytest.mark.parametrize("release", ["1.3.14", "1.6.3"])
def test_old_nomad_leaves_the_record_of_a_task_that_ends_while_its_server_is_down(new_sandbox, new_cli, release):
    box = new_sandbox(consul=False, nomad_version=release)
    if box.nomad.version >= (1, 8):
        pytest.skip("this Nomad tries its delete again")
    ended = native_job("ended", Type="batch", Datacenters=["dc1"])
    ended["TaskGroups"][0] |= {"RestartPolicy": {"Attempts": 0, "Mode": "fail"}}
    ended["TaskGroups"][0] |= {"ReschedulePolicy": {"Attempts": 0, "Unlimited": False}}
    run(box, native_job("live", Datacenters=["dc1"]))
    allocation = run(box, ended)["ID"]
    box.nomad.server.kill()
    box.host.kill_tasks(allocation)
    eventually(lambda: "failed to delete service registration" in box.host.nomad.log, "the client to give up")
    box.nomad.server.start()
    box.nomad.wait_for(ended, "failed")
    cli, alone = new_cli(box), ("--json", "--no-consul")
    assert said(cli("plan", *CLUSTER, *alone), "ended") == ("hold", "not_enabled", None)
    assert "nomad-registry-old.hcl" in cli("sync", *SWEEP, *alone).stdout and records(box, "ended")

    result = cli("sync", *SWEEP, *alone, env=may_delete(box, "nomad-registry-old"))

    assert (result.code, said(result, "ended")) == (0, ("remove", "allocation_finished", "removed"))
    assert not records(box, "ended") and records(box, "live")


def test_a_record_goes_from_a_host_that_answers_only_once_its_port_is_closed(own_network, new_sandbox, new_cli):
    box = new_sandbox(consul=False, heartbeat="2s")
    if box.nomad.version < (1, 10, 4):
        pytest.skip("this Nomad deletes the records of a node that goes down")
    tasks = {
        "tcp": task(services=[service("tcp", Provider="nomad")]),
        "udp": task(services=[service("udp", Provider="nomad")], tcp=(), udp=["http"]),
        "no-port": task(services=[service("no-port", None, Provider="nomad")]),
        "no-route": task(services=[service("no-route", Provider="nomad", Address="192.0.2.1")]),
    }
    jobs = [job(name, group(tasks=[one])) for name, one in tasks.items()]
    for spec in jobs:
        run(box, spec)
    eventually(lambda: answers(records(box, "tcp")[0], socket.SOCK_STREAM), "the TCP port to open")
    eventually(lambda: answers(records(box, "udp")[0], socket.SOCK_DGRAM), "the UDP port to open")
    cli = new_cli(box, env=may_delete(box) | {"NOMAD_ADDR": box.nomad.server.url})
    box.host.nomad.kill()
    for spec in jobs:
        box.nomad.stop_job(spec, purge=True)
    eventually(lambda: box.nomad.api.get("/v1/nodes")[0]["Status"] == "down", "the node to go down")

    def left_after_a_sweep(*details):
        result = cli("sync", *SWEEP, *NOW, "--no-consul")
        left = {name for name in tasks if records(box, name)}
        return left, [detail for detail in details if detail not in result.stdout]

    doubts = ("accepts connections", "may serve UDP", "no port to try", "could not be tried")
    assert left_after_a_sweep(*doubts) == (set(tasks), [])
    box.host.nomad.forget()
    box.host.nomad.start()  # It lacks every allocation, and their tasks run on.
    assert left_after_a_sweep(*doubts) == (set(tasks), []) and len(box.host.tasks()) == len(tasks)
    box.host.nomad.power_cut()
    assert left_after_a_sweep("nomad service delete") == ({"no-port", "no-route"}, [])


@pytest.mark.full
def test_a_record_goes_when_restored_servers_never_hear_that_its_allocation_ended(new_sandbox, new_cli):
    box, spec = new_sandbox(), native_job("web", Type="batch")
    cli = new_cli(box, env=fleet_env(box) | may_delete(box))
    run(box, spec)
    snapshot = box.nomad.snapshot()
    box.nomad.stop_job(spec)
    box.nomad.wait_for(spec, "complete")
    box.nomad.restore(snapshot)
    assert said(cli("sync", *SWEEP, *NOW), "web") == ("keep", "allocation_live", None)

    box.nomad.stop_job(spec)
    eventually(lambda: box.nomad.allocations(spec)[0]["DesiredStatus"] == "stop", "it to be told to stop")
    assert said(cli("sync", *SWEEP, *NOW), "web") == ("remove", "allocation_quiet", "removed")
    assert box.nomad.allocations(spec, "running") and not records(box, "web")
