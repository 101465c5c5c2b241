"""Cluster scope on 2,000 nodes with 50,000 allocations, each with one entry, and on a tenth of that. Needs about 3 GB.

Consul's and Nomad's servers are real, with ACLs. The hosts are simulated: they have no agents, and their entries no
checks. The daemon is measured first (see fleet_daemon.py). Then a fifth of the allocations have finished, and `plan`
and `sync` run as processes, from their start to their last line of `--json`.

The bare reads are the requests that a plan needs, over as many connections, with the bodies thrown away. They take
turns with the plan three times. The script uses python-consul2: it reads each node, looks up each allocation, and
deregisters what has finished. It works on one node at a time, so it is timed on a tenth of them and multiplied by ten.
"""

import asyncio
import json
import random
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import requests

from benchmarks import fleet_daemon
from benchmarks.bare_reads import bare_reads
from benchmarks.fleet_daemon import MEGABYTES
from benchmarks.measure import fleet_layout, scaled
from benchmarks.table import Row
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, fleet_env
from tests.support.observer import Observer
from tests.support.sandbox.cluster import Sandbox
from tests.support.sandbox.simulated import SimulatedHosts

NODES = scaled(2000)
PER_NODE = 25
RUNS = 3
# A child inherits its parent's peak size, so a small process starts the command and reports on it.
_MEASURE = """
import os, sys, time
started = time.monotonic()
_, status, used = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
figures = os.waitstatus_to_exitcode(status), time.monotonic() - started, used.ru_utime + used.ru_stime, used.ru_maxrss
open(sys.argv[1], "w").write(str(list(figures)))
"""


def _command(cli, name, *, stale):
    figures, output = cli.folder / "figures", cli.folder / "output"
    with output.open("w") as out, (cli.folder / "errors").open("w") as errors:
        argv = [sys.executable, "-S", "-c", _MEASURE, figures, *cli.argv(name, *CLUSTER, "--json")]
        subprocess.run(argv, env=cli.environment(), stdout=out, stderr=errors, check=True)
    code, seconds, processor, kilobytes = json.loads(figures.read_text())
    report, (expected_code, outcome) = json.loads(output.read_text()), {"plan": (3, None), "sync": (0, "removed")}[name]
    found = sum((f["verdict"], f["outcome"]) == ("remove", outcome) for f in report["findings"])
    assert (code, found) == (expected_code, stale), (code, found, report["problems"])
    return SimpleNamespace(seconds=seconds, processor=processor, megabytes=kilobytes * 1024 / 1e6)


def _script(box, nodes):
    catalog, session, removed = Observer(box.consul.server).client.catalog, requests.Session(), 0
    session.trust_env = False
    session.headers["X-Nomad-Token"] = box.nomad.reconciler_token
    url, started = f"{box.nomad.server.url}/v1/allocation", time.monotonic()
    for node in nodes:
        for entry_id in catalog.node(node.name)[1]["Services"]:
            allocation = session.get(f"{url}/{entry_id.removeprefix('_nomad-task-')[:36]}").json()
            if allocation["ClientStatus"] in {"complete", "failed"}:
                removed += catalog.deregister(node.name, service_id=entry_id)
    assert removed == len(nodes) * PER_NODE // 5
    return time.monotonic() - started


def _grow(hosts, count):
    """Returns the allocations that are to finish: a fifth of each new node's, in no order."""
    nodes = hosts.add(count)
    hosts.run(nodes, PER_NODE * 4 // 5)
    to_end = hosts.run(nodes, PER_NODE // 5)
    return random.sample(to_end, len(to_end))


def _commands(box, hosts, finished):
    hosts.complete(finished)
    hosts.register(finished)
    nodes, found = hosts.nodes, SimpleNamespace(reads=[], plans=[])
    with closing(Cli(box, env=fleet_env(box))) as cli:
        for _ in range(RUNS):
            found.reads.append(asyncio.run(bare_reads(cli.env, nodes)))
            found.plans.append(_command(cli, "plan", stale=len(finished)))
        found.plan = sorted(found.plans, key=lambda plan: plan.seconds)[RUNS // 2]
        found.sync = _command(cli, "sync", stale=len(finished))
    assert len(box.consul.catalog(nodes[-1].name)) == PER_NODE * 4 // 5
    return found


def run():
    with Sandbox(fleet_layout(hosts=0)) as box:
        hosts = SimulatedHosts(box)
        first = _grow(hosts, NODES // 10)
        yield from fleet_daemon.audits(box, hosts)
        small = _commands(box, hosts, first)
        rest = _grow(hosts, NODES - NODES // 10)
        yield from fleet_daemon.changes(box, hosts, rest, first)
        full = _commands(box, hosts, first + rest)
        hosts.register(first)
        script = 10 * _script(box, hosts.nodes[: NODES // 10])

    def ratio(what, unit, ours, baseline, baseline_is, under):
        return Row(f"Fleet: {what}", unit, ours, baseline, baseline_is, f"ratio under {under}", ours < under * baseline)

    for number, (plan, reads) in enumerate(zip(full.plans, full.reads, strict=True), 1):
        yield ratio(f"`plan`, run {number}", "s", plan.seconds, reads, "bare reads", 3)
    yield ratio("`sync`", "s", full.sync.seconds, script, "serial script, extrapolated", 0.1)
    for name in ("plan", "sync"):
        ours, tenth = getattr(full, name), getattr(small, name)
        yield from [
            ratio(f"growth of `{name}`, time", "s", ours.seconds, tenth.seconds, "a tenth", 12),
            ratio(f"growth of `{name}`, processor time", "s", ours.processor, tenth.processor, "a tenth", 12),
            Row(
                f"Fleet: peak memory of `{name}`",
                "MB",
                ours.megabytes,
                tenth.megabytes,
                "a tenth",
                f"under {MEGABYTES}",
                ours.megabytes < MEGABYTES,
            ),
        ]
