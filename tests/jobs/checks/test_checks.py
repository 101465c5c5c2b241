"""Script checks and check_restart, in the daemon and on a real Consul."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.jobs.declared.declared_host import DeclaredHost, script, service
from tests.support.proxy import Proxy, respond
from tests.support.wait import consistently, eventually

AT_ONCE = 'restart {\nattempts = 100\ndelay = "0s"\n}'


def restart_after(limit, more='grace = "0s"'):
    return f"check_restart {{\nlimit = {limit}\n{more}\n}}"


def alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def test_exit_codes_timeouts_and_output_reach_consul_and_a_hung_script_delays_no_other(declared_host):
    pids = declared_host.folder / "pids"
    checks = [
        script("ok", f"date +%s.%N >> {declared_host.folder}/runs; env | grep -E '^(WHO|CONSUL_|NOTIFY_)'"),
        script("warn", "echo slow >&2; exit 1"),
        script("fail", "exit 9"),
        script("late", f"sleep 600 & echo $! >> {pids}; wait", timeout="500ms", interval="1h"),
        script("hung", f"echo $$ > {declared_host.folder}/hung; sleep 600", timeout="1h"),
        script("loud", r"head -c 3000000 /dev/zero | tr '\0' '\377'; echo end", interval="1h"),
        script("absent", "").replace("/bin/sh", "/no/such"),
    ]
    declared_host.declare(
        "a", service("web", 'task = "t"', *checks), declared_host.task("t", 'env { WHO = "${NOMAD_TASK_NAME}" }')
    )
    daemon = declared_host.daemon(env={"NOTIFY_SOCKET": declared_host.folder / "notify"})

    critical = dict.fromkeys(["fail", "late", "hung", "absent"], "critical")
    declared_host.wait_for_statuses(ok="passing", loud="passing", warn="warning", **critical)
    eventually(
        lambda: (
            "timed out after 500ms" in declared_host.checks()["late"]["Output"] and len(declared_host.times("runs")) > 5
        )
    )
    # Each check is critical before its first run too.
    eventually(lambda: declared_host.checks()["absent"]["Output"], "the absent script to be tried")
    eventually((declared_host.folder / "hung").read_text, "the hung script to start")
    outputs = {name: check["Output"] for name, check in declared_host.checks().items()}
    assert outputs["warn"] == "slow\n" and "/no/such" in outputs["absent"] and outputs["hung"] == ""
    assert outputs["loud"].endswith("end\n") and len(outputs["loud"].encode()) <= 4096
    assert outputs["ok"] == "WHO=t\n"
    eventually(lambda: not alive(pids.read_text().strip()), "the script's child to be killed")
    assert daemon.stop() == 0 and not alive((declared_host.folder / "hung").read_text().strip())


def test_a_script_that_is_ended_along_with_the_daemon_reports_nothing(declared_host):
    pid = declared_host.folder / "pid"
    probe = script("probe", f"echo $$ > {pid}; exec sleep 600", timeout="1h", more='initial_status = "passing"')
    declared_host.declare("a", declared_host.task("t", service("web", probe)))
    daemon = declared_host.daemon()
    running = eventually(lambda: int(pid.read_text() or 0))
    os.kill(running, signal.SIGTERM)
    eventually(lambda: not Path(f"/proc/{running}").exists())
    assert daemon.stop() == 0 and declared_host.statuses() == {"probe": "passing"}


def test_a_script_in_a_stopped_task_is_critical(declared_host):
    declared_host.declare(
        "a",
        service("web", script("probe", "true", more='task = "one"')),
        declared_host.task("one"),
        declared_host.task("two"),
    )
    declared_host.daemon()
    declared_host.wait_for_statuses(probe="passing")
    declared_host.set("one", 1)
    declared_host.wait_for_statuses(probe="critical")


def test_a_task_service_restarts_its_task_and_a_group_service_every_running_task(declared_host):
    own = service("own", script("own", declared_host.exits_with("own"), timeout="3s", more=restart_after(6)))
    shared = service(
        "shared",
        restart_after(2),
        script("shared", declared_host.exits_with("shared"), timeout="3s", more='task = "two"'),
    )
    declared_host.declare(
        "a", AT_ONCE, shared, declared_host.task("one", own), declared_host.task("two"), declared_host.task("stopped")
    )
    declared_host.set("stopped", 1)
    daemon = declared_host.daemon()
    declared_host.wait_for_statuses(own="passing", shared="passing")

    failed = declared_host.set("own", 2)
    first, *_ = eventually(lambda: declared_host.restarts("one"))
    assert first - failed >= 5 * 0.2 and not declared_host.restarts("two")
    declared_host.set("own", 0)
    declared_host.wait_for_statuses(own="passing", shared="passing")

    failed = declared_host.set("shared", 1)
    eventually(lambda: declared_host.restarts("two") and declared_host.restarts("one")[-1] > failed)
    assert not declared_host.restarts("stopped") and daemon.metric("check_restarts_total", outcome="restarted") >= 1


@pytest.mark.full
def test_restarts_end_with_the_attempts_also_across_a_restart_of_the_daemon(declared_host):
    tcp = f'check {{\ntype = "tcp"\ninterval = "1s"\ntimeout = "100ms"\n{restart_after(1)}\n}}'
    policy = 'restart {\nattempts = 2\ninterval = "1h"\ndelay = "2s"\n}'
    declared_host.declare(
        "a", declared_host.task("t", policy, service("web", 'port = "http"', tcp)), http=declared_host.box.ports.one()
    )
    for _ in range(2):
        daemon = declared_host.daemon()
        eventually(lambda d=daemon: "has had its restarts (2 in 1h)" in d.health()[1])
        assert json.loads(daemon.health()[1])["status"] == "degraded"
        first, second = declared_host.restarts("t")
        assert second - first > 1
        daemon.stop()


def test_an_outage_of_consul_restarts_nothing(declared_host):
    """The outages are a proxy's; the next test stops a real agent."""
    declared_host.declare(
        "a",
        AT_ONCE,
        declared_host.task("t", service("web", script("p", declared_host.exits_with("p"), more=restart_after(1)))),
    )
    with Proxy(declared_host.box.host.consul) as proxy:
        declared_host.daemon(env={"CONSUL_HTTP_ADDR": proxy.url})
        declared_host.wait_for_statuses(p="passing")

        proxy.on("^PUT /v1/agent/check/update", respond(500, "rpc error"))
        declared_host.api.put(f"/v1/agent/check/fail/{declared_host.checks()['p']['CheckID']}", note="TTL expired")
        consistently(lambda: not declared_host.restarts("t"), "a check that only lapsed", seconds=1.5)
        proxy.clear()
        proxy.on("^GET /v1/status/leader", respond(200, '""'))
        declared_host.set("p", 2)
        eventually(lambda: proxy.count("/v1/status/leader") >= 4 or declared_host.restarts("t"))
        assert not declared_host.restarts("t")
        proxy.clear()
        eventually(lambda: declared_host.restarts("t"), "the restart once there is a leader")


@pytest.mark.full
def test_a_restart_of_the_agent_restarts_nothing_and_checks_recover(new_sandbox, new_cli, tmp_path):
    box = new_sandbox(nomad=False)
    declared_host = DeclaredHost(box, new_cli(box), tmp_path)
    tcp = f'check {{\nname = "tcp"\ntype = "tcp"\ninterval = "4s"\ntimeout = "9s"\n{restart_after(1)}\n}}'
    web = service("web", 'port = "http"', tcp, script("p", declared_host.exits_with("p"), more=restart_after(1)))
    declared_host.declare("a", AT_ONCE, declared_host.task("t", web), http=box.host.consul.port)
    declared_host.daemon()
    declared_host.wait_for_statuses(tcp="passing", p="passing")

    box.host.consul.kill()
    declared_host.set("p", 2)
    consistently(lambda: not declared_host.restarts("t"), seconds=2)
    declared_host.set("p", 0)
    box.host.consul.start()
    declared_host.wait_for_statuses(tcp="passing", p="passing")
    assert not declared_host.restarts("t")
