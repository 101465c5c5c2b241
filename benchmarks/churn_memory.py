"""Whether a node daemon's memory stays flat while its host's allocations come and go, beside an idle daemon's.

Two real hosts with mutual TLS each have ten lasting allocations and a default daemon, which is scraped every round.
In each round the first host gets a job with a new name, which is deployed again, stopped and purged. After the stop and
after the purge its entries are registered again, as by an agent that was away, which leaves the daemon 8 to remove. The
slope is a least-squares fit of the resident size, after a warm-up of 15 minutes, or of half a shorter run. The pace is
about 12 jobs a minute, and varies with the load on the machine. `make bench` does not run it:

    python -m benchmarks.churn_memory --minutes 60
"""

import argparse
import re
import statistics
import sys
import time
from contextlib import closing
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from benchmarks.measure import paced
from benchmarks.table import Row, table
from tests.support.certificates import make_tls
from tests.support.cli import Cli
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually

MINUTES = 30
ROUNDS_A_MINUTE = 12
WARM_UP = 15  # Minutes. The brakes remember each removal for 10.
FLAT = 0.02  # MB a minute.
AT_ONCE = {"MaxParallel": 2, "HealthCheck": "task_states", "MinHealthyTime": 1}


def _job(name, host, allocations, version=0):
    server = task(services=[service(name)], command=["/bin/sleep", "1d"], Env={"VERSION": str(version)})
    app = group(tasks=[server], services=[service(f"{name}-group")], count=allocations, Update=AT_ONCE)
    return job(name, app, host=host.name)


def _round(box, host):
    name, agent = f"churn-{uuid4().hex[:8]}", host.consul

    def entries():
        return {key: entry["Service"] for key, entry in agent.services().items() if name in key}

    def leave_behind(stale):
        for key, service_name in stale.items():
            agent.api.put("/v1/agent/service/register", {"ID": key, "Name": service_name})
        eventually(lambda: not entries(), "the daemon to remove them", interval=0.2)

    def deploy(version, old):
        box.nomad.submit(_job(name, host, 2, version))

        def replaced():
            now = entries()
            return len(now) == 4 and not now.keys() & old.keys()

        eventually(replaced, "new entries", interval=0.2)
        return entries()

    first = deploy(0, {})
    second = deploy(1, first)
    box.nomad.stop_job({"ID": name})
    # On a busy machine one may fail, and be replaced.
    eventually(lambda: {a["ClientStatus"] for a in box.nomad.allocations({"ID": name})} <= {"complete", "failed"})
    leave_behind(first)
    box.nomad.stop_job({"ID": name}, purge=True)
    box.nomad.collect_garbage()
    leave_behind(second)


def _resident_megabytes(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def _churn(box, daemons, minutes, rounds_a_minute):
    """Yields the minute and each daemon's resident size, after every round."""
    started, printed = time.monotonic(), -1
    for rounds in paced(count(1), rounds_a_minute / 60):
        try:
            _round(box, box.hosts[0])
        finally:
            for daemon in daemons:
                assert daemon.running, f"a daemon has exited:\n{daemon.log[-5000:]}"
        removed, _ = (daemon.metric("removals_total") for daemon in daemons)
        minute, (busy, idle) = (time.monotonic() - started) / 60, (_resident_megabytes(d.pid) for d in daemons)
        yield minute, busy, idle
        if int(minute) > printed or minute >= minutes:
            printed = int(minute)
            sizes = f"{busy:.2f} MB, idle {idle:.2f} MB"
            print(f"minute {minute:4.1f}: {sizes}; {rounds} rounds, {removed:.0f} removals", file=sys.stderr)
        if minute >= minutes:
            return


def run(minutes=MINUTES, rounds_a_minute=ROUNDS_A_MINUTE):
    with (
        TemporaryDirectory() as folder,
        Sandbox(Layout(hosts=2, heartbeat="1h", tls=make_tls(Path(folder)))) as box,
        closing(Cli(box, box.hosts[0])) as busy,
        closing(Cli(box, box.hosts[1])) as idle,
    ):
        for host in box.hosts:
            box.run_job(_job(f"lasting-{host.name}", host, 10))
        samples = list(_churn(box, [busy.daemon(), idle.daemon()], minutes, rounds_a_minute))
    times, *sizes = zip(*(sample for sample in samples if sample[0] >= min(WARM_UP, minutes / 2)), strict=True)
    slope, idle_slope = (statistics.linear_regression(times, megabytes).slope for megabytes in sizes)
    during = f"Node scope, {len(samples):,} jobs come and go in {minutes:g} minutes"
    return [
        Row(f"{during}: memory at the end", "MB", *samples[-1][1:], "idle"),
        Row(f"{during}: growth", "MB a minute", slope, idle_slope, "idle", f"under {FLAT}", slope < FLAT),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=MINUTES)
    parser.add_argument("--rounds-a-minute", type=float, default=ROUNDS_A_MINUTE)
    rows = run(**vars(parser.parse_args()))
    print(table(rows))
    sys.exit(0 if all(row.met for row in rows) else 1)
