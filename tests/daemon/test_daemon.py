"""`run`. Where the interval is an hour, only a change in Nomad or Consul can have caused a pass."""

import json
import socket

from tests.support.cluster_scope import more_passes, passes
from tests.support.observer import Observer
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import SECOND, web_job
from tests.support.wait import eventually


def test_a_change_in_consul_wakes_it_and_its_metrics_hold_no_ids(bare_host, sweep):
    daemon = sweep.daemon("--interval", "1h")
    bare_host.stale("billing", key="billing-1")
    bare_host.host.consul.api.put("/v1/agent/service/register", {"ID": bare_host.entry_id("web"), "Name": "web"})
    eventually(lambda: daemon.metric("removals_total", reason="allocation_finished", outcome="removed") == 1, "it")
    assert bare_host.observer.anywhere() == {"billing-1"}
    assert daemon.metric("entries", verdict="keep", reason="not_ours") == 1
    assert daemon.metric("last_success_timestamp_seconds") > 1e9
    assert not any(text in daemon.get("/metrics")[1] for text in (bare_host.finished, "billing"))


def test_a_pause_leaves_health_at_200_degraded_and_its_end_wakes_the_daemon(bare_host, sweep):
    stale = bare_host.stale()
    bare_host.observer.client.kv.put("consul-reconciler/paused", "")
    daemon = sweep.daemon("--interval", "1h")
    assert json.loads(daemon.health()[1])["status"] == "degraded"
    assert stale in bare_host.observer.everywhere()
    bare_host.observer.client.kv.delete("consul-reconciler/paused")
    eventually(lambda: not bare_host.observer.anywhere(), "the entry to go")


def test_the_timer_runs_passes_and_the_log_is_quiet_while_nothing_changes(bare_host, sweep):
    stale = bare_host.stale()
    daemon = sweep.daemon("--interval", "100ms", "--dry-run", "--log-format", "json")
    more_passes(daemon, 10)
    assert [json.loads(line)["message"] for line in daemon.log.splitlines()] == ["running", "stale entry stays"]
    assert daemon.metric("entries", verdict="remove") == 1
    assert (daemon.stop(), bare_host.observer.everywhere()) == (0, {stale})


def test_a_port_that_is_taken_gives_one_line(sweep):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = sweep("run", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert (result.code, result.stderr.count("\n"), "--listen" in result.stderr) == (1, 1, True)


def test_restarts_of_either_agent_and_of_itself_remove_nothing(new_sandbox, new_cli):
    box = new_sandbox()
    live, cli, host = box.entries(*box.run_job(web_job(count=2))), new_cli(box), box.host
    for agent in (host.nomad, host.consul, box.nomad.server):
        agent.kill()
    daemon = cli.daemon("--interval", "1s", "--grace", "0", wait=False)

    def fails_for(name):
        eventually(lambda: daemon.health()[0] == 503 and name in daemon.health()[1], f"/health to blame {name}")

    fails_for("Consul")
    host.consul.start()
    fails_for("Nomad")
    host.nomad.start(wait=False)  # Without its server: no leader.
    more_passes(daemon, 1)
    box.nomad.server.start()
    daemon.wait_healthy()
    host.nomad.restart()
    daemon.wait_healthy()
    eventually(lambda: daemon.metric("entries", reason="allocation_live") == len(live), "all to be live")
    assert daemon.stop() == 0
    assert "service deregistered" not in daemon.log
    assert "Traceback" not in daemon.log
    assert live <= Observer(host.consul).everywhere()


def test_no_live_entry_is_removed_while_allocations_start_restart_and_roll(new_sandbox, new_cli):
    box = new_sandbox()

    def version(number):
        update = {"Canary": 1, "AutoPromote": True, "MaxParallel": 3, "HealthCheck": "task_states"}
        web = web_job("web", count=3, Meta={"version": str(number)})
        web["TaskGroups"][0]["Update"] = update | {"MinHealthyTime": SECOND // 10}
        return web

    def deployed(number):
        deployment = box.nomad.api.get("/v1/job/web/deployment") or {}
        return (deployment.get("JobVersion"), deployment.get("Status")) == (number, "successful")

    ended_when_removed = []

    def witness(request, forward):
        allocation = request.target.partition("_nomad-task-")[2][:36]
        ended_when_removed.append(box.nomad.api.get(f"/v1/allocation/{allocation}")["ClientStatus"])
        return forward()

    with Proxy(box.host.consul) as proxy:
        proxy.on("^PUT /v1/agent/service/deregister/", witness)
        daemon = new_cli(box).daemon("--interval", "50ms", "--grace", "0", env={"CONSUL_HTTP_ADDR": proxy.url})
        for number in range(30):
            if number >= 3 and passes(daemon) > 20:  # A busy machine needs more deployments for that many passes.
                break
            box.nomad.submit(version(number))
            eventually(lambda number=number: deployed(number), "the deployment", timeout=120)
            running = [a for a in box.nomad.allocations(version(number), "running") if a["DesiredStatus"] == "run"]
            box.nomad.api.put(f"/v1/client/allocation/{running[0]['ID']}/restart", {})
        eventually(lambda: len(box.entries(*running)) == 6, "the last version's entries")
        assert passes(daemon) > 20
        daemon.stop()
    assert set(ended_when_removed) <= {"complete"}
    assert not any(a["ID"] in line for a in running for line in daemon.log.splitlines() if "deregistered" in line)
