"""The shutdown hook, and how soon a node is eligible again.

Removal: 500 allocation entries on a real Consul agent with ACLs. `shutdown --force` runs as a process of its own, and
reads, journals, logs, removes and verifies. The baseline already knows the IDs and only deregisters them, on 8
kept-alive connections; the hook's own start-up is added to it. The two take turns, and each figure is a median.

A full agent: the same with 5,000 entries and the default deadline, once each. The agent loads them from its
configuration, since registering them takes longer than the rest. Polls every 0.25 s note when the catalog has none.

Start-up: the whole of `shutdown --force` on an agent with nothing to remove, against a process that only imports
aiohttp, pydantic and click.

Eligibility: a client with `drain_on_shutdown` is stopped and started beside `run --restore-eligibility`. The figure is
the longest time from the start of its HTTP API with the node `ready` to the node being eligible, polled every 20 ms.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median
from uuid import uuid4

from benchmarks.table import Row
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.binaries import NOMAD_VERSION
from reconciler.sandbox.wait import until
from tests.support.cli import Cli
from tests.support.sandbox.api import Api
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.systemd_agents import NODE_WRITE

ENTRIES = 500
MANY, DEADLINE = 5000, 20
CONNECTIONS = 8
ROUNDS = 5
_USUAL_CACHE = {"acl": {"token_ttl": "30s", "policy_ttl": "30s"}}


def run() -> list[Row]:
    return [*_shutdown(), *_full_agent(), *(_eligibility(version) for version in ("1.6.3", NOMAD_VERSION))]


def _shutdown() -> list[Row]:
    with Sandbox(Layout(nomad=False, consul_config=_USUAL_CACHE)) as box, closing(Cli(box)) as cli:
        api = box.host.consul.api.using(box.consul.reconciler_token)
        argv, environment = cli.argv("shutdown", "--force"), cli.environment()

        def process(*argv: str) -> None:
            subprocess.run(argv, env=environment, capture_output=True, check=True)

        def removal(remove: Callable[[list[str]], None]) -> float:
            ids = [f"_nomad-task-{uuid4()}-server-web-http" for _ in range(ENTRIES)]
            _put_all(api, [("register", f'{{"ID": "{entry}", "Name": "web", "Port": 1}}') for entry in ids])
            until(lambda: box.consul.catalog("host1").keys() >= set(ids), "the catalog to have them all")
            seconds = _timed(lambda: remove(ids))
            assert box.consul.catalog("host1").keys().isdisjoint(ids)
            return seconds

        process(*argv)  # Compiles the byte code.
        imports = (sys.executable, "-c", "import aiohttp, pydantic, click")
        starts = [(_timed(lambda: process(*argv)), _timed(lambda: process(*imports))) for _ in range(3 * ROUNDS)]
        removals = [
            (
                removal(lambda _: process(*argv)),
                removal(lambda ids: _put_all(api, [(f"deregister/{i}", "") for i in ids])),
            )
            for _ in range(ROUNDS)
        ]
    start, bare_start = map(median, zip(*starts, strict=True))
    ours, loop = map(median, zip(*removals, strict=True))
    bare, baseline = loop + start, "bare HTTP loop, plus the hook's start-up"
    return [
        Row(f"`shutdown` of {ENTRIES} entries", "s", ours, bare, baseline, "at most 1.5 times", ours <= 1.5 * bare),
        Row(
            "Start-up of `shutdown`",
            "s",
            start,
            bare_start,
            "importing aiohttp, pydantic and click",
            "at most 1.6 times",
            start <= 1.6 * bare_start,
        ),
    ]


def _full_agent() -> list[Row]:
    with Sandbox(Layout(nomad=False, consul_config=_USUAL_CACHE)) as box, closing(Cli(box)) as cli:
        agent, token = box.host.consul, box.consul.reconciler_token
        ids = [f"_nomad-task-{uuid4()}-server-web-http" for _ in range(MANY)]
        agent.config["services"] = [{"id": entry, "name": "web", "port": 1, "token": token} for entry in ids]

        def listed() -> bool:
            return "web" in agent.api.get("/v1/catalog/services")

        def removal(remove: Callable[[], object]) -> tuple[float, float, int]:
            agent.restart()
            until(lambda: box.consul.catalog("host1").keys() >= set(ids), "the catalog", timeout=300, interval=1)
            with ThreadPoolExecutor(1) as pool:
                out = pool.submit(_timed, lambda: until(lambda: not listed(), "none", timeout=300, interval=0.25))
                seconds = _timed(remove)
            return seconds, out.result(), len(set(ids) & (agent.services().keys() | box.consul.catalog("host1").keys()))

        cli("shutdown", "--help")  # Compiles the byte code.
        ours, ours_out, left = removal(lambda: cli("shutdown", "--force"))
        bare, bare_out, _ = removal(lambda: _put_all(agent.api.using(token), [(f"deregister/{i}", "") for i in ids]))
    what, loop = f"`shutdown` of {MANY:,} entries", "bare HTTP loop"
    return [
        Row(what, "s", ours, bare, loop, f"within {DEADLINE} s, with none left", ours < DEADLINE and not left),
        Row(f"{what}: until the catalog has none", "s", ours_out, bare_out, loop),
        Row(f"{what}: left on the agent or in the catalog", "", left, 0, loop),
    ]


def _eligibility(version: str) -> Row:
    client = {"leave_on_terminate": True, "client": {"drain_on_shutdown": {"deadline": "1s"}}}
    with Sandbox(Layout(nomad_version=version, client_config=client)) as box, closing(Cli(box)) as cli:
        nomad = box.host.nomad
        daemon = cli.daemon("--restore-eligibility", env={"NOMAD_TOKEN": box.nomad.create_token(NODE_WRITE).secret})

        def node_has(field: str, value: str) -> None:
            until(lambda: nomad.node()[field] == value, value, interval=0.02, tolerate=(ApiError,))

        lags = []
        for restored in range(3):
            until(lambda n=restored: daemon.log.count("following this node") > n, "the daemon to see the node")
            nomad.stop()
            nomad.start(wait=False)
            node_has("Status", "ready")
            lags.append(_timed(lambda: node_has("SchedulingEligibility", "eligible")))
    return Row(f"From ready to eligible, Nomad {version}", "s", max(lags), None, "", "at most 2 s", max(lags) <= 2)


def _put_all(api: Api, requests: list[tuple[str, str]]) -> None:
    def work(share: list[tuple[str, str]]) -> None:
        with closing(api.connection()) as connection:
            for path, body in share:
                connection.request("PUT", f"/v1/agent/service/{path}", body.encode(), {"X-Consul-Token": api.token})
                response = connection.getresponse()
                assert (response.status, response.read()) == (200, b"")

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(work, [requests[n::CONNECTIONS] for n in range(CONNECTIONS)]))


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
