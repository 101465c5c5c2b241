"""What changes cost a daemon in node scope: those of other nodes, and one short allocation beside many finished ones.

This checkout and the release run side by side on one real host, each behind a relay that counts, with a long
`--interval` so that only changes cause passes. First, entries on 50 other Consul nodes change 200 times a second for 20
seconds, and one on the host's own node four times. Then 150 allocations of a 20 kB batch job finish on the host.
One more, with a service, runs for a second, and is counted from its submission until both daemons are quiet. Last, a
short `--interval` shows what a timed pass reads on that host.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from benchmarks.measure import NO_TIMER, RELEASE, fleet_layout, paced, settle, versions
from benchmarks.relay import Relay
from benchmarks.table import Row
from reconciler.sandbox.jobs import service
from tests.support.cli import Cli
from tests.support.cluster_scope import more_passes, passes, put_in_catalog
from tests.support.sandbox.cluster import Sandbox
from tests.support.sandbox.jobs import group, job, task, web_job
from tests.support.wait import eventually

PER_SECOND, SECONDS = 200, 20
OWN_CHANGES = 4
FINISHED = 150
JOB_BYTES = 20_000


@contextmanager
def _side_by_side(box, sources, *flags):
    with ExitStack() as stack:
        relays = [stack.enter_context(Relay(box.environment())) for _ in sources]
        clis = [
            stack.enter_context(closing(Cli(box, env=r.env, source=s))) for r, s in zip(relays, sources, strict=True)
        ]
        daemons = [cli.daemon(*flags) for cli in clis]
        yield daemons, relays
        for daemon in daemons:
            daemon.wait_healthy()


def _other_nodes(box, sources):
    total = PER_SECOND * SECONDS

    def change(number):
        put_in_catalog(box, f"other{number % 50}", "changing", Tags=[str(number)])
        # A blocking query sleeps through other nodes' changes. Once woken, it finds Consul's index moved each time.
        if number % (total // OWN_CHANGES) == 0:
            box.host.consul.api.put("/v1/agent/service/register", {"Name": "own", "Tags": [str(number)]})

    with _side_by_side(box, sources, *NO_TIMER) as (daemons, relays), ThreadPoolExecutor(8) as pool:
        settle(*daemons)
        for relay in relays:
            relay.reset()
        before = list(map(passes, daemons))
        list(pool.map(change, paced(range(total), PER_SECOND)))
        ours, release = (passes(daemon) - count for daemon, count in zip(daemons, before, strict=True))
        during, most = f"Node scope, {OWN_CHANGES} changes among {total:,} on other nodes", 2 * OWN_CHANGES
        return [
            Row(f"{during}: passes", "", ours, release, RELEASE, f"at most {most}", ours <= most),
            Row(f"{during}: requests", "", *(relay.requests() for relay in relays), RELEASE),
        ]


def _large_batch_job(name, command, *, count=1, services=()):
    work = task(command=command, services=services, Env={"PADDING": "x" * JOB_BYTES})
    return job(name, group(tasks=[work], count=count), Type="batch")


def _short_allocation(box, sources):
    earlier = _large_batch_job("earlier", ["/bin/true"], count=FINISHED)
    box.nomad.submit(earlier)
    eventually(lambda: len(box.nomad.allocations(earlier, "complete")) == FINISHED, "them", timeout=600, interval=1)
    where = f"Node scope, beside {FINISHED} finished allocations"
    with _side_by_side(box, sources, *NO_TIMER) as (daemons, relays):
        settle(*daemons)
        for relay in relays:
            relay.reset()
        box.nomad.submit(short := _large_batch_job("short", ["/bin/sleep", "1"], services=[service("short")]))
        box.nomad.wait_for(short, "complete")
        settle(*daemons)
        ours, release = (relay.bytes_read() / 1e3 for relay in relays)
    with _side_by_side(box, sources, "--interval", "200ms") as (daemons, relays):
        timed = list(map(_kilobytes_of_a_pass, daemons, relays))
    return [
        Row(f"{where}: read for one more", "kB", ours, release, RELEASE, "under 200", ours < 200),
        Row(f"{where}: read by a timed pass", "kB", *timed, RELEASE),
    ]


def _kilobytes_of_a_pass(daemon, relay):
    more_passes(daemon)
    relay.reset()
    before = passes(daemon)
    more_passes(daemon, 10)
    return relay.bytes_read() / 1e3 / (passes(daemon) - before)


def run():
    with Sandbox(fleet_layout()) as box:
        box.run_job(web_job())
        sources = versions(box)
        return _other_nodes(box, sources) + _short_allocation(box, sources)
