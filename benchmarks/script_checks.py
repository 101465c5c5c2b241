"""200 script checks every 10 s: how late does a run start?

The daemon and, as the baseline, a real Consul agent with script checks enabled each run 200 shell scripts 4 times, one
after the other. Ten of the scripts hang until their timeout of 5 s. Every script first appends the time to a file of
its own. A run is late by how far it starts behind its check's best beat: the grid of 10 s steps that its earliest run
lies on. Consul waits a whole interval after each run ends, so only its scripts that do not hang are counted. The
daemon's scripts belong to a job with the `command` driver.
"""

import time
from contextlib import closing
from pathlib import Path

from benchmarks.table import Row
from tests.jobs.declared.declared_host import DeclaredHost, script, service
from tests.support.cli import Cli
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.wait import eventually

CHECKS, HUNG, INTERVAL, RUNS = 200, 10, 10, 4


def _shell(folder: Path, number: int) -> str:
    return f"date +%s.%N >> {folder}/{number}" + ("; sleep 60" if number < HUNG else "")


def _latest(folder: Path, numbers: range) -> float:
    def times(number: int) -> list[float]:
        return [float(line) for line in (folder / str(number)).read_text().split()][:RUNS]

    time.sleep(INTERVAL * (RUNS - 1))  # Polling would add to the load.
    eventually(lambda: all(len(times(number)) == RUNS for number in numbers), "every run", interval=1)
    offsets = [[at - run * INTERVAL for run, at in enumerate(times(number))] for number in numbers]
    return max(max(each) - min(each) for each in offsets)


def run() -> list[Row]:
    with Sandbox(Layout(nomad=False, consul_config={"enable_script_checks": True})) as box, closing(Cli(box)) as cli:
        ours, consuls = box.folder / "ours", box.folder / "consuls"
        ours.mkdir()
        consuls.mkdir()
        declared_host = DeclaredHost(box, cli, ours)
        checks = [script(f"c{n}", _shell(ours, n), interval=f"{INTERVAL}s", timeout="5s") for n in range(CHECKS)]
        for group in range(10):
            services = [service(f"s{n}", checks[n]) for n in range(group, CHECKS, 10)]
            declared_host.declare(f"job{group}", declared_host.task(f"task{group}", *services))
        with declared_host.daemon():
            late = _latest(ours, range(CHECKS))
            passing = list(declared_host.statuses().values()).count("passing")
            assert passing == CHECKS - HUNG, f"{passing} checks pass"

        timing = {"Interval": f"{INTERVAL}s", "Timeout": "5s"}
        theirs = [{"Name": f"c{n}", "Args": ["/bin/sh", "-c", _shell(consuls, n)], **timing} for n in range(CHECKS)]
        declared_host.api.put("/v1/agent/service/register", {"Name": "baseline", "Checks": theirs})
        baseline = _latest(consuls, range(HUNG, CHECKS))
    what = f"Latest start among {CHECKS} script checks every {INTERVAL} s"
    return [Row(what, "s", late, baseline, "Consul's own script checks", "at most 1 s", late <= 1)]
