"""What wakes a daemon, and what it reads then. The interval is an hour unless a test says otherwise."""

import math
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, takewhile
from pathlib import Path
from uuid import uuid4

import pytest

from tests.daemon.following import ALLOCATION_LISTS, SCOPES, SEARCH, STREAM, Follower, Hosts
from tests.jobs.templates.declaring import HostTask, becomes, template
from tests.support.capped import MIB, CappedCli
from tests.support.cluster_scope import more_passes, passes, put_in_catalog
from tests.support.policies import policy
from tests.support.proxy import respond
from tests.support.wait import consistently, eventually

full = pytest.mark.full
each_scope = pytest.mark.parametrize("scope", SCOPES)
cluster_scope_first = pytest.mark.parametrize("scope", [pytest.param("node", marks=full), "cluster"])

GARBAGE = [
    b"\xff\xfe<html>\n",
    b'{"Index": 7, "Events": [{"Type": "AllocationUpd',
    b'{"Events": 5}\n',
    b'{"Events": [{"Type": "AllocationUpdated", "Key": "x", "Payload": {"Allocation": {"ID": null}}}]}\n',
    b'{"Index": ' + b"9" * 5000 + b"}\n",
    b'{"Other": ' + b"[" * 100_000 + b"\n",
]


@pytest.fixture(scope="module")
def hosts(new_module_sandbox):
    return Hosts(new_module_sandbox(heartbeat="1h"))


@pytest.fixture
def follow(hosts):
    with ExitStack() as stack:
        yield lambda scope, **options: stack.enter_context(Follower(hosts, scope, **options))


def paths(requests):
    return [request.target.partition("?")[0] for request in requests]


def test_an_event_gives_node_scope_a_pass_that_lists_neither_nodes_nor_allocations(follow):
    follower = follow("node")
    ending, live = follower.run(), follower.run()
    follower.start()
    follower.nomad.requests.clear()
    follower.removes_on_an_event(ending)
    follower.settle()
    assert follower.nomad.count(rf"^GET /v1/nodes|{ALLOCATION_LISTS}") == 0
    assert follower.nomad.count(f"^GET /v1/allocation/{ending.id}") > 0
    assert follower.nomad.count(f"^GET /v1/allocation/{live.id}") == 0
    assert follower.hosts.listed(live)


def test_an_event_gives_cluster_scope_a_pass_that_reads_one_consul_node(follow):
    follower = follow("cluster")
    ending, live = follower.run(), follower.run()
    follower.start()
    follower.consul.requests.clear()
    follower.removes_on_an_event(ending)
    # The removal changes the catalog, which starts an audit.
    asked = paths(takewhile(lambda request: not request.target.startswith("/v1/txn"), follower.consul.requests))
    of_nodes = {path for path in asked if path.startswith(("/v1/catalog/", "/v1/health/"))}
    assert of_nodes == {f"/v1/catalog/node-services/{ending.node}", f"/v1/health/node/{ending.node}"}
    assert follower.hosts.listed(live)


@full
def test_an_allocations_end_does_not_make_cluster_scope_list_nomads_nodes(follow, hosts):
    """A client's report moves the index of the nodes too. With no entry to remove, no audit follows."""
    follower = follow("cluster")
    hosts.withdraw(ending := follower.run())
    daemon = follower.start()
    follower.subscribed()
    before = passes(daemon)
    follower.nomad.requests.clear()
    ending.end()
    eventually(lambda: passes(daemon) > before, "the event's pass")
    follower.settle()
    assert follower.nomad.count("^GET /v1/nodes") == 0


@full
@each_scope
def test_events_come_through_a_clients_address_and_of_an_allocation_that_is_newer_than_the_daemon(follow, hosts, scope):
    follower = follow(scope, nomad=hosts.box.host.nomad)
    daemon = follower.start()
    running = follower.run()
    eventually(lambda: daemon.metric("entries", reason="allocation_live") == 1, "the new entry to be judged")
    follower.settle()
    follower.removes_on_an_event(running)


@cluster_scope_first
def test_a_purge_is_noticed_although_its_allocations_get_no_event(follow, hosts, scope):
    follower = follow(scope)
    running = follower.run()
    daemon = follower.start()
    follower.subscribed()
    assert daemon.metric("entries", reason="allocation_live") == 1
    follower.streams.drop(lambda event: event["Topic"] == "Allocation")
    hosts.box.nomad.stop_job(running.job, purge=True)
    eventually(lambda: daemon.metric("entries", reason="allocation_live") == 0, "the entry to be in doubt")


