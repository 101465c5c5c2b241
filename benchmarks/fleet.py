"""Cluster scope on 2,000 nodes and 50,000 entries, 10,000 of them of finished allocations, and on a tenth of that.

Consul is real, with ACLs; its nodes have no agents and its entries no checks. That many allocations cannot run on one
machine, so Nomad is a stand-in that serves copies of answers recorded from a real one at the start of the run. Each
entry has an allocation of its own. The commands run as processes, from their start to their last line of `--json`.

The bare reads are the requests that a plan needs, over as many connections, with the bodies thrown away. They take
turns with the plan five times, and the figures are the medians. The script uses python-consul2: it reads each node,
looks up each allocation, and deregisters what has finished.
"""

import asyncio
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import requests

from benchmarks.fleet_nomad import PER_NODE, allocation_id, is_finished, node_id, node_name, record, stand_in
from benchmarks.table import Row
from reconciler.clients.http.rate_limits import CONNECTIONS
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, fleet_env, more_passes
from tests.support.observer import Observer
from tests.support.sandbox.cluster import Layout, Sandbox

NODES = 2000
ROUNDS = 5
MEGABYTES = 300
# A child inherits its parent's peak size, so a small process starts the command and reports on it.
_MEASURE = """
import os, sys, time
started = time.monotonic()
_, status, used = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
figures = os.waitstatus_to_exitcode(status), time.monotonic() - started, used.ru_utime + used.ru_stime, used.ru_maxrss
open(sys.argv[1], "w").write(str(list(figures)))
"""


def _register(box, entry, nodes, *, only_finished=False):
    def of_node(node):
        address = f"10.0.{node // 250}.{node % 250}"
        yield {"Node": {"Verb": "set", "Node": {"Node": node_name(node), "Address": address}}}
        for number in range(node * PER_NODE, (node + 1) * PER_NODE):
            name = f"service{number % 499}"
            own = {"ID": f"_nomad-task-{allocation_id(number)}-server-{name}-http", "Service": name, "Address": address}
            if is_finished(number) or not only_finished:
                service = {key: entry[key] for key in ("Tags", "Meta", "Port", "Weights")} | own
                yield {"Service": {"Verb": "set", "Node": node_name(node), "Service": service}}

    def send(at):
        box.consul.api.put("/v1/txn", [operation for node in nodes[at : at + 2] for operation in of_node(node)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, range(0, len(nodes), 2)))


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


async def _bare_reads(env, nodes):
    consul, nomad = env["CONSUL_HTTP_ADDR"], env["NOMAD_ADDR"]
    started = time.monotonic()
    async with aiohttp.ClientSession(
        headers={"X-Consul-Token": env["CONSUL_HTTP_TOKEN"], "Accept-Encoding": "identity"}, raise_for_status=True
    ) as session:

        async def get(url, **query):
            async with session.get(url, params=query) as response:
                await response.read()
                return response.headers.get("X-Nomad-NextToken")

        async def pages(url, **query):
            following = ""
            while following is not None:
                following = await get(url, per_page=1000, next_token=following, **query)

        async def each(urls):
            async def work():
                for url in urls:
                    await get(url)

            await asyncio.gather(*(work() for _ in range(CONNECTIONS)))

        await get(f"{consul}/v1/catalog/nodes?consistent")
        await each(f"{consul}/v1/catalog/node-services/{node_name(node)}?consistent" for node in range(nodes))
        await get(f"{consul}/v1/health/state/critical?consistent")
        await pages(f"{nomad}/v1/nodes")
        await each(f"{nomad}/v1/node/{node_id(node)}" for node in range(nodes))
        await pages(f"{nomad}/v1/allocations", task_states="false")
        await pages(
            f"{nomad}/v1/allocations",
            task_states="true",
            filter='ClientStatus == "complete" or ClientStatus == "failed"',
        )
    return time.monotonic() - started


