"""Readiness checks on real agents. The daemon has the shipped node policy, unless a test says otherwise."""

import json
import re
import select
import signal
import socket
from contextlib import closing
from uuid import uuid4

import pytest

from reconciler.model.entry import MARK_KEY
from reconciler.model.traffic import READINESS_CHECK
from tests.support.catalog import pause, resume
from tests.support.cluster_scope import CLUSTER, fleet_env, health
from tests.support.observer import Observer
from tests.support.policies import policy
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.sandbox.jobs import SECOND, group, job, service, shaped_job, task
from tests.support.wait import consistently, eventually, retry_unless
from tests.traffic.reports import planned

full = pytest.mark.full
ON = "--readiness-checks"
PORTS = ("tcp", "udp", "never")  # The task never opens the last.


class Held:
    """A job whose task waits for a Nomad variable. Each group service is known here by its port's label."""

    def __init__(self, box, *more, tasks=(), **fields):
        self.box, self.name = box, f"held-{uuid4().hex[:8]}"
        wait = {"DestPath": "local/go", "EmbeddedTmpl": '{{ with nomadVar "nomad/jobs/%s" }}{{ end }}' % self.name}  # noqa: UP031
        server = task(tcp=["tcp"], udp=["udp"], Templates=[wait | {"ChangeMode": "noop"}])
        services = [*(service(label, label) for label in PORTS), *more]
        named = [each | {"Name": f"{self.name}-{each['Name']}"} for each in services]
        ports = sorted({each["PortLabel"] for each in services} - {""})
        self.job = job(self.name, group(tasks=[server, *tasks], services=named, ports=ports, **fields))
        self.all = {each["Name"] for each in services}
        box.nomad.submit(self.job)
        eventually(lambda: self.all <= self.entries().keys(), "Nomad to register the services")
        [self.allocation] = box.nomad.allocations(self.job)

    def entries(self):
        listed = self.box.consul.catalog(self.box.host.name).values()
        return {self._short(each["Service"]): each for each in listed if each["Service"].startswith(self.name)}

    def _short(self, name):
        return name.removeprefix(f"{self.name}-")

    def offered(self):
        consul = Observer(self.box.host.consul).client
        return {name for name in self.all if consul.health.service(f"{self.name}-{name}", passing=True)[1]}

    def answers_datagrams(self, name):
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.settimeout(1)
            client.connect(("127.0.0.1", self.entries()[name]["Port"]))
            client.send(b"?")
            return client.recv(512)

    def checked(self):
        """The services with a readiness check, on the agent or in the catalog."""
        api = self.box.host.consul.api
        checks = [*api.get("/v1/agent/checks").values(), *api.get(f"/v1/health/node/{self.box.host.name}")]
        names = (check["ServiceName"] for check in checks if check["CheckID"].startswith(READINESS_CHECK))
        return {self._short(name) for name in names if name.startswith(self.name)}

    def wait_until_hidden(self, *names):
        def hidden():
            retry_unless(self.checked() == set(names) and not self.offered() & set(names), self.checked())
            return True

        eventually(hidden, f"{names} to be hidden", timeout=30)

    def start(self):
        self.box.nomad.api.put(f"/v1/var/nomad/jobs/{self.name}", {"Items": {"go": "yes"}})
        eventually(lambda: self.state() == "running", "the task to start")

    def state(self):
        [allocation] = self.box.nomad.allocations(self.job)
        return (allocation["TaskStates"] or {}).get("server", {}).get("State")

    def close(self):
        self.box.nomad.stop_job(self.job)
        eventually(lambda: not self.entries(), "the services to go")


@pytest.fixture
def hold(cluster):
    jobs = []

    def hold(*args, **options):
        jobs.append(Held(cluster, *args, **options))
        return jobs[-1]

    yield hold
    for each in jobs:
        each.close()


def after_passes(daemon, count=3):
    """Each pass makes the daemon judge the checks again."""
    enough = daemon.metric("pass_duration_seconds_count") + count
    eventually(lambda: daemon.metric("pass_duration_seconds_count") >= enough)


