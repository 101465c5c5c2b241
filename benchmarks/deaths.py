"""From the kill of a task to gone from the catalog, while its Nomad client is down: with the daemon, and without.

A host with containers runs 20 allocations each of `raw_exec`, `exec` and Docker in bridge mode, with two services each,
and an unprivileged daemon at default settings. In each of five rounds its Nomad client is killed, and then every task:
one of each kind within 0.1 s of the client, and the others at random moments, 0.4 s apart on average. In two rounds
Nomad's server is frozen from before the client's death, so that requests to it hang. Polls every 20 ms note when an
allocation's last entry has left the catalog. One that stays for 10 s counts as infinite.

After each round the client returns. It starts the tasks again under the same IDs, except in bridge mode, where Nomad
fails the allocations and replaces them. The agent and the catalog must then have the entries of all that runs, at the
latest 10 s after the last task has started. Nomad's own sync would take up to 30 s.

A second host has no daemon. Its client and three tasks of each kind are killed before the first round, and its entries
are counted after the last. They have not gone by then, so its time is only the least that Nomad alone takes.

It needs root, and the rest of what tests/support/README.md lists for hosts with containers. So does `crowded`.
"""

import random
import signal
import time
from contextlib import closing
from dataclasses import dataclass, field

from benchmarks.measure import scaled
from benchmarks.table import Row
from benchmarks.task_deaths import PATIENCE, at_random_moments, kill_and_time, percentile
from reconciler.sandbox import processes
from tests.chaos.truth import allocation_of, declared_entries
from tests.support.cli import Cli
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.sandbox.jobs import SECOND, job, shaped_group
from tests.support.wait import eventually, retry_unless

SHAPES = {"raw_exec": "`raw_exec`", "exec": "`exec`", "bridge": "Docker in bridge mode"}
ALLOCATIONS, ALLOCATIONS_ALONE = 20, 3
SERVER_FROZEN = (False, True, False, True, False)  # One for each round.
WITH_THE_CLIENT = 0.1
POLICIES = {
    "RestartPolicy": {"Attempts": 100, "Delay": SECOND, "Interval": 3600 * SECOND, "Mode": "delay"},
    "ReschedulePolicy": {"Delay": 5 * SECOND, "DelayFunction": "constant", "Unlimited": True},
    "Update": {"MaxParallel": 0},
}


@dataclass(frozen=True)
class _Death:
    shape: str
    seconds: float
    with_the_client: bool
    server_frozen: bool


@dataclass
class _Results:
    deaths: list[_Death] = field(default_factory=list)
    taken_alive: int = 0
    not_back: int = 0


def _submit_jobs(box, host, count):
    jobs = {}
    for shape in SHAPES:
        name = f"{shape.replace('_', '-')}-{host.name}"
        jobs[shape] = job(name, shaped_group(shape, name, count=count) | POLICIES, host=host.name)
        box.nomad.submit(jobs[shape])
    return jobs


def _wait_for_tasks(box, host, jobs):
    """The IDs of the allocations by shape, once each has a living task."""

    def all_run():
        living, allocations = host.tasks(), {}
        for shape, spec in jobs.items():
            allocations[shape] = [a["ID"] for a in box.nomad.allocations(spec, "running") if a["ID"] in living]
            count = len(allocations[shape])
            retry_unless(count == spec["TaskGroups"][0]["Count"], f"{count} of {shape}")
        return allocations

    return eventually(all_run, "all tasks to run", timeout=300, interval=1)


def _round(box, host, allocations, results, *, server_frozen):
    tasks = host.tasks()
    first = {random.choice(ids): random.uniform(0, WITH_THE_CLIENT) for ids in allocations.values()}
    moments = at_random_moments(tasks.keys() - first.keys()) | first
    if server_frozen:
        box.nomad.server.pause()
    # Also keeps the client's death out of step with the daemon's timers.
    time.sleep(random.uniform(2, 4))
    host.nomad.kill()
    seconds, taken_alive = kill_and_time(box, host, tasks, moments)
    box.nomad.server.resume()
    results.taken_alive += len(taken_alive)
    for shape, ids in allocations.items():
        results.deaths += [_Death(shape, seconds[key], key in first, server_frozen) for key in ids]


def _missing_entries(box, host):
    """Those of the living tasks that the agent or the catalog still lacks after PATIENCE."""
    wanted = set().union(*(declared_entries(box.nomad.api.get(f"/v1/allocation/{key}")) for key in host.tasks()))
    deadline = time.monotonic() + PATIENCE
    while True:
        missing = wanted - (host.consul.services().keys() & box.consul.catalog(host.name).keys())
        if not missing or time.monotonic() > deadline:
            return missing
        time.sleep(0.2)


def run():
    results = _Results()
    # Nomad never takes the allocations for lost, so a returning client registers the very IDs that were removed.
    with Sandbox(Layout(hosts=2, containers=True, heartbeat="1h")) as box, closing(Cli(box, box.host)) as cli:
        host, other = box.hosts
        jobs = _submit_jobs(box, host, scaled(ALLOCATIONS))
        allocations_alone = _wait_for_tasks(box, other, _submit_jobs(box, other, ALLOCATIONS_ALONE))
        allocations = _wait_for_tasks(box, host, jobs)
        assert not _missing_entries(box, host) | _missing_entries(box, other), "Nomad did not register all services"
        daemon = cli.daemon()

        other.nomad.kill()
        processes.send(set().union(*other.tasks().values()), signal.SIGKILL)
        killed_alone = time.monotonic()
        for server_frozen in SERVER_FROZEN:
            daemon.wait_healthy()
            _round(box, host, allocations, results, server_frozen=server_frozen)
            host.nomad.start()
            allocations = _wait_for_tasks(box, host, jobs)
            results.not_back += len(_missing_entries(box, host))
        left_alone = set(map(allocation_of, box.consul.catalog(other.name)))
        waited = time.monotonic() - killed_alone
    return _rows(results, allocations_alone, left_alone, waited)


def _rows(results, allocations_alone, left_alone, waited):
    rows = []
    for shape, name in SHAPES.items():
        times = [death.seconds for death in results.deaths if death.shape == shape]
        left = len(left_alone.intersection(allocations_alone[shape]))
        alone = f"Nomad alone: {left} of {ALLOCATIONS_ALONE} still there"
        what, slow = f"From the kill to gone, {name}", percentile(times, 99)
        rows += [
            Row(f"{what}: median of {len(times)}", "s", percentile(times, 50), None, ""),
            Row(f"{what}: 99th percentile of {len(times)}", "s", slow, waited, alone, "under 1", slow < 1),
        ]
    subsets = {
        "all kinds": [death.seconds for death in results.deaths],
        "right after the client": [death.seconds for death in results.deaths if death.with_the_client],
        "Nomad's server frozen": [death.seconds for death in results.deaths if death.server_frozen],
    }
    for name, times in subsets.items():
        rows.append(Row(f"From the kill to gone, {name}: slowest of {len(times)}", "s", max(times), None, ""))
    counts = {
        "With the client down: entries of running tasks removed": results.taken_alive,
        "With the client back: entries of running tasks missing": results.not_back,
    }
    return rows + [Row(what, "", count, None, "", "0", count == 0) for what, count in counts.items()]
