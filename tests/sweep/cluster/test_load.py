"""What passes ask of the servers, and when."""

import json
import os
import pty
import re
import subprocess
import time
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

import pytest

from reconciler.config.schedule import Schedule
from tests.support.cluster_scope import (
    CLUSTER,
    QUICK,
    config,
    end_sessions,
    entry_id,
    finished_allocation,
    fleet_env,
    more_passes,
    put_in_catalog,
)
from tests.support.proxy import Proxy, delay, respond, rewrite
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually

EACH_NODE = "^GET /v1/catalog/node-services/"


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    box = new_module_sandbox()
    for number in range(10):
        put_in_catalog(box, f"external{number}", "database")
    return box


@pytest.fixture(scope="module")
def finished(box):
    return finished_allocation(box)


@pytest.fixture
def consul(box):
    with Proxy(box.consul.server) as proxy:
        yield proxy


@pytest.fixture
def nomad(box):
    with Proxy(box.nomad.server) as proxy:
        yield proxy


@pytest.fixture
def fleet(box, new_cli, consul, nomad):
    end_sessions(box)
    return new_cli(box, env=fleet_env(box) | {"CONSUL_HTTP_ADDR": consul.url, "NOMAD_ADDR": nomad.url})


def times_of(proxy, pattern):
    times = []
    proxy.on(pattern, lambda request, forward: times.append(time.monotonic()) or forward())
    return times


def test_a_quiet_fleet_is_not_read_again_and_a_change_is(box, finished, fleet, consul, nomad):
    web = web_job()
    [allocation] = box.run_job(web)
    put_in_catalog(box, "external0", entry_id())  # Of another cluster: a 404 that need not be asked for twice.
    daemon = fleet.daemon(*CLUSTER, "--interval", "100ms", *config(fleet, QUICK))

    def bulk_reads():
        return consul.count(EACH_NODE), nomad.count(r"task_states=|/v1/node/|/v1/allocation/(?!0{8})")

    def quiet():
        before = bulk_reads()
        more_passes(daemon, 4)
        return bulk_reads() == before

    eventually(quiet, "passes that read no node and no allocation")
    copy = put_in_catalog(box, "external1", entry_id(allocation["ID"]))
    eventually(lambda: daemon.metric("entries", reason="allocation_live") == 3, "a change in Consul to be seen")
    box.nomad.stop_job(web)
    eventually(lambda: copy not in box.consul.catalog("external1"), "a change in Nomad to be seen")


def test_a_failed_read_is_not_reused(box, finished, fleet, consul):
    stale = put_in_catalog(box, "external2", entry_id(finished))
    consul.on(f"{EACH_NODE}external2", respond(500, "No cluster leader"))
    daemon = fleet.daemon(*CLUSTER, *config(fleet, QUICK), wait=False)
    eventually(lambda: "No cluster leader" in daemon.health()[1], "the failure to be reported")
    consul.clear()
    eventually(lambda: stale not in box.consul.catalog("external2"), "the node to be read again")


def test_many_ended_allocations_are_listed_with_their_tasks_not_looked_up(box, finished, fleet, nomad):
    """One real finished allocation stands in for 150, by copies of its stub."""
    ids = [f"{number:08x}-0000-0000-0000-000000000001" for number in range(150)]
    stale = {put_in_catalog(box, "external3", entry_id(key)) for key in ids}
    nomad.on(
        "task_states=",
        rewrite(lambda stubs: stubs + [stub | {"ID": key} for stub in stubs if stub["ID"] == finished for key in ids]),
    )
    result = fleet("sync", *CLUSTER, "--json")
    assert (result.code, result.verdicts(stale)) == (0, {("remove", "allocation_finished")})
    assert not nomad.count("/v1/allocation/.*01$") and box.consul.catalog("external3").keys() == {"database"}


def test_passes_keep_their_minimum_gap_however_much_changes(box, fleet, consul):
    starts = times_of(consul, "^GET /v1/agent/self")
    fleet.daemon(*CLUSTER, *config(fleet, 'cluster = { min_gap = "700ms" }'))
    eventually(lambda: put_in_catalog(box, "external4", "busy", Tags=[str(time.time())]) and len(starts) >= 4, "passes")
    assert min(later - earlier for earlier, later in pairwise(starts)) >= 0.7


