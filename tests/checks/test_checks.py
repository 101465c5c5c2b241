"""Script checks and check_restart, in the daemon and on a real Consul."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.declared.site import Site, script, service
from tests.support.proxy import Proxy, respond
from tests.support.wait import consistently, eventually

AT_ONCE = 'restart {\nattempts = 100\ndelay = "0s"\n}'


def restart_after(limit, more='grace = "0s"'):
    return f"check_restart {{\nlimit = {limit}\n{more}\n}}"


def alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def test_exit_codes_timeouts_and_output_reach_consul_and_a_hung_script_delays_no_other(site):
    pids = site.folder / "pids"
    checks = [
        script("ok", f"date +%s.%N >> {site.folder}/runs; env | grep -E '^(WHO|CONSUL_|NOTIFY_)'"),
        script("warn", "echo slow >&2; exit 1"),
        script("fail", "exit 9"),
        script("late", f"sleep 600 & echo $! >> {pids}; wait", timeout="500ms", interval="1h"),
        script("hung", f"echo $$ > {site.folder}/hung; sleep 600", timeout="1h"),
        script("loud", r"head -c 3000000 /dev/zero | tr '\0' '\377'; echo end", interval="1h"),
        script("absent", "").replace("/bin/sh", "/no/such"),
    ]
    site.declare("a", service("web", 'task = "t"', *checks), site.task("t", 'env { WHO = "${NOMAD_TASK_NAME}" }'))
    daemon = site.daemon(env={"NOTIFY_SOCKET": site.folder / "notify"})

    critical = dict.fromkeys(["fail", "late", "hung", "absent"], "critical")
    site.wait_for_statuses(ok="passing", loud="passing", warn="warning", **critical)
    eventually(lambda: "timed out after 500ms" in site.checks()["late"]["Output"] and len(site.times("runs")) > 5)
    outputs = {name: check["Output"] for name, check in site.checks().items()}
    assert outputs["warn"] == "slow\n" and "/no/such" in outputs["absent"] and outputs["hung"] == ""
    assert outputs["loud"].endswith("end\n") and len(outputs["loud"].encode()) <= 4096
    assert outputs["ok"] == "WHO=t\n"
    eventually(lambda: not alive(pids.read_text().strip()), "the script's child to be killed")
    assert daemon.stop() == 0 and not alive((site.folder / "hung").read_text().strip())


def test_a_script_that_is_ended_along_with_the_daemon_reports_nothing(site):
    pid = site.folder / "pid"
    probe = script("probe", f"echo $$ > {pid}; exec sleep 600", timeout="1h", more='initial_status = "passing"')
    site.declare("a", site.task("t", service("web", probe)))
    daemon = site.daemon()
    running = eventually(lambda: int(pid.read_text() or 0))
    os.kill(running, signal.SIGTERM)
    eventually(lambda: not Path(f"/proc/{running}").exists())
    assert daemon.stop() == 0 and site.statuses() == {"probe": "passing"}


def test_a_script_in_a_stopped_task_is_critical(site):
    site.declare("a", service("web", script("probe", "true", more='task = "one"')), site.task("one"), site.task("two"))
    site.daemon()
    site.wait_for_statuses(probe="passing")
    site.set("one", 1)
    site.wait_for_statuses(probe="critical")


def test_a_task_service_restarts_its_task_and_a_group_service_every_running_task(site):
    own = service("own", script("own", site.exits_with("own"), timeout="3s", more=restart_after(6)))
    shared = service(
        "shared", restart_after(2), script("shared", site.exits_with("shared"), timeout="3s", more='task = "two"')
    )
    site.declare("a", AT_ONCE, shared, site.task("one", own), site.task("two"), site.task("stopped"))
    site.set("stopped", 1)
    daemon = site.daemon()
    site.wait_for_statuses(own="passing", shared="passing")

    failed = site.set("own", 2)
    first, *_ = eventually(lambda: site.restarts("one"))
    assert first - failed >= 5 * 0.2 and not site.restarts("two")
    site.set("own", 0)
    site.wait_for_statuses(own="passing", shared="passing")

    failed = site.set("shared", 1)
    eventually(lambda: site.restarts("two") and site.restarts("one")[-1] > failed)
    assert not site.restarts("stopped") and daemon.metric("check_restarts_total", outcome="restarted") >= 1


@pytest.mark.full
def test_restarts_end_with_the_attempts_also_across_a_restart_of_the_daemon(site):
    tcp = f'check {{\ntype = "tcp"\ninterval = "1s"\ntimeout = "100ms"\n{restart_after(1)}\n}}'
    policy = 'restart {\nattempts = 2\ninterval = "1h"\ndelay = "2s"\n}'
    site.declare("a", site.task("t", policy, service("web", 'port = "http"', tcp)), http=site.box.ports.one())
    for _ in range(2):
        daemon = site.daemon()
        eventually(lambda d=daemon: "has had its restarts (2 in 1h)" in d.health()[1])
        assert json.loads(daemon.health()[1])["status"] == "degraded"
        first, second = site.restarts("t")
        assert second - first > 1
        daemon.stop()


def test_an_outage_of_consul_restarts_nothing(site):
    """The outages are a proxy's; the next test stops a real agent."""
    site.declare("a", AT_ONCE, site.task("t", service("web", script("p", site.exits_with("p"), more=restart_after(1)))))
    with Proxy(site.box.host.consul) as proxy:
        site.daemon(env={"CONSUL_HTTP_ADDR": proxy.url})
        site.wait_for_statuses(p="passing")

        proxy.on("^PUT /v1/agent/check/update", respond(500, "rpc error"))
        site.api.put(f"/v1/agent/check/fail/{site.checks()['p']['CheckID']}", note="TTL expired")
        consistently(lambda: not site.restarts("t"), "a check that only lapsed", seconds=1.5)
        proxy.clear()
        proxy.on("^GET /v1/status/leader", respond(200, '""'))
        site.set("p", 2)
        eventually(lambda: proxy.count("/v1/status/leader") >= 4 or site.restarts("t"))
        assert not site.restarts("t")
        proxy.clear()
        eventually(lambda: site.restarts("t"), "the restart once there is a leader")


@pytest.mark.full
def test_a_restart_of_the_agent_restarts_nothing_and_checks_recover(new_sandbox, new_cli, tmp_path):
    box = new_sandbox(nomad=False)
    site = Site(box, new_cli(box), tmp_path)
    tcp = f'check {{\nname = "tcp"\ntype = "tcp"\ninterval = "4s"\ntimeout = "9s"\n{restart_after(1)}\n}}'
    web = service("web", 'port = "http"', tcp, script("p", site.exits_with("p"), more=restart_after(1)))
    site.declare("a", AT_ONCE, site.task("t", web), http=box.host.consul.port)
    site.daemon()
    site.wait_for_statuses(tcp="passing", p="passing")

    box.host.consul.kill()
    site.set("p", 2)
    consistently(lambda: not site.restarts("t"), seconds=2)
    site.set("p", 0)
    box.host.consul.start()
    site.wait_for_statuses(tcp="passing", p="passing")
    assert not site.restarts("t")
