"""Live services that cannot be found or reached as their jobs say, and checks that only the catalog has."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

from reconciler.model.observation import PAUSE_KEY
from tests.doctor.diagnosis import diagnose
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, HEARTBEAT, fleet_env, more_passes, wait_dead
from tests.support.layouts import also_with_workload_identity
from tests.support.observer import Observer
from tests.support.policies import policy
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.sandbox.jobs import SECOND, group, job, service, shaped_job, task, web_job
from tests.support.wait import eventually, retry_unless

REPORTED = {"not_registered", "not_in_catalog", "in_maintenance", "service_undeclared", "service_differs", "host_lost"}
SLEEP = ["/bin/sleep", "600"]
NO_DEPLOYMENT = {"MaxParallel": 0}


def reported(result):
    return {f["service"]: f for f in result.json["findings"] if f["reason"] in REPORTED}


def reasons(result):
    return {name: (finding["verdict"], finding["reason"]) for name, finding in reported(result).items()}


def shown(daemon):
    """The reasons that the daemon's metrics count now."""
    samples = (sample for sample in daemon.metrics() if sample.name == "consul_reconciler_entries" and sample.value)
    return {sample.labels["reason"] for sample in samples} & REPORTED


def shop(version):
    services = [
        service("tagged", Tags=[f"v{version}"]),
        service("moved"),
        service("overridden", Tags=["ours"], EnableTagOverride=True),
        service("api-${meta.colour}", None, Tags=["${meta.colour}"]),  # In time, a closed port would be reported.
        service("checked", check="tcp"),  # Nothing listens, so it is critical.
        *[service("dropped")] * (version == 1),
    ]
    return job("shop", group(tasks=[task(services=services, command=SLEEP)], Update=NO_DEPLOYMENT))


@pytest.fixture(scope="module")
def broken(new_module_sandbox):
    """Nomad's Consul token is revoked under a running job, so Nomad corrects nothing that changes afterwards."""
    box = new_module_sandbox(client_config={"client": {"meta": {"colour": "blue"}}})
    agent, client, observer = box.host.consul, box.host.nomad, Observer(box.host.consul)
    box.run_job(shop(1))
    ids = {entry["Service"]: key for key, entry in observer.agent().items()}
    box.consul.keep_ghosts(agent, "checked", "billing")
    box.consul.revoke(client.consul_token)
    eventually(lambda: agent.api.get("/v1/health/checks/checked"), "the catalog to have the check")

    for name, change in (("moved", {"Address": "127.0.0.9", "Port": 81}), ("overridden", {"Tags": ["theirs"]})):
        held = observer.agent()[ids[name]]
        agent.register(ids[name], name, **{key: held[key] for key in ("Address", "Port", "Tags")} | change)
    box.nomad.submit(shop(2))
    eventually(lambda: box.nomad.allocations(shop(2))[0]["JobVersion"] == 1, "the update in place")
    client.api.request("POST", "/v1/client/metadata", b'{"Meta": {"colour": "green"}}')
    eventually(lambda: client.node()["Meta"]["colour"] == "green", "the servers to have the new meta")

    token = box.consul.create_token('service "billing" { policy = "write" }')
    agent.register("billing-1", "billing", token=token.secret, Check={"CheckID": "billing;ttl", "TTL": "1h"})
    box.consul.revoke(token)
    [check] = agent.api.get("/v1/health/checks/checked")
    for key in (check["CheckID"], "billing;ttl"):
        agent.api.put(f"/v1/agent/check/deregister/{key}")

    cli = Cli(box, env={"CONSUL_HTTP_TOKEN": box.consul.create_token(policy("consul-node")).secret})
    read_only = {"CONSUL_HTTP_TOKEN": box.consul.create_token(policy("consul-plan")).secret}
    with ThreadPoolExecutor() as pool:  # Each waits to see that the differences last.
        plan, table = (pool.submit(cli, "plan", *flags, env=read_only) for flags in (["--json"], []))
        doctor = pool.submit(diagnose, cli)
    yield SimpleNamespace(
        box=box, ids=ids, check=check, cli=cli, plan=plan.result(), table=table.result(), doctor=doctor.result()
    )
    cli.close()


def checks_in_catalog(box):
    return {check["CheckID"] for check in box.consul.api.get(f"/v1/health/node/{box.host.name}")}


def outcomes(result):
    return {f["id"]: f["outcome"] or f"{f['verdict']} {f['reason']}" for f in result.json["leftovers"]}