def test_a_node_is_searched_for_once_and_not_again_by_a_restart_or_sync(follow):
    follower = follow("node")
    daemon = follower.start(interval="100ms")
    more_passes(daemon, 3)
    assert follower.nomad.count(SEARCH) == 1
    assert daemon.stop() == 0
    assert follower.cli("sync").code == 0
    more_passes(follower.start(interval="100ms"))
    assert follower.nomad.count(SEARCH) == 1


@contextmanager
def changing_another_node(box):
    done = threading.Event()

    def change():
        for port in takewhile(lambda _: not done.wait(0.002), cycle((80, 81))):
            put_in_catalog(box, "busy", "web", Port=port)

    with ThreadPoolExecutor() as pool:
        changes = pool.submit(change)
        try:
            yield
        finally:
            done.set()
    changes.result()
    box.consul.api.put("/v1/catalog/deregister", {"Node": "busy"})


def test_changes_on_other_consul_nodes_cause_no_pass_in_node_scope(follow, hosts, request):
    """Once this node's change has ended the blocking query, the others' keep its index moving."""
    daemon, agent = follow("node").start(), hosts.box.host.consul
    before = daemon.metric("entries", reason="not_ours")
    with changing_another_node(hosts.box):
        agent.register("own", "own")
        request.addfinalizer(lambda: agent.api.put("/v1/agent/service/deregister/own"))
        eventually(lambda: daemon.metric("entries", reason="not_ours") > before, "this node's change to cause one")
        most = passes(daemon) + 2  # On a busy machine, those of the start and of that change may be late.
        consistently(lambda: passes(daemon) <= most, "no more passes", seconds=1.5)


@full
def test_a_token_that_cannot_read_one_namespace_falls_back_on_blocking_queries(follow, hosts, request):
    api, name = hosts.box.nomad.api, f"closed-{uuid4().hex[:8]}"
    api.put(f"/v1/namespace/{name}", {"Name": name})
    request.addfinalizer(lambda: api.delete(f"/v1/namespace/{name}"))
    follow("cluster", nomad_rules=f'namespace "{name}" {{ policy = "deny" }}').does_without_the_stream()


@cluster_scope_first
def test_after_a_cut_it_catches_up_and_subscribes_again(follow, scope):
    follower = follow(scope)
    missed, later = follower.run(), follower.run()
    follower.start()
    follower.subscribed()
    # For good, since Nomad begins a new stream with its latest event.
    lost_until = [math.inf]
    follower.streams.drop(lambda event: event["Index"] <= lost_until[0])
    missed.end()
    consistently(lambda: follower.hosts.listed(missed), "the entry to stay without an event", seconds=0.5)
    lost_until[0] = follower.hosts.box.nomad.api.get(f"/v1/allocation/{missed.id}")["ModifyIndex"]
    follower.streams.cut()
    follower.removes(missed)
    follower.subscribed()
    follower.settle()
    follower.removes_on_an_event(later)


@cluster_scope_first
def test_the_audit_makes_good_an_event_that_was_lost(follow, scope):
    follower = follow(scope)
    running = follower.run()
    follower.streams.drop()
    follower.start(interval="300ms")
    follower.subscribed()
    running.end()
    follower.removes(running)
    assert follower.streams.counts["passed"] == 0
    assert follower.nomad.count(f"{ALLOCATION_LISTS}.*index=") == 0


@full
def test_garbage_on_the_stream_ends_only_that_subscription(follow):
    follower = follow("cluster", runner=CappedCli)
    running = follower.run()
    follower.start()
    for garbage in GARBAGE:
        follower.subscribed()
        [stream] = follower.streams.open
        follower.streams.cut(garbage)
        eventually(lambda stream=stream: follower.streams.open - {stream}, f"a new stream after {garbage[:20]}")
    follower.settle()
    follower.removes_on_an_event(running)
    follower.is_well()


def resident(daemon):
    return int(re.search(r"VmRSS:\s*(\d+) kB", Path(f"/proc/{daemon.pid}/status").read_text())[1]) * 1024


@full
def test_a_line_that_is_longer_than_the_daemons_memory_is_given_up(follow):
    follower = follow("node", runner=CappedCli)
    running = follower.run()
    daemon = follower.start()
    follower.subscribed()
    before, subscriptions = resident(daemon), follower.nomad.count(STREAM)
    follower.nomad.on(STREAM, respond(200, bytes(2 * CappedCli.memory)))
    follower.streams.cut()
    eventually(lambda: follower.nomad.count(STREAM) > subscriptions + 3 or not daemon.running, "three such lines")
    assert daemon.running, daemon.log[-2000:]
    follower.nomad.clear()
    follower.subscribed()
    follower.settle()
    follower.removes_on_an_event(running)
    follower.is_well()
    assert resident(daemon) < before + 32 * MIB


