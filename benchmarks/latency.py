"""From `complete` in Nomad to gone from the catalog, after a power cut: with the daemon, and with Nomad alone.

Two hosts of one cluster each run a job of five allocations. Both lose power until the allocations are lost, and come
back together; only one has the daemon. Polls every 20 ms note when each allocation turns `complete` and when its last
entry leaves the catalog. The figure is the slowest allocation's.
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


def run():
    with Sandbox(Layout(hosts=2, heartbeat="5s", separate_consul_server=True)) as box:
        jobs = {host.name: web_job(count=ALLOCATIONS, host=host.name) for host in box.hosts}
        old = {name: {allocation["ID"] for allocation in box.run_job(job)} for name, job in jobs.items()}
        everything = set().union(*old.values())

        def complete():
            stubs = box.nomad.api.get("/v1/allocations", task_states=False)
            return {stub["ID"] for stub in stubs if stub["ClientStatus"] == "complete"}

        def gone():
            entries = " ".join(key for name in jobs for key in box.consul.catalog(name))
            return {allocation for allocation in everything if allocation not in entries}

        with closing(Cli(box)) as cli, ThreadPoolExecutor() as pool:
            cli.daemon()
            for host in box.hosts:
                host.power_cut()
            for job in jobs.values():
                box.nomad.wait_for(job, "lost", ALLOCATIONS)
            for host in box.hosts:
                host.consul.start()
            assert not gone(), "the entries were to survive the power cut"
            completed, removed = (pool.submit(_when_each, everything, done) for done in (complete, gone))
            for host in box.hosts:
                host.nomad.start(wait=False)
            ours, alone = (max(removed.result()[a] - completed.result()[a] for a in old[name]) for name in jobs)
    return [Row("From `complete` to gone from the catalog", "s", ours, alone, "Nomad alone", "0.5 s", ours <= 0.5)]
