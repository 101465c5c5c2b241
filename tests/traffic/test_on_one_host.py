"""Services that run, or should, and get no traffic. Each fault is named, and is gone after the cure that is given."""

import subprocess
from types import SimpleNamespace

import pytest

from tests.doctor.diagnosis import diagnose
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, fleet_env
from tests.support.policies import policy
from tests.support.sandbox.jobs import SECOND, group, job, service, task, web_job
from tests.support.systemd_agents import NODE_WRITE
from tests.support.wait import eventually
from tests.traffic.reports import (
    NO_DEPLOYMENT,
    PATIENCE,
    check,
    listening,
    on_the_page,
    planned,
    port_of,
    replace_allocation,
    reported,
    shown,
    steps,
    takes_traffic,
)

pytestmark = pytest.mark.full

READS_SERVICES = 'service_prefix "" { policy = "read" }\nnode_prefix "" { policy = "read" }'
RESTARTS = {"Attempts": 100, "Delay": SECOND, "Interval": 3600 * SECOND, "Mode": "delay"}
FAULTS = {
    "failing": "check_failing",
    "native": "check_failing",
    "slow": "task_restarting",
    "crashing": "task_restarting",
    "early": "offered_without_task",
    "deaf": "port_closed",
    "refused": "registration_refused",
}


def app(name, *, services=(), tasks=None, ports=("http",), **fields):
    tasks = tasks or [task(services=services)]
    return job(name, group(tasks=tasks, ports=ports, **{"Update": NO_DEPLOYMENT} | fields))


def after(seconds, server):
    """The same task, which listens only after that time."""
    program = [server["Config"]["command"], *server["Config"]["args"]]
    return server | {"Config": {"command": "/bin/sh", "args": ["-c", f'sleep {seconds}; exec "$@"', "sh", *program]}}


def jobs(folder, *, cured):
    label = "http" if cured else "admin"
    health = check("ready", "http", Path="/health?token=hunter2", PortLabel=label)
    limit = {"Limit": 1, "Grace": (30 if cured else 1) * SECOND}
    slow = after(6, task(services=[service("slow", Checks=[check("up", CheckRestart=limit)])]))
    crashing = task(services=[service("crashing")], **{} if cured else {"command": ["/bin/sh", "-c", "exit 7"]})
    wait = ["/bin/sh", "-c", f"until [ -e {folder}/migrated ]; do sleep 0.5; done"]
    migrate = task("migrate", command=wait, Lifecycle={"Hook": "prestart"})
    return [
        app("failing", services=[service("failing", Checks=[health])], ports=("http", "admin")),
        app("native", services=[service("native", Provider="nomad", Checks=[health])], ports=("http", "admin")),
        app("slow", tasks=[slow], RestartPolicy=RESTARTS),
        app("crashing", tasks=[crashing], RestartPolicy=RESTARTS | {"Delay": 5 * SECOND}),
        app("early", tasks=[migrate, task()], Services=[service("early")], Constraints=slow["Constraints"]),
        app("deaf", services=[service("deaf", label)], ports=("http", "admin")),
        app("refused", services=[service("refused", Meta={"team" if cured else "team.name": "a"})]),
        app("well", services=[service("well", check="tcp")]),
    ]


@pytest.fixture(scope="module")
def scene(new_module_sandbox):
    box = new_module_sandbox(start=False)
    box.host.consul.config["ports"]["dns"] = box.ports.one()
    box.start()
    box.host.consul.api.put("/v1/agent/token/default", {"Token": box.consul.create_token(READS_SERVICES).secret})
    for each in jobs(box.folder, cured=False):
        box.nomad.submit(each)
    rights = {"CONSUL_HTTP_TOKEN": box.consul.create_token(policy("consul-plan")).secret}
    cli = Cli(box, env=rights | {"NOMAD_TOKEN": box.nomad.create_token(policy("nomad-read")).secret})
    daemon = cli.daemon("--interval", "2s", "--dry-run")
    yield SimpleNamespace(box=box, cli=cli, daemon=daemon, found=planned(cli, FAULTS))
    cli.close()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("failing", ['check "ready" (http 127.0.0.1:', "/health) has ", "its task started at 20"]),
        ("native", ['check "ready" (http 127.0.0.1:', "Nomad's registry hands out an instance whatever its checks"]),
        ("slow", ["keeps restarting", 'check_restart kills it when check "up" fails after a grace of 1s']),
        ("crashing", ["keeps restarting", "Exit Code: 7", "nomad alloc logs -stderr"]),
        ("early", ["offers it with no check", "waits for the prestart task migrate", "readiness_checks = true"]),
        ("deaf", ["is closed: its task runs, but nothing listens on port"]),
        ("refused", ['the meta key "team.name"']),
    ],
)
def test_each_fault_is_named(scene, name, words):
    finding = scene.found[name]
    assert [word for word in words if word not in finding["detail"]] == [], finding
    assert "hunter2" not in finding["detail"]
    assert ("connection refused" in finding.get("output", "")) is (name in {"failing", "native"}) or name == "slow"


