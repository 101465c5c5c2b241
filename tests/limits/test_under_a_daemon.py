"""Connections that never finish, bad requests, an emptied file, and the answers of a newer Consul."""

import json
import resource
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support.cluster_scope import CLUSTER, LOCK, config, end_sessions, fleet_env, health, more_passes
from tests.support.policies import policy
from tests.support.proxy import Proxy, lose_the_answer, respond, rewrite
from tests.support.wait import eventually
from tests.sweep.test_failed_reads import refused


@pytest.fixture
def connect():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        yield lambda daemon: stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port), timeout=60))


def is_open(connection, drip=b""):
    connection.setblocking(False)
    try:
        connection.send(drip)
        while connection.recv(65536):
            pass
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def is_quiet(daemon):
    return {line.split()[1] for line in daemon.log.splitlines()} == {"info"}


def test_a_thousand_silent_and_slow_connections_time_out_and_removals_go_on(bare_host, sweep, connect):
    daemon = sweep.daemon()
    starts = [
        b"",
        b"GET /health HTTP/1.1\r\nSlow: ",
        b"GET / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\n",
    ]
    drips = {}
    for start in starts * 400:
        drips[connection := connect(daemon)] = start and b"x"
        with suppress(ConnectionError):
            connection.sendall(start)
    assert len(list(Path(f"/proc/{daemon.pid}/fd").iterdir())) < 300
    assert daemon.health()[0] == 200

    stale = bare_host.stale()
    eventually(lambda: stale not in bare_host.observer.anywhere(), "the stale entry to go")
    eventually(lambda: not sum(is_open(*each) for each in drips.items()), "every connection to be closed")
    daemon.wait_healthy()
    assert is_quiet(daemon), daemon.log[:2000]


@pytest.mark.full
def test_health_answers_in_the_middle_of_a_burst_of_connections(sweep, connect):
    daemon = sweep.daemon()
    daemon.send(signal.SIGSTOP)  # So that they all wait in the kernel's queue.
    burst = [connect(daemon) for _ in range(1000)]
    burst[500].sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    daemon.send(signal.SIGCONT)
    assert burst[500].recv(100).startswith(b"HTTP/1.1 200 ")


