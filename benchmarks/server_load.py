"""What an idle daemon in node scope costs the leaders of Nomad and Consul, among 200 nodes and among 10,000.

One real host runs five allocations and the daemon; the other nodes are simulated, and nothing changes. One daemon's
load is lost in a server's own noise, so a relay repeats each of its connections many times, blocking queries and
streams included. The server's processor time without a daemon is subtracted, and the rest divided by the copies.

A pass is measured with a short `--interval`. The cost of each second is measured at default settings, from the end of
one timed pass to the end of the next. For the release, it is that of one pass in 30 seconds, which flatters it. The
load of a whole fleet is extrapolated: the cost of one host, interpolated between the two sizes, times the hosts.
"""

import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

from benchmarks.measure import RELEASE, fleet_layout, processor_seconds, scaled, settle, versions
from benchmarks.relay import Relay
from benchmarks.table import Row
from tests.support.cli import Cli
from tests.support.cluster_scope import passes
from tests.support.sandbox.cluster import Sandbox
from tests.support.sandbox.jobs import web_job
from tests.support.sandbox.simulated import SimulatedHosts
from tests.support.wait import eventually

SMALL, LARGE = 200, scaled(10_000)
FLEETS = 100, 2000, 10_000
SERVERS = "nomad", "consul"
INTERVAL = 30  # The default.
MOST_COPIES = 200


class _Meter:
    def __init__(self, box):
        self._box = box
        self._pids = {"nomad": box.nomad.server.pid, "consul": box.consul.server.pid}

    def _noise(self):
        """The cores that each server uses alone. The quietest of three seconds, so that too much is not subtracted."""
        samples = [self._used(lambda: time.sleep(1)) for _ in range(3)]
        return {name: min(used[name] / seconds for seconds, used in samples) for name in SERVERS}

    def _used(self, wait):
        started, before = time.monotonic(), {name: processor_seconds(pid) for name, pid in self._pids.items()}
        wait()
        return time.monotonic() - started, {n: processor_seconds(pid) - before[n] for n, pid in self._pids.items()}

    @contextmanager
    def _daemon(self, source, copies, *flags):
        noise = self._noise()
        with (
            Relay(self._box.environment(), copies) as relay,
            closing(Cli(self._box, env=relay.env, source=source)) as cli,
        ):
            daemon = cli.daemon(*flags)
            assert daemon.metric("entries", reason="allocation_live") == 10
            yield daemon, relay, noise
            daemon.wait_healthy()

    def _between_passes(self, daemon, relay, noise, copies, *, at_least):
        """One daemon's use over whole passes, starting now."""
        before = passes(daemon)
        relay.reset()

        def wait():
            time.sleep(at_least)
            _end_of_pass(daemon)

        seconds, used = self._used(wait)
        cost = {(name, "requests"): relay.requests(name) for name in SERVERS}
        cost |= {(name, "seconds"): max(0, used[name] - noise[name] * seconds) / copies for name in SERVERS}
        return SimpleNamespace(cost=cost, seconds=seconds, passes=passes(daemon) - before)

    def per_pass(self, source):
        with self._daemon(source, 5, "--interval", "20ms") as (daemon, relay, noise):
            _end_of_pass(daemon)
            found = self._between_passes(daemon, relay, noise, 5, at_least=4)
        return {key: value / found.passes for key, value in found.cost.items()}

    def per_second(self, source, pass_seconds):
        # The copies of a pass arrive together, and must not keep the server busy for long enough to time out.
        copies = max(1, round(1 / max(pass_seconds, 1 / MOST_COPIES)))
        with self._daemon(source, copies) as (daemon, relay, noise):
            settle(daemon, seconds=1)
            # Long enough for a whole interval, even if the daemon shortens its first one.
            found = self._between_passes(daemon, relay, noise, copies, at_least=INTERVAL * 0.8)
        return {key: value / found.seconds for key, value in found.cost.items()}


def _end_of_pass(daemon):
    before = passes(daemon)
    eventually(lambda: passes(daemon) > before, "the end of a pass", timeout=3 * INTERVAL, interval=0.02)


def _measure(box, sources):
    """Each figure is a pair: this checkout's, and the release's."""
    meter = _Meter(box)
    ours, release = map(meter.per_pass, sources)
    spread = {key: value / INTERVAL for key, value in release.items()}
    return SimpleNamespace(
        a_pass=(ours, release), a_second=(meter.per_second(sources[0], ours["nomad", "seconds"]), spread)
    )


def _rows(name, small, large):
    title, time_key, requests_key = f"{name.title()}'s leader", (name, "seconds"), (name, "requests")

    def pair(costs, key, times=1):
        return [cost[key] * times for cost in costs]

    def fleet(hosts, key):
        share = max(0, (hosts - SMALL) / (LARGE - SMALL))
        ends = zip(pair(small.a_second, key), pair(large.a_second, key), strict=True)
        return [hosts * (low + (high - low) * share) for low, high in ends]

    for nodes, found in ((SMALL, small), (LARGE, large)):
        among = f"{title}, {nodes:,} nodes"
        yield Row(f"{among}: one pass", "ms", *pair(found.a_pass, time_key, 1000), RELEASE)
        yield Row(f"{among}: one idle daemon", "ms/s", *pair(found.a_second, time_key, 1000), RELEASE)
    yield Row(f"{name.title()}: requests of one pass", "", *pair(large.a_pass, requests_key), RELEASE)
    yield Row(f"{name.title()}: requests of one idle daemon", "a second", *pair(large.a_second, requests_key), RELEASE)
    if name == "nomad":
        ours, before = large.a_pass[0][time_key] * 1000, small.a_pass[0][time_key] * 1000
        yield Row(
            f"{title}: growth of one pass", "ms", ours, before, f"{SMALL} nodes", "ratio under 1.5", ours < 1.5 * before
        )
    for hosts in FLEETS:
        ours, release = fleet(hosts, time_key)
        target = ("under 1", ours < 1) if (name, hosts) == ("nomad", FLEETS[-1]) else ()
        yield Row(f"{title}: {hosts:,} idle daemons, extrapolated", "cores", ours, release, RELEASE, *target)


def run():
    with Sandbox(fleet_layout()) as box:
        box.run_job(web_job(count=5))
        hosts, sources = SimulatedHosts(box), versions(box)
        hosts.add(SMALL - 1)
        small = _measure(box, sources)
        hosts.add(LARGE - SMALL)
        large = _measure(box, sources)
    return [row for name in SERVERS for row in _rows(name, small, large)]
