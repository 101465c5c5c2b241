"""The daemon in cluster scope, while ten allocations of a large fleet end each second. `fleet` builds that fleet.

The time runs from the return of the client's update to the return of a blocking query that shows the entry gone.
Requests and bytes are counted in another run of the daemon, so the relay delays nothing that is timed. Audits are
kept out of both by a long `--interval`. The cost of an audit is that of the first, which has nothing cached. In a third
run, audits follow each other with a pause of one second; it gives the peak memory. Every pass of the release reads the
whole fleet, so it needs no third run.
"""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice
from types import SimpleNamespace
from urllib.parse import urlencode

from benchmarks.measure import NO_TIMER, RELEASE, paced, peak_megabytes, processor_seconds, settle, versions
from benchmarks.relay import Relay
from benchmarks.table import Row
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, fleet_env
from tests.support.wait import eventually

PER_SECOND = 10
TIMED, COUNTED = 200, 50  # Allocations.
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


class _Runs:
    def __init__(self, box, hosts, to_end):
        self._box, self._hosts, self._to_end, self._env = box, hosts, iter(to_end), fleet_env(box)

    def _end(self, count):
        """Returns how long each one's entry outlived it."""

        def one(allocation):
            self._hosts.complete([allocation])
            completed = time.monotonic()
            _wait_gone(self._box.consul.api, allocation)
            return time.monotonic() - completed

        with ThreadPoolExecutor(count) as pool:
            seconds = list(pool.map(one, paced(islice(self._to_end, count), PER_SECOND)))
        assert len(seconds) == count, "the fleet has too few allocations"
        return seconds

    @contextmanager
    def _daemon(self, source, env, *flags):
        with closing(Cli(self._box, env=env, source=source)) as cli:
            daemon = cli.daemon(*CLUSTER, *flags, wait=False)
            eventually(lambda: daemon.metric("entries", reason="allocation_live"), "an audit", timeout=_PATIENCE)
            yield daemon
            daemon.stop()  # Frees the lock for the next one.

    def timed(self, source, *flags):
        with self._daemon(source, self._env, *flags) as daemon:
            self._end(1)  # Shows that its watches are open.
            started, before = time.monotonic(), processor_seconds(daemon.pid)
            seconds = self._end(TIMED)
            return SimpleNamespace(
                median=statistics.median(seconds),
                percentile=statistics.quantiles(seconds, n=100, method="inclusive")[-1],
                cores=(processor_seconds(daemon.pid) - before) / (time.monotonic() - started),
                megabytes=peak_megabytes(daemon.pid),
            )

    def counted(self, source):
        servers = self._box.nomad.server.pid, self._box.consul.server.pid
        before = list(map(processor_seconds, servers))
        with Relay(self._env) as relay, self._daemon(source, relay.env, *NO_TIMER) as daemon:
            nomad, consul = (processor_seconds(pid) - at for pid, at in zip(servers, before, strict=True))
            found = SimpleNamespace(nomad=nomad, consul=consul)
            found.audit_requests, found.audit_megabytes = relay.requests(), relay.bytes_read() / 1e6
            settle(daemon)
            relay.reset()
            self._end(COUNTED)
            settle(daemon, seconds=1)  # A removal is a change too, and may cause more reads.
            found.requests, found.kilobytes = relay.requests() / COUNTED, relay.bytes_read() / COUNTED / 1e3
        return found


def measure(box, hosts, to_end):
    """Completes some of `to_end`, whose entries are then gone."""
    runs, sources = _Runs(box, hosts, to_end), versions(box)
    timed = [runs.timed(source, *NO_TIMER) for source in sources]
    counted = [runs.counted(source) for source in sources]
    audited = [runs.timed(sources[0], "--interval", "1s"), timed[1]]

    def row(what, unit, pair, name, under=None):
        ours, release = (getattr(found, name) for found in pair)
        target = (f"under {under}", ours < under) if under else ()
        return Row(f"Cluster scope: {what}", unit, ours, release, RELEASE, *target)

    return [
        row("`complete` to gone, median", "s", timed, "median"),
        row("`complete` to gone, 99th percentile", "s", timed, "percentile", 1),
        row("the same during audits", "s", audited, "percentile"),
        row("requests for each change", "", counted, "requests", 20),
        row("read for each change", "kB", counted, "kilobytes", 100),
        row("the daemon's processor time between audits", "cores", timed, "cores"),
        row("peak memory, audits included", "MB", audited, "megabytes", MEGABYTES),
        row("an audit's requests", "", counted, "audit_requests"),
        row("an audit's reads", "MB", counted, "audit_megabytes"),
        row("an audit's processor time on Nomad's leader", "s", counted, "nomad"),
        row("an audit's processor time on Consul's leader", "s", counted, "consul"),
    ]