def test_plan_shows_what_is_not_as_its_job_says_and_nothing_else(broken):
    assert broken.plan.json["complete"] and not broken.plan.json["warnings"]
    assert reasons(broken.plan) == {
        "dropped": ("keep", "service_undeclared"),
        "tagged": ("keep", "service_differs"),
        "moved": ("keep", "service_differs"),
    }
    found = reported(broken.plan)
    assert "its tags are [v1] instead of [v2]" in found["tagged"]["detail"]
    assert "address is 127.0.0.9 instead of 127.0.0.1, and its port is 81 instead of" in found["moved"]["detail"]
    assert all(finding["detail"] in broken.table.stdout for finding in found.values())
    broken.doctor.expect("warning", "services", "service_undeclared for dropped", "service_differs for moved, tagged")


def test_a_service_keeps_the_name_that_it_got_before_its_nodes_meta_changed(broken):
    named = [(f["service"], f["detail"]) for f in broken.plan.json["findings"] if f["service"].startswith("api-")]
    assert named == [("api-blue", "allocation running")]


def test_checks_that_only_the_catalog_has_are_shown(broken):
    assert outcomes(broken.plan) == {broken.check["CheckID"]: "remove check_ghost", "billing;ttl": "keep not_ours"}
    assert broken.plan.code == 3 and "billing;ttl" in broken.table.stdout
    broken.doctor.expect("fault", "ghosts", "checks of billing, checked", "`sync`", "remove 'billing;ttl'")
    assert not broken.doctor.said("ok", "ghosts")


@pytest.mark.full
def test_a_check_stays_without_a_proof_a_right_or_a_delete_that_took(broken, new_cli):
    """The proxy stands in for Consul 1.11's header, and for a token that loses a right between two requests."""
    box, key = broken.box, broken.check["CheckID"]

    def sync(*rules, env=None):
        with Proxy(box.host.consul) as proxy:
            for rule in rules:
                proxy.on(*rule)
            result = new_cli(box)("sync", "--json", env={"CONSUL_HTTP_ADDR": proxy.url, **(env or {})})
        assert key in checks_in_catalog(box)
        return result

    filtered = ("^GET /v1/agent/checks", rewrite(headers={"X-Consul-Results-Filtered-By-ACLs": "true"}))
    assert outcomes(sync(filtered)) == {}
    assert outcomes(sync(("^GET /v1/agent/service/", respond(403, "Permission denied")))) == {}
    unread = sync(("^GET /v1/agent/checks", respond(500, "broken")))
    assert (unread.code, outcomes(unread)) == (0, {}) and "could not compare" in unread.stderr

    older = rewrite(lambda checks: [check | {"ModifyIndex": check["ModifyIndex"] - 1} for check in checks])
    for result, why in (
        (sync(("^GET /v1/health/node/", older)), "it has changed meanwhile"),
        (sync(("^PUT /v1/txn", respond(200, {}))), "it is still there"),
        (sync(env={"CONSUL_HTTP_TOKEN": box.consul.create_token(policy("consul-plan")).secret}), 'service "checked"'),
    ):
        [failed] = (finding for finding in result.json["leftovers"] if finding["id"] == key)
        assert (result.code, failed["outcome"]) == (1, "failed") and why in failed["detail"]


def test_the_daemon_removes_nomads_check_unless_paused_and_only_reports_the_rest(broken):
    box, key, observer = broken.box, broken.check["CheckID"], Observer(broken.box.host.consul)
    before = observer.everywhere()
    box.consul.api.put(f"/v1/kv/{PAUSE_KEY}", b"testing")
    with broken.cli.daemon() as daemon:
        eventually(lambda: daemon.metric("leftovers", kind="check", reason="paused") == 1, "the check to be held")
        assert not observer.client.health.service("checked", passing=True)[1]
        box.consul.api.delete(f"/v1/kv/{PAUSE_KEY}")
        eventually(lambda: daemon.metric("leftover_removals_total", kind="check", outcome="removed") == 1)
        assert shown(daemon) == {"service_undeclared", "service_differs"}
        eventually(lambda: json.loads(daemon.health()[1])["status"] == "ok", "/health to be ok")
    assert observer.client.health.service("checked", passing=True)[1]
    assert checks_in_catalog(box) & {key, "billing;ttl"} == {"billing;ttl"} and observer.everywhere() == before
    assert key in broken.cli("history", "--json").stdout
    assert broken.cli("sync").code == 0


