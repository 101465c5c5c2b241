"""The status page with 50,000 entries, beside the same page with 50.

One real Consul and one daemon in cluster scope, in a dry run, so that every entry is stale and has a row: the worst
case. The page is timed in headless Chromium, from the start of the navigation until its table is drawn; the filter as
one request for a word that one entry has. Each figure is the median of 7, taken while the daemon is between passes.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import closing

from benchmarks.table import Row
from tests.support.browser import Browser
from tests.support.catalog import fill, status
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, finished_allocation
from tests.support.sandbox.cluster import Sandbox

FEW, MANY = 50, 50_000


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


def run() -> list[Row]:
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