@pytest.mark.full
def test_a_client_that_never_reads_its_answers_times_out(sweep, connect):
    daemon = sweep.daemon()
    (connection := connect(daemon)).sendall(b"GET /page.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2000)
    ours = f":{connection.getsockname()[1]:04X}"

    def daemon_has_it():
        return any(line.split()[2].endswith(ours) for line in Path("/proc/net/tcp").read_text().splitlines())

    assert daemon_has_it()
    eventually(lambda: not daemon_has_it(), "the daemon's end to close", timeout=120)
    assert is_quiet(daemon), daemon.log[:2000]


def test_bad_requests_get_a_400_and_no_line_in_the_log(sweep, connect):
    daemon, digits = sweep.daemon(), "9" * 5000
    assert daemon.get(f"/v1/status?limit={digits}") == (400, "limit is not a number of rows; use 0 to 1000000\n")
    status, text = daemon.get(f"/v1/status?filter={digits}")
    assert (status, json.loads(text)["findings"]["total"]) == (200, 0)
    assert daemon.get(f"/health?limit={digits * 2}")[0] == 400
    for header in (f"Content-Length: {digits}", "no colon", f"Long: {digits * 2}"):
        (connection := connect(daemon)).sendall(f"GET /health HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert is_quiet(daemon), daemon.log[:2000]


def reload_is_refused(daemon, words):
    before = daemon.log.count("keeping the old configuration")
    daemon.send(signal.SIGHUP)
    eventually(lambda: daemon.log.count("keeping the old configuration") > before, "the refusal", timeout=30)
    assert words in "".join(health(daemon)["causes"])


def test_a_reload_of_an_emptied_file_keeps_the_old_settings(bare_host, sweep):
    flag, path = config(sweep, "dry_run = true")
    daemon, stale = sweep.daemon(flag, path, "--interval", "100ms"), bare_host.stale()
    for content in (b"", b"\xef\xbb\xbf", b"\xff\xfe", b" \t\r\n\n", "\n".encode("utf-16")):
        path.write_bytes(content)
        reload_is_refused(daemon, f"{path} is empty or gone")
    more_passes(daemon)
    assert stale in bare_host.observer.everywhere()

    path.write_text("# dry_run = true")
    daemon.send(signal.SIGHUP)
    eventually(lambda: stale not in bare_host.observer.anywhere(), "a file with a comment to be taken")


@pytest.mark.full
def test_a_reload_keeps_the_old_settings_when_the_default_file_is_gone_but_not_when_there_was_none(sweep, tmp_path):
    """The default file is optional. It is moved here by `sitecustomize`, so that the machine's /etc is not touched."""
    path = tmp_path / "config.toml"
    moved = f"from reconciler.config import loading\nloading.DEFAULT_FILE = loading.Path({str(path)!r})"
    (tmp_path / "sitecustomize.py").write_text(moved)
    daemon = sweep.daemon(env={"PYTHONPATH": f"{sweep.source}:{tmp_path}", "CONSUL_RECONCILER_CONFIG": None})
    daemon.send(signal.SIGHUP)
    eventually(lambda: "configuration reloaded changed=false" in daemon.log, "a reload with no file")
    path.write_text("dry_run = true")
    daemon.send(signal.SIGHUP)
    eventually(lambda: "dry_run=true" in daemon.log, "a reload with a new file")
    path.unlink()
    reload_is_refused(daemon, "is empty or gone")
    assert json.loads(daemon.get("/v1/status")[1])["dry_run"]


LIMITED = respond(503, "rate limit exceeded for operation that can only be performed by the leader, try again later")


@pytest.fixture
def consul(bare_host, sweep):
    with Proxy(bare_host.host.consul) as proxy:
        sweep.env["CONSUL_HTTP_ADDR"] = proxy.url
        yield proxy


@pytest.mark.full
def test_a_503_for_the_rate_limit_is_retried_and_another_503_is_not(bare_host, sweep, consul):
    ghost = bare_host.ghost()
    consul.on("^PUT /v1/txn", respond(503, "upstream connect error"))
    assert sweep("sync").code == 1 and consul.count("^PUT /v1/txn") == 1

    consul.on("^PUT /v1/txn", lambda *call: LIMITED(*call) if consul.count("^PUT /v1/txn") < 5 else call[1]())
    assert sweep("sync").code == 0 and ghost not in bare_host.observer.catalog()


@pytest.mark.full
def test_a_rate_limit_that_lasts_is_named(sweep, consul):
    consul.on("^GET /v1/agent/self", LIMITED)
    refused(sweep("sync"), "Consul is limiting requests", "rate_limit")


@pytest.mark.parametrize(
    "text", ["Raft leader not found in server lookup mapping", "Not ready to serve consistent reads"]
)
@pytest.mark.full
def test_leader_trouble_is_named(sweep, consul, text):
    consul.on("^GET /v1/catalog/", respond(500, text))
    refused(sweep("sync"), text, "check that its servers are up and have a leader")


@pytest.mark.full
def test_a_deny_rule_is_no_fault_only_if_services_are_excluded(bare_host, sweep, consul):
    hidden, stale = bare_host.stale("vault"), bare_host.stale()
    token = bare_host.box.consul.create_token(policy("consul-node") + '\nservice "vault" { policy = "deny" }')
    sweep.env["CONSUL_HTTP_TOKEN"] = token.secret
    consul.on(
        "^GET /v1/(agent/services|catalog/node-s)", rewrite(headers={"X-Consul-Results-Filtered-By-ACLs": "true"})
    )
    result = sweep("sync", "--json", *config(sweep, 'exclude.services = ["vault"]'))
    assert (result.code, result.json["complete"], result.findings[stale]["outcome"]) == (0, True, "removed")
    assert hidden in bare_host.observer.everywhere()
    refused(sweep("sync"), "cannot see every service")


def test_a_session_whose_answer_is_lost_is_found_and_not_made_twice(bare_host, sweep):
    box = bare_host.box
    with Proxy(box.consul.server) as proxy:
        proxy.on("^PUT /v1/session/create", lose_the_answer)
        daemon = sweep.daemon(*CLUSTER, env=fleet_env(box) | {"CONSUL_HTTP_ADDR": proxy.url}, wait=False)
        eventually(lambda: "took the lock" in daemon.log or proxy.count("/session/create") > 1, "it to lead")
        [session] = box.consul.api.get("/v1/session/list")
        assert box.consul.api.get(f"/v1/kv/{LOCK}")[0]["Session"] == session["ID"]
        daemon.stop()
    end_sessions(box)