def test_every_report_has_them_and_no_exit_code_changes(scene):
    shown(scene.daemon, FAULTS)
    eventually(lambda: scene.daemon.metric("services_without_traffic") == len(FAULTS))
    table = scene.cli("plan")
    assert table.code == 0 and "Nothing is stale" not in table.stdout and "output: " in table.stdout
    doctor = diagnose(scene.cli).expect("warning", "traffic", *FAULTS, *FAULTS.values())
    assert "token" not in doctor.expect("fault", "registrations", "team.name").said("fault", "registrations")
    assert scene.cli("sync").code == 0


def test_explain_follows_the_way_and_by_id_gives_the_same_verdict(scene):
    states = {name: step["state"] for name, step in steps(scene.cli, "well").items()}
    assert states == dict.fromkeys(["task", "network", "checks", "registration", "dns"], "ok")
    text = scene.cli("explain", "deaf").stdout
    assert text.endswith("0 of 1 instance takes traffic. 1 is listed as healthy, although a step fails.\n")
    entry = scene.found["deaf"]["id"]
    by_id = scene.cli("explain", entry, "--json")
    assert by_id.verdicts([entry]) == {("keep", "port_closed")} and "takes traffic" not in by_id.stdout


def test_cluster_scope_reports_what_it_can_see_and_claims_no_more(scene, new_cli):
    fleet = new_cli(scene.box, env=fleet_env(scene.box))
    daemon = fleet.daemon(*CLUSTER, "--dry-run", "--interval", "1h")
    visible = {name: FAULTS[name] for name in ("failing", "native")}
    for found in (lambda: reported(fleet("plan", "--json", *CLUSTER)), lambda: on_the_page(daemon)):
        eventually(lambda found=found: visible.items() <= {k: f["reason"] for k, f in found().items()}.items())
    assert steps(fleet, "early", *CLUSTER)["task"]["reason"] == "offered_without_task"
    eventually(lambda: steps(fleet, "crashing", *CLUSTER)["task"]["reason"] == "task_restarting")
    assert steps(fleet, "deaf", *CLUSTER)["network"]["state"] == "not checked"
    assert "1 of 1 instance may take traffic" in fleet("explain", "deaf", *CLUSTER).stdout


def test_each_cure_ends_its_finding(scene):
    (scene.box.folder / "migrated").touch()
    for each in jobs(scene.box.folder, cured=True):
        scene.box.nomad.submit(each)
    for name in FAULTS:
        takes_traffic(scene.cli, name)
    planned(scene.cli, {})
    shown(scene.daemon, {})
    assert "Nothing is stale" in scene.cli("plan").stdout and scene.daemon.metric("services_without_traffic") == 0


def test_dns_that_reads_as_anonymous_is_named_and_pages_nobody(scene):
    agent, names = scene.box.host.consul.api, {*FAULTS, "well"} - {"native"}
    agent.put("/v1/agent/token/default", {"Token": ""})
    found = planned(scene.cli, dict.fromkeys(names, "dns_unresolved"))["well"]["detail"]
    assert "does not resolve well.service.consul" in found and "as anonymous" in found and "set-agent-token" in found
    shown(scene.daemon, dict.fromkeys(names, "dns_unresolved"))
    assert scene.daemon.metric("services_without_traffic") == 0

    agent.put("/v1/agent/token/default", {"Token": scene.box.consul.create_token(READS_SERVICES).secret})
    planned(scene.cli, {})
    shown(scene.daemon, {})


