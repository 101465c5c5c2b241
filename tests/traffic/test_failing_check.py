"""One failing check, through every report. Its output may hold a secret."""

import json
import sqlite3

from tests.doctor.diagnosis import diagnose, unique
from tests.support.policies import policy
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually
from tests.traffic.reports import NO_DEPLOYMENT, check, shown, takes_traffic

SECRET = "password=hunter2"


def test_a_failing_check_is_named_everywhere_and_its_output_only_by_commands(cluster, cli, new_cli, run_job):
    name, broken = unique("shop"), cli.folder / "broken"
    script = check("database", "script", Command="/bin/sh", Args=["-c", f"! cat {broken} || exit 2"])
    web = service(name, Checks=[script])
    [allocation] = run_job(job(name, group(tasks=[task(services=[web])], Update=NO_DEPLOYMENT)))
    [entry], api = cluster.entries(allocation), cluster.consul.api
    eventually(lambda: api.get(f"/v1/health/service/{name}", passing=True), "the check to pass")
    takes_traffic(cli, name)  # The script passes before the task listens.
    # Only a change can wake it.
    daemon = cli.daemon("--interval", "1h", env={"CONSUL_RECONCILER_LOG_LEVEL": "debug"})
    assert cli("explain", name).stdout.endswith("1 of 1 instance takes traffic.\n")

    broken.write_text(SECRET)
    row = shown(daemon, {name: "check_failing"})[name]
    assert row["state"] == "mismatched" and 'check "database" (script /bin/sh) has failed since 20' in row["detail"]
    assert (daemon.metric("entries", reason="check_failing"), daemon.metric("services_without_traffic")) == (1, 1)
    since = row["detail"].partition(" UTC")[0]

    plan = cli("plan", "--json")
    assert plan.code == 0 and plan.findings[entry]["output"] == SECRET and since in plan.findings[entry]["detail"]
    explained = cli("explain", name).stdout
    assert f"output: {SECRET}" in explained and explained.endswith("0 of 1 instance takes traffic.\n")
    diagnose(cli).expect("warning", "traffic", f"check_failing for {name}", SECRET)

    assert SECRET not in cli("doctor", "--before-start").stdout
    # With a token that may not see every node, the service may have other instances.
    own_node = policy("consul-node").replace('node_prefix ""', f'node "{cluster.host.name}"')
    narrow = new_cli(cluster, env={"CONSUL_HTTP_TOKEN": cluster.consul.create_token(own_node).secret}).daemon(
        "--dry-run"
    )
    shown(narrow, {name: "check_failing"})
    assert narrow.metric("services_without_traffic") == 0

    assert "service gets no traffic" in daemon.log and entry in cluster.consul.catalog(cluster.host.name)
    with sqlite3.connect(cli.state_dir / "state.db") as state:
        stored = "\n".join(state.iterdump())
    pages = [daemon.get(path)[1] for path in ("/metrics", "/v1/status", "/health")]
    assert not [text for text in (daemon.log, stored, *pages) if "hunter2" in text]

    broken.unlink()
    shown(daemon, {})
    assert daemon.metric("services_without_traffic") == 0 and json.loads(daemon.health()[1])["status"] == "ok"
    for enable, count in ((True, 1), (False, 0)):
        cluster.host.consul.api.put(f"/v1/agent/service/maintenance/{entry}", enable=enable)
        eventually(lambda count=count: daemon.metric("entries", reason="in_maintenance") == count)
