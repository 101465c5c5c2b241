"""What several benchmarks share: the size of a fleet, and a process's use of the host."""

import os
import re
import time
from pathlib import Path

from tests.support.cluster_scope import passes
from tests.support.sandbox.cluster import Layout

NO_TIMER = ("--interval", "1h")


def scaled(count):
    """`BENCH_SCALE=0.1` makes the fleets a tenth of their size, for a quick look."""
    return round(count * float(os.environ.get("BENCH_SCALE", "1")))


def fleet_layout(**options):
    """Tokens are cached as in production, and one address may hold the connections of many hosts."""
    limits = dict.fromkeys(("http_max_conns_per_client", "rpc_max_conns_per_client"), 10_000)
    shared = {"acl": {"token_ttl": "30s", "policy_ttl": "30s"}, "limits": limits}
    configs = dict.fromkeys(("consul_config", "client_config", "server_config"), shared)
    return Layout(heartbeat="1h", separate_consul_server=True, **configs, **options)


def processor_seconds(pid):
    """From the process's own clock, numbered as clock_getcpuclockid(3) does. /proc counts only in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def servers_seconds(box):
    return {"nomad": processor_seconds(box.nomad.server.pid), "consul": processor_seconds(box.consul.server.pid)}


def servers_cores(box, wait):
    """The cores that each server uses while `wait()` runs, and how long it ran."""
    started, before = time.monotonic(), servers_seconds(box)
    wait()
    seconds = time.monotonic() - started
    return {name: (used - before[name]) / seconds for name, used in servers_seconds(box).items()}, seconds


def background_cores(box):
    """What the servers use by themselves. The quietest of three seconds, so that too much is never subtracted."""
    samples = [servers_cores(box, lambda: time.sleep(1))[0] for _ in range(3)]
    return {name: min(sample[name] for sample in samples) for name in samples[0]}


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def settle(*daemons, seconds=2):
    """Waits until none of them has ended a pass for this long."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        before = [passes(daemon) for daemon in daemons]
        time.sleep(seconds)
        if [passes(daemon) for daemon in daemons] == before:
            return
    raise AssertionError("a daemon keeps making passes although nothing changes")


def paced(items, per_second):
    started = time.monotonic()
    for number, item in enumerate(items):
        time.sleep(max(0, started + number / per_second - time.monotonic()))
        yield item