def test_only_a_closed_port_of_a_task_that_has_not_started_is_hidden(cluster, cli, hold):
    (config := cli.folder / "config.toml").write_text('readiness_checks = true\nexclude.services = ["*-excluded"]')
    helper = task("helper", tcp=["open"], udp=["datagrams"], Lifecycle={"Hook": "prestart", "Sidecar": True})
    tidy = task("tidy", command=["/bin/true"], Lifecycle={"Hook": "poststop"})
    held = hold(
        service("open", "open"),
        service("datagrams", "datagrams"),
        service("portless", None),
        service("excluded", "tcp"),
        service("own", "tcp", check="tcp"),
        tasks=[helper, tidy],
    )
    eventually(lambda: held.answers_datagrams("datagrams"), "the helper to open its last port")
    daemon = cli.daemon("--config", config, "--interval", "1h")
    held.wait_until_hidden(*PORTS)
    assert held.offered() == {"open", "datagrams", "portless", "excluded"}

    held.start()
    held.wait_until_hidden()
    eventually(lambda: held.offered() == held.all)
    assert set(re.findall(rf"check added .* service={held.name}-(\w+)", daemon.log)) == set(PORTS)
    assert health(daemon)["status"] == "ok"


def test_between_passes_a_new_service_is_hidden_and_a_port_that_opens_is_offered(cli, hold):
    cli.daemon(ON, "--interval", "1h")
    held = hold()
    held.wait_until_hidden(*PORTS)
    with socket.socket(type=socket.SOCK_DGRAM) as server:  # The agent's TCP check could not pass for it.
        server.bind(("127.0.0.1", held.entries()["never"]["Port"]))
        held.wait_until_hidden("tcp", "udp")
        assert held.offered() == {"never"}


def test_a_killed_daemon_hides_no_tcp_port_and_the_next_clears_up_with_the_setting_off(cli, hold):
    held, daemon = hold(), cli.daemon(ON)
    held.wait_until_hidden(*PORTS)
    daemon.kill()
    held.start()
    eventually(lambda: held.offered() == {"tcp"})

    cli.daemon()
    held.wait_until_hidden()
    assert held.offered() == held.all


@full
def test_a_udp_service_that_a_killed_daemon_left_hidden_is_reported(cluster, cli, new_cli, hold):
    held, daemon = hold(), cli.daemon(ON)
    held.wait_until_hidden(*PORTS)
    daemon.kill()
    held.start()
    udp, never = f"{held.name}-udp", f"{held.name}-never"
    assert "start the daemon" in planned(cli, {udp: "check_failing", never: "port_closed"})[udp]["detail"]
    planned(new_cli(cluster, env=fleet_env(cluster)), dict.fromkeys([udp, never], "check_failing"), *CLUSTER)


@full
def test_a_port_that_serves_while_a_task_waits_is_handed_no_connection(cluster, cli, hold):
    held = hold()
    with socket.create_server(("127.0.0.1", held.entries()["never"]["Port"])) as server:
        daemon = cli.daemon(ON, "--interval", "0.5s")
        held.wait_until_hidden("tcp", "udp")
        after_passes(daemon)
        assert select.select([server], [], [], 0)[0] == []
        daemon.stop()


@full
def test_a_stop_a_pause_and_a_reload_clear_them_and_a_dry_run_adds_none(cluster, cli, hold):
    (config := cli.folder / "config.toml").write_text("readiness_checks = true\ndry_run = true")
    held, daemon = hold(), cli.daemon("--config", config, "--interval", "0.5s")
    eventually(lambda: daemon.log.count("would add a readiness check") == 3)
    assert held.checked() == set()

    for text, hidden in (
        ("readiness_checks = true", PORTS),
        ("dry_run = true", ()),
        ("readiness_checks = true", PORTS),
    ):
        config.write_text(text)
        daemon.send(signal.SIGHUP)
        held.wait_until_hidden(*hidden)
    try:
        pause(cluster)
        held.wait_until_hidden()
    finally:
        resume(cluster)
    held.wait_until_hidden(*PORTS)
    assert daemon.stop() == 0
    assert (held.checked(), held.offered()) == (set(), held.all)