def test_maintenance_mode_is_named_with_its_reason_in_both_scopes(cluster, cli, new_cli, run_job):
    api, [one, other] = cluster.host.consul.api, sorted(cluster.entries(*run_job(web_job())))
    fleet = new_cli(cluster, env=fleet_env(cluster))
    daemon = fleet.daemon(*CLUSTER, "--dry-run", "--interval", "1h")
    api.put(f"/v1/agent/service/maintenance/{one}", enable=True, reason="a slow disk")
    result = cli("plan", "--json")
    assert (result.code, result.verdicts([other])) == (0, {("keep", "allocation_live")})
    assert '"a slow disk"' in result.findings[one]["detail"] and f"-service={one}" in result.findings[one]["detail"]
    eventually(lambda: daemon.metric("entries", reason="in_maintenance") == 1, "cluster scope to see it")
    api.put(f"/v1/agent/service/maintenance/{one}", enable=False)
    eventually(lambda: not shown(daemon), "cluster scope to see it end")

    api.put("/v1/agent/maintenance", enable=True, reason="new kernel")
    try:
        result, explained = fleet("plan", *CLUSTER, "--json"), cli("explain", one, "--json")
        eventually(lambda: daemon.metric("entries", reason="in_maintenance") == 2, "cluster scope to see the node's")
    finally:
        api.put("/v1/agent/maintenance", enable=False)
    assert (result.code, result.verdicts([one, other])) == (0, {("keep", "in_maintenance")})
    assert 'its node is in maintenance mode ("new kernel")' in explained.findings[one]["detail"]
    assert explained.json["explanation"]["catalog"].endswith("; maintenance mode hides it")


