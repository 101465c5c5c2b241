"""The daemon in cluster scope, while ten allocations of a large fleet end each second. `fleet` builds that fleet.

The time runs from the return of the client's update to the return of a blocking query that shows the entry gone. A few
entries of long finished allocations are put back, which no event tells of. Allocations go on ending until 20 seconds
after the first of those has gone, so the times and the peak memory take in an audit's start, its heaviest part.

Requests and bytes are counted in another run of the daemon, so the relay delays nothing that is timed. That run ends
before its first audit. Audits read a fixed number of nodes a second, so their load is much the same in any fleet. It is
measured on a tenth of the fleet, where they follow each other within seconds.
"""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle
from types import SimpleNamespace
from urllib.parse import urlencode

from benchmarks.measure import (
    NO_TIMER,
    RELEASE,
    background_cores,
    paced,
    peak_megabytes,
    processor_seconds,
    servers_cores,
    servers_seconds,
    settle,
    versions,
)
from benchmarks.relay import Relay
from benchmarks.table import Row
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, fleet_env, put_in_catalog
from tests.support.wait import eventually

PER_SECOND = 10
COUNTED = 50  # Allocations.
SECONDS = 20
MEGABYTES = 300
_PATIENCE = 300


def _wait_gone(api, allocation):
    index, deadline = 0, time.monotonic() + _PATIENCE
    with closing(api.connection()) as connection:
        while time.monotonic() < deadline:
            query = urlencode({"filter": f'ServiceID == "{allocation.entry}"', "index": index, "wait": "20s"})
            path = f"/v1/catalog/service/{allocation.service}?{query}"
            connection.request("GET", path, headers={"X-Consul-Token": api.token})
            response = connection.getresponse()
            if json.load(response) == []:
                return
            index = response.headers["X-Consul-Index"]
    raise AssertionError(f"{allocation.entry} was not removed")


@contextmanager
def _daemon(box, env, *flags, source=None):
    with closing(Cli(box, env=env, source=source)) as cli:
        daemon = cli.daemon(*CLUSTER, *flags, wait=False)
        eventually(lambda: daemon.metric("entries", reason="allocation_live"), "its first pass", timeout=_PATIENCE)
        yield daemon
        daemon.stop()  # Frees the lock for the next one.


class _Runs:
    def __init__(self, box, hosts, to_end, finished):
        self._box, self._hosts, self._env = box, hosts, fleet_env(box)
        self._to_end, self._unannounced = iter(to_end), finished[:10]

    def _end(self, allocations):
        """Returns how long each one's entry outlived it."""

        def one(allocation):
            self._hosts.complete([allocation])
            completed = time.monotonic()
            _wait_gone(self._box.consul.api, allocation)
            return time.monotonic() - completed

        with ThreadPoolExecutor(PER_SECOND * _PATIENCE) as pool:
            return list(pool.map(one, paced(allocations, PER_SECOND)))

    def _into_an_audit(self):
        self._hosts.register(self._unannounced)
        for watched in cycle(self._unannounced):
            if watched.entry not in self._box.consul.catalog(watched.node.name):
                break
            yield next(self._to_end)
        for _ in range(PER_SECOND * SECONDS):
            yield next(self._to_end)

    def timed(self, source):
        with _daemon(self._box, self._env, source=source) as daemon:
            self._end([next(self._to_end)])  # Shows that its watches are open.
            started, before = time.monotonic(), processor_seconds(daemon.pid)
            seconds = self._end(self._into_an_audit())
            return SimpleNamespace(
                median=statistics.median(seconds),
                percentile=statistics.quantiles(seconds, n=100, method="inclusive")[-1],
                slowest=max(seconds),
                cores=(processor_seconds(daemon.pid) - before) / (time.monotonic() - started),
                megabytes=peak_megabytes(daemon.pid),
            )

    def counted(self, source):
        before = servers_seconds(self._box)
        with Relay(self._env) as relay, _daemon(self._box, relay.env, *NO_TIMER, source=source) as daemon:
            found = SimpleNamespace(**{name: used - before[name] for name, used in servers_seconds(self._box).items()})
            found.first_requests, found.first_megabytes = relay.requests(), relay.bytes_read() / 1e6
            settle(daemon, seconds=1)
            relay.reset()
            self._end([next(self._to_end) for _ in range(COUNTED)])
            settle(daemon, seconds=1)  # A removal is a change too, and may cause more reads.
            found.requests, found.kilobytes = relay.requests() / COUNTED, relay.bytes_read() / COUNTED / 1e3
        return found


def changes(box, hosts, to_end, finished):
    """Completes some of `to_end`. The allocations in `finished` are complete already, and have no entries."""
    runs, sources = _Runs(box, hosts, to_end, finished), versions(box)
    counted = list(map(runs.counted, sources))
    timed = list(map(runs.timed, sources))

    def row(what, unit, pair, name, under=None):
        ours, release = (getattr(found, name) for found in pair)
        target = (f"under {under}", ours < under) if under else ()
        return Row(f"Cluster scope: {what}", unit, ours, release, RELEASE, *target)

    return [
        row("`complete` to gone, median", "s", timed, "median"),
        row("`complete` to gone, 99th percentile", "s", timed, "percentile", 1),
        row("`complete` to gone, slowest", "s", timed, "slowest"),
        row("requests for each change", "", counted, "requests", 20),
        row("read for each change", "kB", counted, "kilobytes", 100),
        row("the daemon's processor time", "cores", timed, "cores"),
        row("the daemon's peak memory", "MB", timed, "megabytes", MEGABYTES),
        row("first pass, requests", "", counted, "first_requests"),
        row("first pass, read", "MB", counted, "first_megabytes"),
        row("first pass, Nomad's processor time", "s", counted, "nomad"),
        row("first pass, Consul's processor time", "s", counted, "consul"),
    ]


def audits(box, hosts):
    """The servers' whole load while one audit follows another, beside their load with no daemon."""

    def keep_changing(seconds):
        for second in paced(range(seconds + 1), 1):
            put_in_catalog(box, hosts.nodes[0].name, "changing", Tags=[str(second)])

    alone = background_cores(box)
    with Relay(fleet_env(box)) as relay, _daemon(box, relay.env, "--interval", "1s"):
        keep_changing(SECONDS // 2)  # The first pass stands for the first audit.
        relay.reset()
        cores, seconds = servers_cores(box, lambda: keep_changing(SECONDS))
        requests, kilobytes = relay.requests() / seconds, relay.bytes_read() / seconds / 1e3
    box.consul.api.put("/v1/catalog/deregister", {"Node": hosts.nodes[0].name, "ServiceID": "changing"})
    return [
        *(Row(f"Audits: {name.title()}'s server", "cores", cores[name], alone[name], "no daemon") for name in cores),
        Row("Audits: requests a second", "", requests, None, ""),
        Row("Audits: read each second", "kB", kilobytes, None, ""),
    ]