@full
def test_a_deployment_succeeds_and_a_restart_hides_the_service_again(new_sandbox, new_cli, nomad_version):
    box = new_sandbox(nomad_version=nomad_version)
    daemon = new_cli(box).daemon(ON, "--interval", "1h")
    restart = {"Attempts": 5, "Delay": 8 * SECOND, "Interval": 600 * SECOND}
    held = Held(box, service("own", "tcp", check="tcp"), Update={"MinHealthyTime": SECOND}, RestartPolicy=restart)
    held.wait_until_hidden(*PORTS)
    box.run_job(job("other", group(services=[service("other", check="tcp")])))  # Nomad syncs all its services.
    assert held.checked() == set(PORTS)
    assert sum("check added" in line and f"{held.name}-udp" in line for line in daemon.log.splitlines()) == 1
    held.start()
    eventually(lambda: box.nomad.api.get(f"/v1/job/{held.name}/deployment")["Status"] == "successful")
    assert held.offered() == held.all

    box.host.kill_tasks(held.allocation["ID"])
    held.wait_until_hidden(*PORTS)
    eventually(lambda: held.offered() == held.all)
    assert held.allocation["ID"] in box.host.tasks()


@full
def test_with_nomad_unreadable_the_processes_decide(cluster, new_cli, hold):
    held = hold()
    new_cli(cluster, env={"NOMAD_ADDR": f"http://127.0.0.1:{cluster.ports.one()}"}).daemon(ON, wait=False)
    held.wait_until_hidden(*PORTS)
    held.start()
    held.wait_until_hidden()


@full
def test_a_running_task_is_not_hidden_because_nomad_calls_it_pending(cluster, new_cli, hold):
    def as_pending(body):
        for allocation in body if isinstance(body, list) else [body]:
            allocation |= {"ClientStatus": "pending", "TaskStates": None}
        return body

    held = hold()
    held.start()
    with Proxy(cluster.host.nomad) as proxy:
        proxy.on(r"^GET /v1/(allocation/|node/.*/allocations)", rewrite(as_pending))
        daemon = new_cli(cluster, env={"NOMAD_ADDR": proxy.url}).daemon(ON, "--interval", "0.5s")
        after_passes(daemon)
        assert "readiness check added" not in daemon.log


@full
def test_a_container_that_died_is_hidden_although_nomad_calls_it_running(new_sandbox, new_cli):
    box = new_sandbox(containers=True, heartbeat="5m")
    [allocation] = box.run_job(shaped_job("bridge", "shop"))
    env = {"NOMAD_ADDR": box.nomad.server.url}
    daemon = new_cli(box, box.host, env=env).daemon(ON, "--interval", "1s")

    def offered():
        return box.consul.api.get("/v1/health/service/shop-group?passing")

    eventually(offered)
    box.host.nomad.pause()
    box.host.kill_tasks(allocation["ID"])
    eventually(lambda: not offered())
    # Longer than the container's network would refuse datagrams, if it were asked at every look.
    consistently(lambda: not offered(), seconds=8)
    assert box.nomad.api.get(f"/v1/allocation/{allocation['ID']}")["TaskStates"]["server"]["State"] == "running"
    assert daemon.log.count("readiness check added") == 1
    box.host.nomad.resume()
    eventually(offered)


@full
def test_a_check_whose_token_was_revoked_does_not_stay_in_the_catalog(cluster, new_cli, hold):
    old, new = (cluster.consul.create_token(policy("consul-node")) for _ in range(2))
    cli = new_cli(cluster, env={"CONSUL_HTTP_TOKEN": None})
    (token_file := cli.folder / "token").write_text(old.secret)
    held = hold()
    cli.daemon(ON, env={"CONSUL_HTTP_TOKEN_FILE": token_file})
    held.wait_until_hidden(*PORTS)
    token_file.write_text(new.secret)
    cluster.consul.revoke(old)
    held.start()
    held.wait_until_hidden()
    assert held.offered() == held.all


