"""`startup` and `shutdown` on real agents, with the faults of a host that is going down."""

import itertools
import re
import socket
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing
from uuid import uuid4

import pytest

from reconciler.cli.commands import startup
from tests.support.needs import needs
from tests.support.observer import Observer
from tests.support.proxy import Proxy, hang_up, respond
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually

SLACK = 10  # For the interpreter to start on a busy machine.


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    """No Nomad, so nothing else removes or restores an entry."""
    return new_module_sandbox(nomad=False)


@pytest.fixture
def hook(box, new_cli):
    return new_cli(box)


@pytest.fixture
def seen(box):
    return Observer(box.host.consul)


@pytest.fixture
def entries(box, hook):
    ids = {f"_nomad-task-{uuid4()}-server-web-http" for _ in range(3)}
    for entry in ids:
        box.host.consul.register(entry, "web")
    yield ids
    for entry in ids & box.host.consul.services().keys():
        box.host.consul.api.put(f"/v1/agent/service/deregister/{entry}")


def test_shutdown_removes_what_dies_with_the_host_and_asks_nomad_nothing(box, hook, seen, entries):
    agent, ghost = box.host.consul, f"_nomad-task-{uuid4()}-server-ghost-http"
    box.consul.make_ghost(agent, ghost, "ghost")
    agent.register(parent := f"_nomad-task-{uuid4()}-group-api", "api", Port=1, Connect={"SidecarService": {}})
    others = {"billing-1": "billing", "_nomad-client-abc": "nomad-client"}
    for entry, name in (others | {"_reconciler-edge-lb": "edge"}).items():
        agent.register(entry, name)
    going = {*entries, ghost, parent, f"{parent}-sidecar-proxy", "_reconciler-edge-lb"}

    assert hook("shutdown", "--force", "--dry-run").code == 3
    assert going <= seen.anywhere()
    with Proxy(agent) as nomad:
        result = hook("shutdown", "--force", "--json", env={"NOMAD_ADDR": nomad.url})
    assert result.code == 0 and result.verdicts(going) == {("remove", "host_stopping")}
    assert nomad.connections == 0
    assert not going & seen.anywhere() and others.keys() <= seen.everywhere()


def test_nomad_being_down_is_no_fault_for_the_hooks_and_no_reason_to_remove(hook, seen, entries):
    for command in ("startup", "shutdown"):
        result = hook(command, "--json", env={"PATH": "/nonexistent"})  # So no systemd is asked.
        assert result.code == 0 and result.verdicts(entries) == {("hold", "nomad_unavailable")}
    assert entries <= seen.everywhere()


def test_the_hooks_concern_this_host_whatever_the_configuration_says(hook, seen, entries, tmp_path):
    (tmp_path / "config.toml").write_text('scope = "cluster"\n')
    assert hook("shutdown", "--force", "--json", "--config", tmp_path / "config.toml").json["scope"] == "node"
    assert not entries & seen.anywhere()


