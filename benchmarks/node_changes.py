"""What changes cost a daemon in node scope: those of other nodes, and one short allocation beside many finished ones.

The daemon runs on one real host, behind a relay that counts, with a long `--interval` so that only changes cause
passes. First, entries on 50 other Consul nodes change 200 times a second for 20 seconds, and one on the host's own node
four times. The baseline is a bare loop of blocking queries for that node's entries, which counts its answers.

Then 150 allocations of a 20 kB batch job finish on the host. One more, with a service, runs for a second, and is
counted from its submission until the daemon is quiet. Last, a short `--interval` shows what a timed pass reads on that
host. The baseline of both is the bare reads: the node's allocations and its entries in the agent and the catalog, once.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from benchmarks.measure import NO_TIMER, fleet_layout, paced, settle
from benchmarks.relay import Relay
from benchmarks.table import Row
from tests.support.cli import Cli
from tests.support.cluster_scope import more_passes, passes, put_in_catalog
from tests.support.sandbox.cluster import Sandbox
from tests.support.sandbox.jobs import group, job, service, task, web_job
from tests.support.wait import eventually

PER_SECOND, SECONDS = 200, 20
OWN_CHANGES = 4
FINISHED = 150
JOB_BYTES = 20_000


@contextmanager
def _daemon(box, *flags):
    with Relay(box.environment()) as relay, closing(Cli(box, env=relay.env)) as cli:
        daemon = cli.daemon(*flags)
        yield daemon, relay
        daemon.wait_healthy()


@contextmanager
def _bare_loop(box):
    """Yields a list that gains the index of each answer."""
    api, indexes, done = box.host.consul.api, [], threading.Event()

    def follow():
        index = 0
        with closing(api.connection()) as connection:
            while not done.is_set():
                path = f"/v1/catalog/node-services/{box.host.name}?index={index}&wait={SECONDS}s"
                connection.request("GET", path, headers={"X-Consul-Token": api.token})
                response = connection.getresponse()
                response.read()
                index = response.headers["X-Consul-Index"]
                indexes.append(index)

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        try:
            yield indexes
        finally:
            done.set()
            _change_own_node(box, "done")  # Ends its last query.
        following.result()


def _change_own_node(box, tag):
    box.host.consul.api.put("/v1/agent/service/register", {"Name": "own", "Tags": [tag]})


def _other_nodes(box):
    total = PER_SECOND * SECONDS

    def change(number):
        put_in_catalog(box, f"other{number % 50}", "changing", Tags=[str(number)])
        # A blocking query sleeps through other nodes' changes. Once woken, it finds Consul's index moved each time.
        if number % (total // OWN_CHANGES) == 0:
            _change_own_node(box, str(number))

    with _daemon(box, *NO_TIMER) as (daemon, relay), _bare_loop(box) as answers, ThreadPoolExecutor(8) as pool:
        settle(daemon)
        relay.reset()
        answers.clear()
        before = passes(daemon)
        list(pool.map(change, paced(range(total), PER_SECOND)))
        ours, bare = passes(daemon) - before, len(answers)
        during, most = f"Node scope, {OWN_CHANGES} changes among {total:,} on other nodes", 2 * OWN_CHANGES
        return [
            Row(f"{during}: passes", "", ours, bare, "bare loop", f"at most {most}", ours <= most),
            Row(f"{during}: requests", "", relay.requests(), bare, "bare loop"),
        ]


def _large_batch_job(name, command, *, count=1, services=()):
    work = task(command=command, services=services, Env={"PADDING": "x" * JOB_BYTES})
    return job(name, group(tasks=[work], count=count), Type="batch")


def _short_allocation(box):
    earlier = _large_batch_job("earlier", ["/bin/true"], count=FINISHED)
    box.nomad.submit(earlier)
    eventually(lambda: len(box.nomad.allocations(earlier, "complete")) == FINISHED, "them", timeout=600, interval=1)
    where = f"Node scope, beside {FINISHED} finished allocations"
    with _daemon(box, *NO_TIMER) as (daemon, relay):
        settle(daemon)
        relay.reset()
        box.nomad.submit(short := _large_batch_job("short", ["/bin/sleep", "1"], services=[service("short")]))
        box.nomad.wait_for(short, "complete")
        settle(daemon)
        ours = relay.bytes_read() / 1e3
    with _daemon(box, "--interval", "200ms") as (daemon, relay):
        timed = _kilobytes_of_a_pass(daemon, relay)
    bare = _kilobytes_of_bare_reads(box.host)
    return [
        Row(f"{where}: read for one more", "kB", ours, bare, "bare reads", "under 200", ours < 200),
        Row(f"{where}: read by a timed pass", "kB", timed, bare, "bare reads"),
    ]


def _kilobytes_of_bare_reads(host):
    bodies = [
        host.consul.api.request("GET", "/v1/agent/services"),
        host.consul.api.request("GET", f"/v1/catalog/node-services/{host.name}"),
        host.nomad.api.request("GET", f"/v1/node/{host.nomad.node()['ID']}/allocations"),
    ]
    return sum(map(len, bodies)) / 1e3


def _kilobytes_of_a_pass(daemon, relay):
    more_passes(daemon)
    relay.reset()
    before = passes(daemon)
    more_passes(daemon, 10)
    return relay.bytes_read() / 1e3 / (passes(daemon) - before)


def run():
    with Sandbox(fleet_layout()) as box:
        box.run_job(web_job())
        return _other_nodes(box) + _short_allocation(box)