@pytest.mark.full
def test_a_change_that_is_still_on_its_way_is_not_reported(cluster, cli, run_job):
    """The proxy holds the moment still: its first answer is from before the catalog had the services."""
    entries, answers = cluster.entries(*run_job(web_job())), count()
    with Proxy(cluster.host.consul) as proxy:
        proxy.on("^GET /v1/catalog/node-services/", rewrite(lambda n: n if next(answers) else n | {"Services": None}))
        result = cli("plan", "--json", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert {result.findings[entry]["detail"] for entry in entries} == {"allocation running"}


@pytest.mark.full
def test_a_daemon_that_missed_an_update_reads_the_job_again_before_it_reports(cluster, cli, run_job):
    def tagged(tag):
        return job("missed", group(tasks=[task(services=[service("missed", Tags=[tag])])], Update=NO_DEPLOYMENT))

    [allocation] = run_job(tagged("old"))
    with Proxy(cluster.host.nomad) as proxy:
        daemon = cli.daemon("--interval", "1h", env={"NOMAD_ADDR": proxy.url})
        eventually(lambda: proxy.streams.open, "the daemon to follow its node")
        proxy.streams.drop()
        proxy.requests.clear()
        cluster.nomad.submit(tagged("new"))
        eventually(lambda: proxy.count(f"^GET /v1/allocation/{allocation['ID']}") or shown(daemon), "a fresh read")
        assert "service_differs" not in daemon.log and not shown(daemon)


def release(job_id, version, *, in_place=0):
    def described(name):
        tags = {"Tags": [f"v{version}.{in_place}", "${NOMAD_ALLOC_INDEX}"], "CanaryTags": ["canary"]}
        return service(name, Checks=[check | {"Name": f"check-{in_place}"}], **tags)

    check = {"Type": "tcp", "Interval": SECOND, "Timeout": SECOND}
    server = task(services=[described("rolling"), described(f"renamed-{in_place}")], Env={"VERSION": str(version)})
    update = {"Canary": 1, "AutoPromote": True, "HealthCheck": "task_states", "MinHealthyTime": SECOND // 10}
    app = group(tasks=[server], services=[described("rolling-group")], count=2, Update=update | {"MaxParallel": 1})
    return job(job_id, app)


@pytest.mark.parametrize("versions", [1, pytest.param(4, marks=pytest.mark.full)])
def test_rolling_canary_deployments_and_updates_in_place_show_nothing(cluster, cli, run_job, versions):
    def deployed():
        latest = cluster.nomad.api.get(f"/v1/job/{name}/deployment")
        current = cluster.nomad.api.get(f"/v1/job/{name}")["Version"]
        return latest and (latest["JobVersion"], latest["Status"]) == (current, "successful")

    def deploy():
        for version in range(1, versions + 1):
            for in_place in (0, 1):
                cluster.nomad.submit(release(name, version, in_place=in_place))
                eventually(deployed, "the deployment to end", timeout=120)

    def watch():
        seen = set()
        while not deployment.done():
            seen |= shown(daemon)
            more_passes(daemon, 1)
        return seen

    name = f"rolling-{versions}"
    run_job(release(name, 0))
    daemon, plans = cli.daemon("--interval", "1s"), []
    with ThreadPoolExecutor() as pool:
        deployment = pool.submit(deploy)
        watching = pool.submit(watch)
        while not deployment.done():
            plans.append(cli("plan", "--json"))
    deployment.result()
    assert plans and [(reasons(plan), outcomes(plan)) for plan in plans] == [({}, {})] * len(plans)
    assert not watching.result() and not [reason for reason in (*REPORTED, "check_ghost") if reason in daemon.log], (
        daemon.log
    )


@pytest.mark.full
def test_services_that_a_restarted_agent_cannot_put_in_the_catalog_are_missing(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    agent, [allocation] = box.host.consul, box.run_job(web_job())
    entries, cli = box.entries(allocation), new_cli(box)
    box.consul.revoke(box.host.nomad.consul_token)
    agent.api.put("/v1/agent/leave")
    eventually(lambda: not agent.running and not box.consul.catalog(agent.name), "the agent to leave")
    agent.start()

    def missing():
        result = cli("sync", "--json")
        assert not [key for key in entries & result.findings.keys() if result.findings[key]["verdict"] == "remove"]
        retry_unless((result.code, result.verdicts(entries)) == (0, {("missing", "not_in_catalog")}), result)
        return result.findings[min(entries)]["detail"]

    detail = eventually(missing, "the agent to have joined")
    assert "the token that registered it is gone" in detail and entries <= Observer(agent).agent().keys()
    daemon = cli.daemon()
    eventually(lambda: daemon.metric("entries", verdict="missing", reason="not_in_catalog") == len(entries))


@pytest.mark.full
@also_with_workload_identity
def test_entries_on_a_lost_host_are_reported_and_go_once_its_node_is_purged(new_sandbox, new_cli, nomad_version):
    box = new_sandbox(hosts=2, heartbeat=HEARTBEAT, nomad_version=nomad_version)
    host, jobs, day = (
        box.hosts[1],
        [web_job(host="host2", Type=kind) for kind in ("service", "system")],
        86_400 * SECOND,
    )
    waits = {"Disconnect": {"LostAfter": day}} if box.nomad.version >= (1, 8) else {"MaxClientDisconnect": day}
    entries, node_id = set(), host.nomad.node_id
    for edge in jobs:
        edge["TaskGroups"][0] |= waits
        entries |= box.entries(*box.run_job(edge))
    host.power_cut()
    wait_dead(box, host)
    for edge in jobs:
        box.nomad.wait_for(edge, "unknown")

    result = new_cli(box, env=fleet_env(box))("sync", *CLUSTER, "--json", "--grace", "0")
    assert (result.code, result.verdicts(entries)) == (0, {("keep", "host_lost")})
    assert f"-X PUT /v1/node/{node_id}/purge" in result.findings[min(entries)]["detail"]

    box.nomad.purge_node(node_id)
    without_state = new_cli(box, env=fleet_env(box))
    in_grace = without_state("plan", *CLUSTER, "--json")
    assert in_grace.verdicts(entries) == {("hold", "unconfirmed")}
    result = without_state("sync", *CLUSTER, "--json", "--grace", "0")
    assert result.verdicts(entries) == {("remove", "host_dead")} and not entries & box.consul.catalog(host.name).keys()


@pytest.mark.full
def test_no_address_mode_differs_until_another_address_is_registered(new_sandbox, new_cli):
    box = new_sandbox(containers=True)
    jobs = [shaped_job(shape, shape.replace("_", "-")) for shape in ("docker_ports", "bridge", "alloc_address")]
    for shaped in jobs:
        box.run_job(shaped)
    cli, agent = new_cli(box, box.host), box.host.consul
    assert reasons(cli("plan", "--json")) == {}

    box.consul.revoke(box.host.nomad.consul_token)
    for key, held in agent.services().items():
        if key.startswith("_nomad-task-"):
            agent.register(key, held["Service"], Address="127.0.0.9", Port=held["Port"])
    # Docker may advertise a container's own address for a task's service, and Nomad's API does not show that.
    differing = {"docker-ports-group", "bridge", "bridge-group", "alloc-address", "alloc-address-group"}
    assert reasons(cli("plan", "--json")) == dict.fromkeys(differing, ("keep", "service_differs"))
