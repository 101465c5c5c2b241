"""What an idle daemon in node scope costs the leaders of Nomad and Consul, among 200 nodes and among 10,000.

One real host runs five allocations and the daemon; the other nodes are simulated, and nothing changes. One daemon's
load is lost in a server's own noise, so a relay repeats each of its connections many times, blocking queries and
streams included. The server's processor time without a daemon is subtracted, and the rest divided by the copies.

Two costs are measured apart. A short `--interval` gives that of a pass. A long one gives that of each second between
passes: the probes for a new leader, and the open watches. A blocking query is renewed too rarely to be seen, so each
renewal is charged as an average request of a pass.

Among more nodes, Nomad's server takes longer for any request, even for the name of its leader. So the growth of a pass
is judged against that of this request, which is timed before and after the passes. Both times of a pass are under
a millisecond, so their ratio is the least steady figure. That bare request is also the baseline of a pass, and the
server with no daemon is the baseline of the other processor times.

A fleet's load at default settings is extrapolated from these: interpolated between the two sizes, with a pass every 30
seconds, times the hosts. A daemon probes less often the more hosts gossip has. Simulated hosts are not in gossip, so
the cost between passes is divided by the period that a real fleet would give.
"""

import time
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass

from benchmarks.measure import (
    NO_TIMER,
    background_cores,
    fleet_layout,
    scaled,
    servers_cores,
    servers_seconds,
    settle,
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
_BARE = "a request that reads no table"


@dataclass(frozen=True)
class _Use:
    """Of one server, by one daemon: in processor seconds, or in requests."""

    a_pass: float
    between: float  # Each second.
    renewals: float  # Each second.

    def each_second(self, hosts):
        return self.a_pass / INTERVAL + self.between / probe_period(hosts) + self.renewals


@contextmanager
def _daemon(box, copies, *flags):
    with Relay(box.environment(), copies) as relay, closing(Cli(box, env=relay.env)) as cli:
        daemon = cli.daemon(*flags)
        assert daemon.metric("entries", reason="allocation_live") == 10
        yield daemon, relay
        daemon.wait_healthy()


def _end_of_pass(daemon):
    before = passes(daemon)
    eventually(lambda: passes(daemon) > before, "the end of a pass", interval=0.02)


def _bare_request(box, name, count=3000):
    """A server's processor seconds for a request that reads no table."""
    with closing(getattr(box.host, name).api.connection()) as connection:
        before = servers_seconds(box)[name]
        for _ in range(count):
            connection.request("GET", "/v1/status/leader")
            connection.getresponse().read()
        return (servers_seconds(box)[name] - before) / count


def _per_pass(box, background, copies, duration):
    """Processor seconds and requests, by server."""
    with _daemon(box, copies, "--interval", "20ms") as (daemon, relay):
        _end_of_pass(daemon)
        relay.reset()
        before = passes(daemon)
        cores, seconds = servers_cores(box, lambda: (time.sleep(duration), _end_of_pass(daemon)))
        requests, count = {name: relay.requests(name) for name in SERVERS}, passes(daemon) - before
    return {n: ((cores[n] - background[n]) * seconds / copies / count, requests[n] / count) for n in SERVERS}


def _between_passes(box, background, copies):
    """Cores, requests a second and renewals a second, by server."""
    with _daemon(box, copies, *NO_TIMER) as (daemon, relay):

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


def _measure(box):
    """The processor time and the requests, by server."""
    background = background_cores(box)
    # Enough passes that one run of the server's garbage collector, which grows with its heap, does not decide.
    roughly = _per_pass(box, background, 5, duration=2)["nomad"][0]
    bare = {name: _bare_request(box, name) for name in SERVERS}
    a_pass = _per_pass(box, background, max(2, round(0.05 / max(roughly, 0.001))), duration=10)
    found = {(name, "bare request"): (bare[name] + _bare_request(box, name)) / 2 for name in SERVERS}
    # The copies of the first pass arrive together, and must not keep the server busy for long enough to time out.
    copies = max(1, round(1 / max(a_pass["nomad"][0], 1 / 200)))
    between = _between_passes(box, background, copies)
    for name in SERVERS:
        (seconds, requests), (cores, per_second, renewals) = a_pass[name], between[name]
        found[name, "alone"] = background[name]
        found[name, "time"] = _Use(seconds, cores, renewals * seconds / requests)
        found[name, "requests"] = _Use(requests, per_second, renewals)
    return found


def _interpolated(hosts, small, large):
    share = max(0, (hosts - SMALL) / (FLEETS[-1] - SMALL))
    return small + (large - small) * share


def _fleet(hosts, small, large):
    ends = zip(astuple(small), astuple(large), strict=True)
    return hosts * _Use(*(_interpolated(hosts, low, high) for low, high in ends)).each_second(hosts)


def _rows(name, small, large):
    title = f"{name.title()}'s leader"
    cpu, requests, bare, alone = ((name, what) for what in ("time", "requests", "bare request", "alone"))
    for nodes, found in ((SMALL, small), (LARGE, large)):
        among, use = f"{title}, {nodes:,} nodes", found[cpu]
        yield Row(f"{among}: one pass", "ms", use.a_pass * 1000, found[bare] * 1000, _BARE)
        yield Row(f"{among}: a second between passes", "ms", use.between * 1000, found[alone] * 1000, "no daemon")
    yield Row(f"{title}: requests of one pass", "", large[requests].a_pass, None, "")
    yield Row(f"{title}: requests a second between passes", "", large[requests].between, None, "")
    if name == "nomad":
        ours, of_bare = large[cpu].a_pass / small[cpu].a_pass, large[bare] / small[bare]
        what = f"{title}: growth of one pass from {SMALL} to {LARGE:,} nodes"
        yield Row(what, "times", ours, of_bare, _BARE, "ratio under 1.5", ours < 1.5 * of_bare)
    for hosts in FLEETS:
        what, cores = f"{title}: {hosts:,} idle daemons, extrapolated", _fleet(hosts, small[cpu], large[cpu])
        target = ("under 1", cores < 1) if (name, hosts) == ("nomad", FLEETS[-1]) else ()
        yield Row(what, "cores", cores, _interpolated(hosts, small[alone], large[alone]), "no daemon", *target)
        yield Row(what, "requests a second", _fleet(hosts, small[requests], large[requests]), None, "")


def run():
    with Sandbox(fleet_layout()) as box:
        box.run_job(web_job(count=5))
        hosts = SimulatedHosts(box)
        hosts.add(SMALL - 1)
        small = _measure(box)
        hosts.add(LARGE - SMALL)
        large = _measure(box)
    return [row for name in SERVERS for row in _rows(name, small, large)]
