"""The steps of docs/apply.md: HAProxy under Docker on three clients, with ACLs, under a steady stream of requests."""

import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.jobs.apply.haproxy import PORT, Haproxy, RootCli
from tests.jobs.templates.declaring import declare, template, tokens
from tests.jobs.templates.traffic import Traffic, get
from tests.support.wait import consistently, eventually

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

QUICKER = ('min_healthy_time = "5s"', 'min_healthy_time = "2s"')
STORES = {"consul": {"workload_identity": True}, "nomad alone": {"consul": False}}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@contextmanager
def streams(hosts):
    with ExitStack() as stack:
        yield [stack.enter_context(Traffic(PORT, host.address)) for host in hosts]


@contextmanager
def two_of_three_serve(hosts):
    """A client counts as down from its last answer to its next, and no two such times may overlap."""
    done, rounds = threading.Event(), []

    def serves(host):
        with suppress(OSError):
            return get(PORT, "/version", host.address)[0] == 200
        return False

    def watch():
        while not done.wait(0.02):
            rounds.append(sum(map(serves, hosts)))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert min(rounds) == len(hosts) - 1


def started(new_sandbox, stack, store, *edits):
    box = new_sandbox(hosts=3, containers=True, **STORES[store])
    haproxy = Haproxy(box, stack, QUICKER, *edits)
    haproxy.run_backends(1)
    haproxy.run("v1")
    for host in box.hosts:
        haproxy.start_daemon(host)
    eventually(lambda: haproxy.operator.apply(haproxy.file, "--dry-run").stdout.count("current") == 3, "the daemons")
    return box, haproxy


def edit_in_every_way(haproxy, tmp_path):
    """A good edit, one that HAProxy rejects, a typo, a rollback, and one with a daemon killed in its turn."""
    assert haproxy.apply("v2").code == 0 and haproxy.versions() == ["v2"] * 3
    rejected = haproxy.apply("v3", "balanse roundrobin\n")
    assert rejected.code == 1 and "was taken back" in rejected.stderr and "validate refused" in rejected.stderr
    assert haproxy.apply("v4", "{{ end }}").code == 2 and haproxy.versions() == ["v2"] * 3
    assert haproxy.apply("v1").code == 0 and haproxy.versions() == ["v1"] * 3

    log = tmp_path / "apply.log"
    with log.open("w") as file, haproxy.operator.start_applying(haproxy.write("v5"), file) as applying:
        [first] = eventually(
            lambda: [h for h in haproxy.box.hosts if f"{h.name}: checking" in log.read_text()], interval=0.02
        )
        haproxy.daemons[first.name].kill()
        consistently(lambda: log.read_text().count("has the edit") == 0, "the others to wait", seconds=4)
        haproxy.start_daemon(first)
        assert applying.wait(180) == 0, log.read_text()
    assert haproxy.versions() == ["v5"] * 3


def let_nomad_win_and_add_a_client(box, haproxy):
    haproxy.run("v6")
    consistently(lambda: haproxy.versions() == ["v6"] * 3, "the text of the new job", seconds=3)
    haproxy.operator.nomad("job", "revert", "-detach", "haproxy", 0)
    haproxy.serves("v1")
    consistently(lambda: haproxy.versions() == ["v1"] * 3, "the text of the reverted job", seconds=3)
    assert haproxy.apply("v7").code == 0

    haproxy.prepare(new := box.add_host())
    eventually(lambda: haproxy.versions() == ["v7", "v7", "v7", "v1"], "the new client's allocation", timeout=180)
    eventually(lambda: haproxy.daemons["host1"].metric("unfollowed_allocations") == 1, "the metric")
    assert "host4  unknown" in haproxy.operator.apply(haproxy.file, "--dry-run").stdout
    haproxy.start_daemon(new)
    haproxy.serves("v7")
    for daemon in haproxy.daemons.values():
        eventually(lambda daemon=daemon: '"ok"' in daemon.health()[1], "each daemon to be well")


@pytest.mark.parametrize("store", STORES)
def test_edits_fail_no_request_and_replace_no_allocation(new_sandbox, stack, tmp_path, store):
    box, haproxy = started(new_sandbox, stack, store)
    before = haproxy.allocations()
    with streams(box.hosts) as traffic:
        edit_in_every_way(haproxy, tmp_path)
        both = haproxy.run_backends(2)
        for stream in traffic:
            stream.comes_from(both)
    assert haproxy.allocations() == before and len(before) == 3
    let_nomad_win_and_add_a_client(box, haproxy)


@pytest.mark.parametrize("store", STORES)
def test_in_restart_mode_two_of_three_always_serve(new_sandbox, stack, tmp_path, store):
    restarts = [('"signal"\n        change_signal = "SIGUSR2"', '"restart"')]
    sooner = ("    network {", '    restart {\n      delay = "2s"\n    }\n    network {')
    box, haproxy = started(new_sandbox, stack, store, *restarts, sooner)
    before = haproxy.allocations()
    with two_of_three_serve(box.hosts):
        edit_in_every_way(haproxy, tmp_path)
        unbound = haproxy.apply("v8", "bind 192.0.2.1:1\n")  # It passes `haproxy -c`, and ends the task.
        assert "the task haproxy exited" in unbound.stderr and haproxy.versions() == ["v5"] * 3
        since = haproxy.allocations()
        haproxy.run_backends(2)
        eventually(lambda: len(haproxy.allocations().items() - since.items()) == 3, "each restart", timeout=120)
        assert haproxy.apply("v5").code == 0

    since = haproxy.allocations()
    if box.layout.consul:
        box.hosts[1].consul.stop()
        box.hosts[1].consul.start()
    box.hosts[1].nomad.stop()
    box.hosts[1].nomad.start()
    consistently(lambda: haproxy.versions() == ["v5"] * 3, "the edit", seconds=12)
    assert haproxy.allocations() == since and since.keys() == before.keys()
    let_nomad_win_and_add_a_client(box, haproxy)


def test_validate_finds_the_tasks_own_files_and_has_no_more_rights_than_the_task(new_sandbox, stack, tmp_path):
    box = new_sandbox(containers=True, consul=False)
    maps = (
        "      resources {",
        '      template {\n destination = "local/hosts.map"\n data = "a b"\n}\n      resources {',
    )
    haproxy = Haproxy(box, stack, QUICKER, maps)
    haproxy.run_backends(1)
    haproxy.run("v1")
    uses_maps = "".join(f"http-request set-header X %[src,map({path}/hosts.map)]\n" for path in ("local", "/local"))

    cli = RootCli(box, box.host, env=tokens(box))
    stack.callback(cli.close)
    text = f"defaults\n mode http\nfrontend f\n bind :1\n{uses_maps}"
    checked = template("local/other.cfg", data=text, validate=["haproxy", "-c", "-f"])
    jobs = declare(box.folder / "jobs", "a", "nomad", {"job": "haproxy", "task": "haproxy"}, checked)
    assert cli("render", "--no-consul", "--jobs", jobs).code == 0

    haproxy.start_daemon(box.host)
    eventually(lambda: "current" in haproxy.operator.apply(haproxy.file, "--dry-run").stdout, "the daemon")
    assert haproxy.apply("v2", uses_maps).code == 0 and haproxy.versions() == ["v2"]
    (on_host := box.folder / "hosts.map").write_text("a b\n")
    assert "validate refused" in haproxy.apply("v3", f"http-request set-header X %[src,map({on_host})]\n").stderr
    assert haproxy.daemons["host1"].metric("templates", state="failing") == 1
