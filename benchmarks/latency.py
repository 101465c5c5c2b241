"""From `complete` in Nomad to gone from the catalog, after a power cut: with the daemon, and with Nomad alone.

Two hosts of one cluster each run a job of five allocations; only one has the daemon. A host loses power until its
allocations are lost, and comes back. They take turns, since real hosts do not share cores. Polls every 20 ms note when
each allocation turns `complete` and when its last entry leaves the catalog. The figure is the slowest allocation's, of
three power cuts with the daemon and of one without. Hosts that return together on the same cores are slower.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.table import Row
from tests.support.cli import Cli
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually

ALLOCATIONS = 5
POWER_CUTS = 3
POLL = 0.02


def _when_each(keys, done):
    """The time at which each key was first in `done()`."""
    times = {}

    def all_done():
        for key in done() & keys:
            times.setdefault(key, time.monotonic())
        return times.keys() == keys

    eventually(all_done, "every allocation", timeout=150, interval=POLL)
    return times


def _power_cut(box, host, job):
    """The longest time from `complete` to gone."""
    allocations = box.nomad.wait_for(job, "running", ALLOCATIONS)
    box.wait_for_entries(allocations, 2 * ALLOCATIONS)
    old = {allocation["ID"] for allocation in allocations}

    def complete():
        stubs = box.nomad.api.get("/v1/allocations", task_states=False)
        return {stub["ID"] for stub in stubs if stub["ClientStatus"] == "complete"}

    def gone():
        entries = " ".join(box.consul.catalog(host.name))
        return {allocation for allocation in old if allocation not in entries}

    host.power_cut()
    box.nomad.wait_for(job, "lost", ALLOCATIONS)
    host.consul.start()
    assert not gone(), "the entries were to survive the power cut"
    with ThreadPoolExecutor() as pool:
        completed, removed = (pool.submit(_when_each, old, done) for done in (complete, gone))
        host.nomad.start(wait=False)
        return max(removed.result()[allocation] - completed.result()[allocation] for allocation in old)


def run():
    with Sandbox(Layout(hosts=2, heartbeat="5s", separate_consul_server=True)) as box, closing(Cli(box)) as cli:
        with_daemon, without = ((host, web_job(count=ALLOCATIONS, host=host.name)) for host in box.hosts)
        for _, job in (with_daemon, without):
            box.run_job(job)
        cli.daemon()
        ours = max(_power_cut(box, *with_daemon) for _ in range(POWER_CUTS))
        alone = _power_cut(box, *without)
    return [Row("From `complete` to gone from the catalog", "s", ours, alone, "Nomad alone", "0.5 s", ours <= 0.5)]
