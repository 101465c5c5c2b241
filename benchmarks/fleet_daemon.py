"""The daemon in cluster scope, while ten allocations of a large fleet end each second. `fleet` builds that fleet.

The time runs from the return of the client's update to the return of a blocking query that shows the entry gone. A few
entries of long finished allocations are put back, which no event tells of. Allocations go on ending until 20 seconds
after the first of those has gone, so the times and the peak memory take in an audit's start, its heaviest part.

Requests and bytes are counted in another run of the daemon, so the relay delays nothing that is timed. That run ends
before its first audit. Audits read a fixed number of nodes a second, so their load is much the same in any fleet. It is
measured on a tenth of the fleet, where they follow each other within seconds.

The baseline of a change is a bare loop that is told which allocation has ended, reads it and deregisters its entry. It
is timed in the same way, at the same pace. The baseline of the first pass is the bare reads, through the same relay.
"""

import asyncio
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle
from types import SimpleNamespace
from urllib.parse import urlencode

from benchmarks.bare_reads import bare_reads
from benchmarks.measure import (
    NO_TIMER,
    background_cores,
    paced,
    peak_megabytes,
    processor_seconds,
    servers_cores,
    servers_seconds,
    settle,
)
from benchmarks.relay import Relay
from benchmarks.table import Row
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, fleet_env, put_in_catalog
from tests.support.sandbox.api import Api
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
def _daemon(box, env, *flags):
    with closing(Cli(box, env=env)) as cli:
        daemon = cli.daemon(*CLUSTER, *flags, wait=False)
        eventually(lambda: daemon.metric("entries", reason="allocation_live"), "its first pass", timeout=_PATIENCE)
        yield daemon
        daemon.stop()  # Frees the lock for the next one.


def _spread(seconds):
    percentile = statistics.quantiles(seconds, n=100, method="inclusive")[-1]
    return {"median": statistics.median(seconds), "percentile": percentile, "slowest": max(seconds)}


def _bare_loop(env):
    nomad, consul = Api(env["NOMAD_ADDR"], env["NOMAD_TOKEN"]), Api(env["CONSUL_HTTP_ADDR"], env["CONSUL_HTTP_TOKEN"])

    def remove(allocation):
        assert nomad.get(f"/v1/allocation/{allocation.id}")["ClientStatus"] == "complete"
        consul.put("/v1/catalog/deregister", {"Node": allocation.node.name, "ServiceID": allocation.entry})

    return remove


class _Runs:
    def __init__(self, box, hosts, to_end, finished):
        self._box, self._hosts, self._env = box, hosts, fleet_env(box)
        self._to_end, self._unannounced = iter(to_end), finished[:10]

    def _end(self, allocations, remove=None):
        """Returns how long each one's entry outlived it. Without `remove`, a daemon must remove them."""

        def one(allocation):
            self._hosts.complete([allocation])
            completed = time.monotonic()
            if remove:
                remove(allocation)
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

    def timed(self):
        with _daemon(self._box, self._env) as daemon:
            self._end(self._next(1))  # Shows that its watches are open.
            started, before = time.monotonic(), processor_seconds(daemon.pid)
            seconds = self._end(self._into_an_audit())
            return SimpleNamespace(
                **_spread(seconds),
                cores=(processor_seconds(daemon.pid) - before) / (time.monotonic() - started),
                megabytes=peak_megabytes(daemon.pid),
            )

    def timed_bare(self):
        return SimpleNamespace(**_spread(self._end(self._next(COUNTED), _bare_loop(self._env))))

    def counted(self):
        before = servers_seconds(self._box)
        with Relay(self._env) as relay, _daemon(self._box, relay.env, *NO_TIMER) as daemon:
            first_pass = self._first_pass(relay, before)
            settle(daemon, seconds=1)
            relay.reset()
            self._end(self._next(COUNTED))
            settle(daemon, seconds=1)  # A removal is a change too, and may cause more reads.
            return SimpleNamespace(**first_pass, **_each_change(relay))

    def counted_bare(self):
        before = servers_seconds(self._box)
        with Relay(self._env) as relay:
            asyncio.run(bare_reads(relay.env, self._hosts.nodes))
            first_pass = self._first_pass(relay, before)
            relay.reset()
            self._end(self._next(COUNTED), _bare_loop(relay.env))
            return SimpleNamespace(**first_pass, **_each_change(relay))

    def _next(self, count):
        return [next(self._to_end) for _ in range(count)]

    def _first_pass(self, relay, before):
        seconds = {name: used - before[name] for name, used in servers_seconds(self._box).items()}
        return seconds | {"first_requests": relay.requests(), "first_megabytes": relay.bytes_read() / 1e6}


def _each_change(relay):
    return {"requests": relay.requests() / COUNTED, "kilobytes": relay.bytes_read() / COUNTED / 1e3}


def changes(box, hosts, to_end, finished):
    """Completes some of `to_end`. The allocations in `finished` are complete already, and have no entries."""
    runs = _Runs(box, hosts, to_end, finished)
    counted = runs.counted(), runs.counted_bare()
    timed = runs.timed(), runs.timed_bare()

    def row(what, unit, pair, name, baseline_is, under=None):
        ours, bare = getattr(pair[0], name), getattr(pair[1], name) if baseline_is else None
        target = (f"under {under}", ours < under) if under else ()
        return Row(f"Cluster scope: {what}", unit, ours, bare, baseline_is, *target)

    return [
        row("`complete` to gone, median", "s", timed, "median", "bare loop"),
        row("`complete` to gone, 99th percentile", "s", timed, "percentile", "bare loop", 1),
        row("`complete` to gone, slowest", "s", timed, "slowest", "bare loop"),
        row("requests for each change", "", counted, "requests", "bare loop", 20),
        row("read for each change", "kB", counted, "kilobytes", "bare loop", 100),
        row("the daemon's processor time", "cores", timed, "cores", ""),
        row("the daemon's peak memory", "MB", timed, "megabytes", "", MEGABYTES),
        row("first pass, requests", "", counted, "first_requests", "bare reads"),
        row("first pass, read", "MB", counted, "first_megabytes", "bare reads"),
        row("first pass, Nomad's processor time", "s", counted, "nomad", "bare reads"),
        row("first pass, Consul's processor time", "s", counted, "consul", "bare reads"),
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