def test_the_delay_follows_the_removal_and_never_outlasts_the_deadline(hook, seen, entries):
    arguments = ("shutdown", "--force", "--delay", "1h", "--deadline", "6s")
    with hook.popen(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert any("waiting for load balancers" in line for line in process.stderr)
        assert not entries & seen.anywhere()
        assert "--delay was cut short" in process.stderr.read()
    assert process.returncode == 0


def test_a_delay_is_waited_out_only_if_something_was_removed(hook, entries):
    assert hook("shutdown", "--force", "--delay", "2s").seconds >= 2
    assert "waiting" not in hook("shutdown", "--force", "--delay", "1h").stderr


@pytest.mark.parametrize("command", [("shutdown", "--force"), ("startup",)], ids=["shutdown", "startup"])
def test_a_hung_consul_ends_the_hook_by_its_deadline(box, hook, command):
    box.host.consul.pause()
    try:
        result = hook(*command, "--deadline", "1s")
    finally:
        box.host.consul.resume()
    assert result.code == 1 and result.seconds < 1 + SLACK
    assert re.search("did not answer in time|not done after|deadline passed", result.stderr)


def test_the_shutdowns_delay_does_not_make_nomad_wait_longer_at_boot(monkeypatch):
    deadlines = []
    monkeypatch.setattr(startup, "run_hook", lambda work, flags, deadline, as_json: deadlines.append(deadline))
    for arguments in ("--delay 60s --deadline 80s", "--delay 1h", "--delay 5s --deadline 6s --force", "--deadline 25s"):
        startup.command.main(arguments.split(), standalone_mode=False)
    assert deadlines == [20, 15, 6, 25]


def test_shutdown_does_not_wait_for_a_consul_that_has_stopped(box, hook):
    result = hook("shutdown", "--force", "--deadline", "10m", env={"CONSUL_HTTP_ADDR": f"127.0.0.1:{box.ports.one()}"})
    assert result.code == 1 and "connection refused" in result.stderr


def test_shutdown_names_consuls_connection_limit(box, hook, entries):
    with ExitStack() as held:
        for _ in range(210):
            held.enter_context(socket.create_connection(("127.0.0.1", box.host.consul.port)))
        result = hook("shutdown", "--force", "--deadline", "10m")
    assert result.code == 1 and "http_max_conns_per_client" in result.stderr
    eventually(box.host.consul.services)


def test_shutdown_tries_again_after_a_passing_fault(box, hook, seen, entries):
    calls = itertools.count()
    with Proxy(box.host.consul) as proxy:
        unlucky = f"^PUT /v1/agent/service/deregister/{min(entries)}"
        proxy.on(unlucky, lambda request, forward: forward() if next(calls) > 1 else hang_up(request, forward))
        result = hook("shutdown", "--force", "--json", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert result.code == 0 and {result.findings[entry]["outcome"] for entry in entries} == {"removed"}
    assert not entries & seen.anywhere()


@pytest.mark.parametrize(
    "fault", [respond(500, "No cluster leader"), lambda *_: time.sleep(60)], ids=["no leader", "no answer"]
)
def test_without_consuls_servers_the_agent_is_cleared_and_nothing_counts_as_verified(box, hook, seen, entries, fault):
    with Proxy(box.host.consul) as proxy:
        proxy.on("^(GET|PUT) /v1/(catalog|health|kv|txn)", fault)
        result = hook("shutdown", "--force", "--json", "--deadline", "8s", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert result.code == 1 and {result.findings[entry]["outcome"] for entry in entries} == {"failed"}
    assert not entries & seen.agent().keys()


def test_a_full_state_folder_stops_no_removal(hook, seen, entries):
    needs("root", "unshare")
    hook.state_dir.mkdir()
    fill = 'mount -t tmpfs -o size=4k full "$0" && head -c 4096 /dev/zero >"$0/filler" && exec "$@"'
    argv = ["unshare", "--mount", "sh", "-c", fill, hook.state_dir, *hook.argv("shutdown", "--force")]
    done = subprocess.run(argv, env=hook.environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "cannot be written" in done.stderr
    assert not entries & seen.anywhere()


def test_a_state_file_that_a_frozen_daemon_has_locked_stops_no_removal(hook, seen, entries):
    hook("startup")
    with closing(sqlite3.connect(hook.state_dir / "state.db", isolation_level=None)) as frozen:
        frozen.execute("BEGIN EXCLUSIVE")
        assert hook("shutdown", "--force").code == 0
    assert not entries & seen.anywhere()


@pytest.mark.parametrize("command", [("startup",), ("shutdown", "--force"), ("drain", "--dry-run")], ids=lambda c: c[0])
def test_the_hooks_import_nothing_heavy_even_on_a_host_with_declared_jobs(hook, entries, tmp_path, command):
    (tmp_path / "config.toml").write_text(f'jobs = "{tmp_path}"\n')
    result = hook(*command, "--config", tmp_path / "config.toml", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"^import time:.*\| +([\w.]+)$", result.stderr, re.MULTILINE))
    heavy = {"rich", "hcl2", "lark", "gotpl", "apscheduler", "prometheus_client"}
    assert "reconciler.sweep.sweep" in imported
    assert not imported & {*heavy, "reconciler.jobs", "reconciler.daemon"}


@pytest.mark.full
def test_startup_waits_for_consul_and_spares_what_still_serves(new_sandbox, new_cli, nomad_version):
    needs("root", "unshare")
    box = new_sandbox(nomad_version=nomad_version)
    hook, seen = new_cli(box), Observer(box.host.consul)
    gone, (survivor,) = box.entries(*box.run_job(web_job())), box.run_job(web_job())
    serving = box.entries(survivor)
    assert hook("startup").code == 0
    port = box.host.consul.services()[min(serving)]["Port"]
    box.host.power_cut()

    assert hook("startup", "--deadline", "1s").code == 1
    hook.reboot()
    # As a container that Docker starts again by itself.
    with socket.create_server(("127.0.0.1", port)), hook.popen("startup", "--deadline", "2m") as process:
        box.host.consul.start()
        assert process.wait() == 0
    assert not gone & seen.anywhere() and serving <= seen.everywhere()
