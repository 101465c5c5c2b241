"""What an idle daemon in node scope costs the leaders of Nomad and Consul, among 200 nodes and among 10,000.

One real host runs five allocations and the daemon; the other nodes are simulated, and nothing changes. One daemon's
load is lost in a server's own noise, so a relay repeats each of its connections many times, blocking queries and
streams included. The server's processor time without a daemon is subtracted, and the rest divided by the copies.

Two costs are measured apart. A short `--interval` gives that of a pass. A long one gives that of each second between
passes: the probes for a new leader, and the open watches. A blocking query is renewed too rarely to be seen, so each
renewal is charged as an average request of a pass.

Among more nodes, Nomad's server takes longer for any request, even for the name of its leader. So the growth of a pass
is judged against that of this request, which is timed before and after the passes.

A fleet's load at default settings is extrapolated from these: interpolated between the two sizes, with a pass every 30
seconds, times the hosts. A daemon probes less often the more hosts gossip has. Simulated hosts are not in gossip, so
the cost between passes is divided by the period that a real fleet would give.
"""

import time
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass

from benchmarks.measure import (
    NO_TIMER,
    RELEASE,
    background_cores,
    fleet_layout,
    scaled,
    servers_cores,
    servers_seconds,
    settle,
    versions,
)
from benchmarks.relay import Relay
from benchmarks.table import Row
from reconciler.clients.leader import probe_period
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


@dataclass(frozen=True)
class _Use:
    """Of one server, by one daemon: in processor seconds, or in requests."""

    a_pass: float
    between: float  # Each second.
    renewals: float  # Each second.

    def each_second(self, hosts):
        return self.a_pass / INTERVAL + self.between / probe_period(hosts) + self.renewals


@contextmanager
def _daemon(box, source, copies, *flags):
    with Relay(box.environment(), copies) as relay, closing(Cli(box, env=relay.env, source=source)) as cli:
        daemon = cli.daemon(*flags)
        assert daemon.metric("entries", reason="allocation_live") == 10
        yield daemon, relay
        daemon.wait_healthy()


def _end_of_pass(daemon):
    before = passes(daemon)
    eventually(lambda: passes(daemon) > before, "the end of a pass", interval=0.02)


def _bare_request(box, count=3000):
    """Nomad's processor seconds for a request that reads no table."""
    with closing(box.host.nomad.api.connection()) as connection:
        before = servers_seconds(box)["nomad"]
        for _ in range(count):
            connection.request("GET", "/v1/status/leader")
            connection.getresponse().read()
        return (servers_seconds(box)["nomad"] - before) / count


def _per_pass(box, source, background, copies, duration):
    """Processor seconds and requests, by server."""
    with _daemon(box, source, copies, "--interval", "20ms") as (daemon, relay):
        _end_of_pass(daemon)
        relay.reset()
        before = passes(daemon)
        cores, seconds = servers_cores(box, lambda: (time.sleep(duration), _end_of_pass(daemon)))
        requests, count = {name: relay.requests(name) for name in SERVERS}, passes(daemon) - before
    return {n: ((cores[n] - background[n]) * seconds / copies / count, requests[n] / count) for n in SERVERS}


def _between_passes(box, source, background, copies):
    """Cores, requests a second and renewals a second, by server."""
    with _daemon(box, source, copies, *NO_TIMER) as (daemon, relay):

        def without_a_pass():
            before = passes(daemon)
            relay.reset()
            cores, seconds = servers_cores(box, lambda: time.sleep(8))
            found = {
                n: (max(0, cores[n] - background[n]) / copies, relay.requests(n) / seconds, relay.renewals(n))
                for n in SERVERS
            }
            return found if passes(daemon) == before else None

        settle(daemon)
        return eventually(without_a_pass, "a while without a pass")


def _measure(box, source):
    """The processor time and the requests, by server."""
    background = background_cores(box)
    # Enough passes that one run of the server's garbage collector, which grows with its heap, does not decide.
    roughly = _per_pass(box, source, background, 5, duration=2)["nomad"][0]
    bare = _bare_request(box)
    a_pass = _per_pass(box, source, background, max(2, round(0.05 / max(roughly, 0.001))), duration=10)
    found = {"bare request": (bare + _bare_request(box)) / 2}
    # The copies of the first pass arrive together, and must not keep the server busy for long enough to time out.
    copies = max(1, round(1 / max(a_pass["nomad"][0], 1 / 200)))
    between = _between_passes(box, source, background, copies)
    for name in SERVERS:
        (seconds, requests), (cores, per_second, renewals) = a_pass[name], between[name]
        if not per_second:  # All that was seen is noise, which few copies would not drown.
            cores = 0
        found[name, "time"] = _Use(seconds, cores, renewals * seconds / requests)
        found[name, "requests"] = _Use(requests, per_second, renewals)
    return found


def _fleet(hosts, small, large):
    share = max(0, (hosts - SMALL) / (FLEETS[-1] - SMALL))
    ends = zip(astuple(small), astuple(large), strict=True)
    return hosts * _Use(*(low + (high - low) * share for low, high in ends)).each_second(hosts)


def _rows(name, small, large):
    """`small` and `large` each hold this checkout's figures and the release's."""
    title, cpu, requests = f"{name.title()}'s leader", (name, "time"), (name, "requests")
    for nodes, pair in ((SMALL, small), (LARGE, large)):
        among = f"{title}, {nodes:,} nodes"
        yield Row(f"{among}: one pass", "ms", *(found[cpu].a_pass * 1000 for found in pair), RELEASE)
        yield Row(f"{among}: a second between passes", "ms", *(found[cpu].between * 1000 for found in pair), RELEASE)
    yield Row(f"{title}: requests of one pass", "", *(found[requests].a_pass for found in large), RELEASE)
    yield Row(f"{title}: requests a second between passes", "", *(found[requests].between for found in large), RELEASE)
    if name == "nomad":
        ours, bare = large[0][cpu].a_pass / small[0][cpu].a_pass, large[0]["bare request"] / small[0]["bare request"]
        what, flat = f"{title}: growth of one pass from {SMALL} to {LARGE:,} nodes", ours < 1.5 * bare
        yield Row(what, "times", ours, bare, "a request that reads no table", "ratio under 1.5", flat)
    for hosts in FLEETS:
        for key, unit in ((cpu, "cores"), (requests, "requests a second")):
            ours, release = (_fleet(hosts, low[key], high[key]) for low, high in zip(small, large, strict=True))
            target = ("under 1", ours < 1) if (key, hosts) == (("nomad", "time"), FLEETS[-1]) else ()
            yield Row(f"{title}: {hosts:,} idle daemons, extrapolated", unit, ours, release, RELEASE, *target)


def run():
    with Sandbox(fleet_layout()) as box:
        box.run_job(web_job(count=5))
        hosts, sources = SimulatedHosts(box), versions(box)
        hosts.add(SMALL - 1)
        small = [_measure(box, source) for source in sources]
        hosts.add(LARGE - SMALL)
        large = [_measure(box, source) for source in sources]
    return [row for name in SERVERS for row in _rows(name, small, large)]