@full
@each_scope
def test_the_stream_goes_on_with_a_rotated_token_and_the_debug_log_has_neither(follow, hosts, scope):
    follower, nomad = follow(scope), hosts.box.nomad
    running, old, new = follower.run(), follower.nomad_token, nomad.create_token(policy("nomad-read"))
    (file := follower.cli.folder / "nomad.token").write_text(old.secret)
    daemon = follower.start(env={"NOMAD_TOKEN": None, "NOMAD_TOKEN_FILE": file})
    follower.subscribed()
    follower.streams.cut()  # A request is logged when it ends.
    eventually(lambda: "/v1/event/stream" in daemon.log, "the stream's line in the log")
    follower.subscribed()
    file.write_text(new.secret)

    def streams_token():
        return [r for r in follower.nomad.requests if re.search(STREAM, str(r))][-1].headers["X-Nomad-Token"]

    eventually(lambda: streams_token() == new.secret, "a subscription with the new token")
    nomad.revoke(old)  # Nomad would leave this token's stream open and silent.
    follower.settle()
    follower.removes_on_an_event(running)
    follower.is_well()
    assert not any(token.secret in daemon.log for token in (old, new, follower.consul_token))


def count_connections(proxy):
    """At each request, those that the daemon has not closed. The proxy's own count lags behind a close."""
    counts = []

    def established(sock):
        with suppress(OSError):
            return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\x01"
        return False

    def witness(request, forward):
        counts.append(sum(map(established, list(proxy.open_sockets))))
        return forward()

    proxy.witness = witness
    return counts


@full
def test_the_stream_passes_and_templates_share_eight_connections_to_each_agent(follow, hosts, tmp_path):
    follower, box = (
        follow("node", consul_rules=policy("consul-templates"), nomad_rules=policy("nomad-templates")),
        hosts.box,
    )
    names, task = [f"name{n}" for n in range(12)], HostTask(tmp_path)

    def set_all(value):
        for name in names:
            box.consul.api.put(f"/v1/kv/{name}/key", value.encode())
            box.nomad.api.put(f"/v1/var/{name}", {"Items": {"item": value}})

    def text(name):
        services = f'{{{{ range service "{name}" }}}}{{{{ end }}}}{{{{ range nomadService "{name}" }}}}{{{{ end }}}}'
        return f'{services}{{{{ key "{name}/key" }}}}{{{{ with nomadVar "{name}" }}}}{{{{ .item }}}}{{{{ end }}}}'

    task.declare(*(template(tmp_path / name, data=text(name)) for name in names))
    set_all("a")
    running, counts = follower.run(), [count_connections(proxy) for proxy in (follower.consul, follower.nomad)]
    follower.start("--jobs", task.jobs, interval="30m")  # Topics beyond the budget are polled, so it never settles.
    follower.subscribed()
    set_all("b")
    running.end()
    follower.removes(running)
    for name in names:
        becomes(tmp_path / name, "bb")
    follower.subscribed()
    assert all(4 <= max(of_agent) <= 8 for of_agent in counts), list(map(max, counts))


@full
@each_scope
def test_an_entry_that_a_consul_restore_brings_back_goes_again(follow, hosts, scope):
    follower = follow(scope)
    running = follower.run()
    follower.start()
    snapshot = hosts.box.consul.snapshot()
    running.end()
    follower.removes(running)
    follower.settle()
    hosts.box.consul.restore(snapshot)
    follower.removes(running, times=2)


@full
def test_a_template_follows_a_consul_restore_and_the_change_after_it(follow, hosts, tmp_path):
    follower, consul = follow("node", consul_rules=policy("consul-templates")), hosts.box.consul
    task, out = HostTask(tmp_path), tmp_path / "out"
    task.declare(template(out, data='{{ key "restored" }}'))
    consul.api.put("/v1/kv/restored", b"old")
    snapshot = consul.snapshot()
    consul.api.put("/v1/kv/restored", b"new")
    follower.start("--jobs", task.jobs)
    becomes(out, "new")
    consul.restore(snapshot)
    becomes(out, "old")
    consul.api.put("/v1/kv/restored", b"newer")
    becomes(out, "newer")