def test_requests_keep_to_the_rate_limit(fleet, consul):
    result = fleet("plan", *CLUSTER, *config(fleet, "rate_limit = 10"))
    assert result.code == 0 and result.seconds >= (len(consul.requests) - 1) / 10 > 1


def test_a_429_slows_requests_down_and_the_pass_completes(fleet, consul):
    refusals = []

    def limited(request, forward):
        if len(refusals) >= 4:
            return forward()
        refusals.append(time.monotonic())
        return respond(429, "rate limit exceeded")(request, forward)

    consul.on("^GET /v1/agent/self", limited)
    assert fleet("plan", *CLUSTER).code == 0
    assert refusals[3] - refusals[2] >= 0.08  # 20 ms, doubled twice.


def test_outside_its_schedule_the_daemon_only_looks(box, finished, fleet):
    stale = put_in_catalog(box, "external5", entry_id(finished))
    in_two_hours = f"0 {(datetime.now().astimezone().hour + 2) % 24} * * *"
    waiting = fleet.daemon(*CLUSTER, "--interval", "100ms", *config(fleet, f'{QUICK}schedule = "{in_two_hours}"'))
    assert waiting.metric("entries", verdict="remove") == 1
    assert waiting.stop() == 0 and stale in box.consul.catalog("external5")

    fleet.daemon(*CLUSTER, *config(fleet, f'{QUICK}schedule = "*/2 * * * * *"'))
    eventually(lambda: stale not in box.consul.catalog("external5"), "a scheduled pass")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("30 2 * * 0", "Sun 07 02:30"),
        ("30 2 * * 7", "Sun 07 02:30"),
        ("0 0 * * 2-4", "Tue 02 00:00"),
        ("0 0 * * SAT-sun", "Sat 06 00:00"),
        ("0 0 20 * fri", "Fri 05 00:00"),
        ("0 0 3 * fri", "Wed 03 00:00"),
        ("*/20 * * * *", "Mon 01 12:20"),
        ("@daily", "Tue 02 00:00"),
    ],
)
def test_a_schedule_is_read_as_cron_reads_it(expression, expected):
    monday_noon = datetime(2030, 4, 1, 12).astimezone().timestamp()
    assert time.strftime("%a %d %H:%M", time.localtime(Schedule(expression).next_after(monday_noon))) == expected


@pytest.mark.parametrize("expression", ["hourly", "61 * * * *", "* * * * 8", "0 0 31 2 *"])
def test_a_bad_schedule_is_refused_with_its_line(fleet, expression):
    flag, path = config(fleet, f'[cluster]\nschedule = "{expression}"')
    result = fleet("run", *CLUSTER, flag, path)
    assert result.code == 2 and f"{path}:2: cluster.schedule" in result.stderr


def test_a_long_pass_shows_progress_on_a_terminal_and_none_in_a_pipe(fleet, consul):
    consul.on(EACH_NODE, delay(1.2))
    assert fleet("plan", *CLUSTER).stderr == ""

    ours, theirs = pty.openpty()
    shown = b""
    with fleet.popen("plan", *CLUSTER, "--json", env={"TERM": "xterm"}, stdout=subprocess.PIPE, stderr=theirs) as plan:
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 65536):
                shown += data
        assert plan.stdout.read().startswith('{"version": 1')
    os.close(ours)
    assert re.search(rb"Reading Consul's nodes.*\d+/11", shown)


def test_removals_on_many_nodes_are_verified_without_reading_each_again(box, finished, fleet, consul):
    stale = {put_in_catalog(box, f"external{number}", entry_id(finished)) for number in range(10)}
    survivor = min(stale)

    def swallow_one_delete(request, forward):
        operations = json.loads(request.body)
        kept = [o for o in operations if o["Service"]["Verb"] == "get" or o["Service"]["Service"]["ID"] != survivor]
        request.body = json.dumps(kept).encode()
        return forward()

    consul.on("^PUT /v1/txn", swallow_one_delete)
    result = fleet("sync", *CLUSTER, "--json")
    assert {key: result.findings[key]["outcome"] for key in stale} == dict.fromkeys(stale, "removed") | {
        survivor: "failed"
    }
    assert (result.code, consul.count(EACH_NODE)) == (1, 11 + 1)
    consul.clear()
    assert fleet("sync", *CLUSTER).code == 0