def test_a_catalog_that_contradicts_its_agent_is_named_both_ways(new_sandbox, new_cli):
    box = new_sandbox(nomad_version="1.6.3")
    names, client, cli = ("was-up", "was-down"), box.host.nomad, new_cli(box)
    both = [
        app(n, services=[service(n, Checks=[check("admin", PortLabel="admin")])], ports=("http", "admin"))
        for n in names
    ]
    up, down = (port_of(box, *box.run_job(each), "admin") for each in both)
    with listening(up):
        eventually(lambda: box.consul.api.get("/v1/health/service/was-up", passing=True), "its check to pass")
        box.consul.revoke(client.consul_token)
    with listening(down):
        found = planned(cli, dict.fromkeys(names, "catalog_disagrees"))
        daemon = cli.daemon("--interval", "2s")
        eventually(lambda: daemon.metric("entries", reason="catalog_disagrees") == 2)
        assert "as critical, but the catalog has it as passing" in found["was-up"]["detail"]
        assert "as passing, but the catalog has it as critical" in found["was-down"]["detail"]
        assert all("the token that registered it is gone" in finding["detail"] for finding in found.values())

    client.consul_token = None
    box.give_nomad_tokens()
    client.restart()
    for each in both:
        replace_allocation(box, each)
    ports = [port_of(box, *box.nomad.allocations(each, "running")[-1:], "admin") for each in both]
    with listening(ports[0]), listening(ports[1]):
        shown(daemon, {})
        assert all(takes_traffic(cli, name) for name in names)


def test_a_template_that_reads_as_anonymous_is_named(new_sandbox, new_cli):
    """This is the state after an upgrade from Nomad 1.9, which lent its own token. The upgrade itself is not run."""
    box = new_sandbox(workload_identity=True)
    box.consul.api.put("/v1/kv/shop/colour", b"blue")
    template = {"EmbeddedTmpl": '{{ key "shop/colour" }}', "DestPath": "local/colour"}
    shop, cli = app("shop", tasks=[task(services=[service("shop")], Templates=[template])]), new_cli(box)
    box.nomad.submit(shop)
    found = planned(cli, {"shop": "task_waiting"})["shop"]
    assert "Missing: kv.block(shop/colour)" in found["detail"] and "add `consul {}` to the task" in found["detail"]
    assert steps(new_cli(box, env=fleet_env(box)), "shop", *CLUSTER)["task"]["reason"] == "task_waiting"

    shop["TaskGroups"][0]["Consul"] = {"Cluster": "default"}
    box.nomad.submit(shop)
    takes_traffic(cli, "shop")
    planned(cli, {})


def test_with_acls_off_no_token_is_blamed_and_a_drain_says_what_it_waits_for(new_sandbox, new_cli):
    box = new_sandbox(consul_acls=False)
    cli = new_cli(box, env={"NOMAD_TOKEN": box.nomad.create_token(NODE_WRITE).secret})
    refused = app("refused", services=[service("refused", Meta={"consul-team": "a"})])
    box.nomad.run(refused)
    assert "which is reserved" in planned(cli, {"refused": "registration_refused"})["refused"]["detail"]
    assert "token" not in diagnose(cli).expect("fault", "registrations").said("fault", "registrations")
    box.nomad.stop_job(refused)

    web, soon = web_job("web", count=2), {"MinHealthyTime": 0, "HealthCheck": "task_states"}
    web["TaskGroups"][0] |= {"Update": soon, "Migrate": soon}
    box.run_job(web)
    log = cli.folder / "drain.log"
    with log.open("w") as errors, cli.popen("drain", stdout=subprocess.DEVNULL, stderr=errors) as drain:
        try:
            said = "a replacement cannot be placed: no other node is eligible"
            eventually(lambda: said in log.read_text(), "the drain to say why it waits", timeout=PATIENCE)
            assert "group=web.app" in log.read_text() and drain.poll() is None
            box.add_host()
            assert drain.wait(PATIENCE) == 0, log.read_text()
        finally:
            drain.kill()