@full
def test_a_missing_right_is_named_and_holds_up_no_other_service(cluster, new_cli, hold):
    held = hold()
    token = cluster.consul.create_token(f'{policy("consul-node")}\nservice "{held.name}-tcp" {{ policy = "read" }}')
    daemon = new_cli(cluster, env={"CONSUL_HTTP_TOKEN": token.secret}).daemon(ON)
    held.wait_until_hidden("udp", "never")
    eventually(lambda: health(daemon)["status"] == "degraded")
    assert f'service "{held.name}-tcp" {{ policy = "write" }}' in health(daemon)["causes"][0]
    held.start()
    held.wait_until_hidden()
    eventually(lambda: health(daemon)["status"] == "ok")


@full
def test_none_is_added_while_the_pause_key_cannot_be_read(cluster, new_cli, hold):
    held = hold()
    with Proxy(cluster.host.consul) as proxy:
        proxy.on("^GET /v1/kv/", respond(500, "No cluster leader"))
        daemon = new_cli(cluster, env={"CONSUL_HTTP_ADDR": proxy.url}).daemon(ON, "--interval", "0.5s", wait=False)
        daemon.wait_healthy(503)
        after_passes(daemon)
        assert held.checked() == set()
        proxy.clear()
        held.wait_until_hidden(*PORTS)
        daemon.stop()


@full
def test_a_marked_entry_gets_none_since_that_would_erase_the_mark(cluster, new_cli, hold):
    def marked(body):  # The agent's next full sync would erase a real one, at any moment.
        for entry in body["Services"]:
            entry["Meta"] = {MARK_KEY: "1"} if entry["Service"] == f"{held.name}-tcp" else entry["Meta"]
        return body

    held = hold()
    with Proxy(cluster.host.consul) as proxy:
        proxy.on("^GET /v1/catalog/node-services/", rewrite(marked))
        daemon = new_cli(cluster, env={"CONSUL_HTTP_ADDR": proxy.url}).daemon(ON, "--interval", "0.5s")
        after_passes(daemon)
        held.wait_until_hidden("udp", "never")
        daemon.stop()


@full
def test_the_journal_has_none_so_restore_brings_back_no_check_that_fails_for_ever(cluster, cli, hold):
    held, daemon = hold(), cli.daemon(ON)
    held.wait_until_hidden(*PORTS)
    daemon.kill()
    entry = held.entries()["tcp"]["ID"]
    cluster.host.nomad.pause()  # Or it might register the service again itself.
    try:
        env = {"NOMAD_ADDR": cluster.nomad.server.url}
        assert cli("remove", entry, "--yes", "--force", env=env).code == 0
        assert READINESS_CHECK not in json.dumps(cli("history", "--json").json)
        assert cli("restore", entry, "--yes", env=env).code == 0
    finally:
        cluster.host.nomad.resume()
    eventually(lambda: "tcp" in held.offered())


@full
def test_a_service_on_another_machine_s_address_gets_none(new_sandbox, new_cli):
    box = new_sandbox(containers=True)
    with closing(socket.socket()) as closed:  # Beside the servers, which is not on the host.
        closed.bind((box.network.address, 0))
        remote = service("remote", None, Address=box.network.address, PortLabel="far")
        networks = [{"DynamicPorts": [{"Label": label} for label in PORTS]}]
        networks[0]["ReservedPorts"] = [{"Label": "far", "Value": closed.getsockname()[1]}]
        held = Held(box, remote, Networks=networks)
        daemon = new_cli(box, box.host).daemon(ON, "--interval", "0.5s")
        held.wait_until_hidden(*PORTS)
        after_passes(daemon)
        assert held.offered() == {"remote"}