def _script(box, nomad, nodes):
    catalog, session, removed = Observer(box.consul.server).client.catalog, requests.Session(), 0
    session.trust_env = False
    started = time.monotonic()
    for name in map(node_name, range(nodes)):
        for entry_id in catalog.node(name)[1]["Services"]:
            allocation = session.get(f"{nomad}/v1/allocation/{entry_id.removeprefix('_nomad-task-')[:36]}").json()
            if allocation["ClientStatus"] in {"complete", "failed"}:
                removed += catalog.deregister(name, service_id=entry_id)
    assert removed == nodes * PER_NODE // 5
    return time.monotonic() - started


def _daemon_megabytes(box, cli, nomad, entry):
    """It holds its last report while it reads everything again."""
    with cli.daemon(*CLUSTER, "--dry-run", "--interval", "1s") as daemon:
        _register(box, entry, range(2), only_finished=True)
        nomad.get("/v1/change")
        more_passes(daemon, 2)
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1]) * 1024 / 1e6


def _measure(box, recorded, nodes):
    entry, stale, found = recorded["entry"], nodes * PER_NODE // 5, SimpleNamespace()
    _register(box, entry, range(nodes))
    with (
        stand_in(recorded, nodes, box.ports.one()) as nomad,
        closing(Cli(box, env=fleet_env(box) | {"NOMAD_ADDR": nomad.url})) as cli,
    ):
        asyncio.run(_bare_reads(cli.env, nodes))  # The stand-in renders its answers.
        rounds = [(asyncio.run(_bare_reads(cli.env, nodes)), _command(cli, "plan", stale=stale)) for _ in range(ROUNDS)]
        found.reads = sorted(reads for reads, _ in rounds)[ROUNDS // 2]
        found.plan = sorted((plan for _, plan in rounds), key=lambda plan: plan.seconds)[ROUNDS // 2]
        if nodes == NODES:
            found.script = _script(box, nomad.url, nodes)
            _register(box, entry, range(nodes), only_finished=True)
        found.sync = _command(cli, "sync", stale=stale)
        assert len(box.consul.catalog(node_name(nodes - 1))) == PER_NODE * 4 // 5
        if nodes == NODES:
            _register(box, entry, range(nodes), only_finished=True)
            found.daemon = _daemon_megabytes(box, cli, nomad, entry)
    return found


def run():
    with Sandbox(Layout(nomad_acls=False)) as box:
        recorded = record(box)
        for agent in (box.host.nomad, box.nomad.server):
            agent.kill()
        small = _measure(box, recorded, NODES // 10)
        full = _measure(box, recorded, NODES)

    def ratio(what, unit, ours, baseline, baseline_is, most):
        return Row(what, unit, ours, baseline, baseline_is, f"ratio at most {most}", ours <= most * baseline)

    rows = [
        ratio("Fleet: `plan`", "s", full.plan.seconds, full.reads, "bare reads", 3),
        ratio("Fleet: `sync`", "s", full.sync.seconds, full.script, "serial script", 0.1),
    ]
    for name in ("plan", "sync"):
        ours, tenth = getattr(full, name), getattr(small, name)
        rows += [
            ratio(f"Fleet: growth of `{name}`, time", "s", ours.seconds, tenth.seconds, "5,000 entries", 12),
            ratio(
                f"Fleet: growth of `{name}`, processor time", "s", ours.processor, tenth.processor, "5,000 entries", 12
            ),
            ratio(f"Fleet: growth of `{name}`, memory", "MB", ours.megabytes, tenth.megabytes, "5,000 entries", 12),
        ]
    peaks = {"plan": full.plan.megabytes, "sync": full.sync.megabytes, "run": full.daemon}
    return rows + [
        Row(f"Fleet: peak memory of `{name}`", "MB", peak, None, "", f"under {MEGABYTES}", peak < MEGABYTES)
        for name, peak in peaks.items()
    ]
