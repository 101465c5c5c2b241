"""The status page with 50,000 entries, beside the same page with 50.

One real Consul and one daemon in cluster scope, in a dry run, so that every entry is stale and has a row: the worst
case. The page is timed in headless Chromium, from the start of the navigation until its table is drawn; the filter as
one request for a word that one entry has. Each figure is the median of 7, taken while the daemon is between passes.

Then a daemon in node scope has its page open while each agent is stopped by SIGSTOP, and while it is killed. A figure
is the longest of 3 times until the page turns red. The baseline is /health, which waits for a pass to fail, taken once.

Last, a live service enters maintenance mode, and its script check, which runs each second, fails. A figure is the
longest of 3 times until the headline says so or is green again. The baseline is a poll of Consul's catalog.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import closing

from benchmarks.table import Row
from tests.support.browser import Browser
from tests.support.catalog import fill, status
from tests.support.cli import Cli, Daemon
from tests.support.cluster_scope import CLUSTER, finished_allocation
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually
from tests.traffic.reports import NO_DEPLOYMENT, check

FEW, MANY = 50, 50_000
WARNING = 5.0


def _milliseconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def _measure(box: Sandbox, browser: Browser, finished: str, count: int) -> tuple[float, float]:
    fill(box, finished, count)
    with closing(Cli(box)) as cli:
        daemon = cli.daemon(*CLUSTER, "--dry-run", "--interval", "1h")
        assert status(daemon)["counts"]["stale"] == count
        return _milliseconds(lambda: browser.open(daemon.url)), _milliseconds(lambda: status(daemon, filter="number7-"))


def _until(probe: Callable[[], object], since: float) -> float:
    eventually(probe, timeout=180, interval=0.05)
    return time.monotonic() - since


def _outage(box: Sandbox, browser: Browser, daemon: Daemon, name: str, hangs: bool) -> Row:
    agent, page, health = box.host.consul if name == "Consul" else box.host.nomad, [], None
    for _ in range(3):
        eventually(lambda: browser.texts("#summary.good"), timeout=180, interval=0.05)  # So just after a refresh.
        started = time.monotonic()
        (agent.pause if hangs else agent.kill)()
        page.append(_until(lambda: browser.texts("#summary.bad"), started))
        health = health or _until(lambda: daemon.health()[0] == 503, started)
        (agent.resume if hangs else agent.start)()
    what = f"Status page warns when {name} {'hangs' if hangs else 'is killed'}"
    return Row(what, "s", max(page), health, "/health", f"under {WARNING:g} s", max(page) < WARNING)


def outage_rows() -> list[Row]:
    # Nomad's client is its only server, so that no other address takes over.
    with (
        Sandbox(Layout(combined=True, heartbeat="10m")) as box,
        closing(Browser(box)) as browser,
        closing(Cli(box)) as cli,
    ):
        browser.open((daemon := cli.daemon()).url)
        return [_outage(box, browser, daemon, name, hangs) for name in ("Consul", "Nomad") for hangs in (True, False)]


def change_rows() -> list[Row]:
    with Sandbox() as box, closing(Browser(box)) as browser, closing(Cli(box)) as cli:
        broken = cli.folder / "broken"
        web = service(
            "web", Checks=[check("file", "script", Command="/bin/sh", Args=["-c", f"! cat {broken} || exit 2"])]
        )
        [allocation] = box.run_job(job("web", group(tasks=[task(services=[web])], Update=NO_DEPLOYMENT)))
        [entry] = box.entries(allocation)

        def is_offered() -> bool:
            return bool(box.consul.api.get("/v1/health/service/web", passing=True))

        def shown(change: Callable[[bool], object], bad: bool) -> tuple[float, float]:
            started = time.monotonic()
            change(bad)
            in_catalog = _until(lambda: is_offered() != bad, started)
            return _until(lambda: browser.texts("#summary.warn" if bad else "#summary.good"), started), in_catalog

        eventually(is_offered)
        browser.open(cli.daemon().url)
        changes: dict[str, Callable[[bool], object]] = {
            "maintenance mode": lambda on: box.host.consul.api.put(f"/v1/agent/service/maintenance/{entry}", enable=on),
            "a failing check": lambda on: broken.touch() if on else broken.unlink(),
        }
        rows = []
        for name, change in changes.items():
            page, catalog = map(max, zip(*(shown(change, bad) for bad in (True, False) * 3), strict=True))
            what = f"Status page shows {name}, and its end"
            rows.append(Row(what, "s", page, catalog, "the catalog", f"under {WARNING:g} s", page < WARNING))
        return rows


def run() -> list[Row]:
    return [*_size_rows(), *outage_rows(), *change_rows()]


def _size_rows() -> list[Row]:
    with Sandbox() as box, closing(Browser(box)) as browser:
        finished = finished_allocation(box)
        few, many = (_measure(box, browser, finished, count) for count in (FEW, MANY))
    return [
        Row(
            f"Status page with {MANY:,} stale entries: {what}",
            "ms",
            ours,
            base,
            f"{FEW} entries",
            "under 1 s",
            ours < 1000,
        )
        for what, ours, base in zip(("first drawn", "one filter"), many, few, strict=True)
    ]
