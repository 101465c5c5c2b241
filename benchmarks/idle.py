"""Memory and processor time of the daemon while nothing changes, beside the Consul agent that it watches.

One real host runs 25 allocations with 20 services each. After its first passes the daemon, with default settings, is
measured for 90 seconds, which take in three passes on its timer. Memory is the peak resident size of its whole life.
"""

import os
import re
import time
from contextlib import closing
from pathlib import Path

from benchmarks.table import Row
from reconciler.sandbox.jobs import service
from tests.support.cli import Cli
from tests.support.sandbox.cluster import Sandbox
from tests.support.sandbox.jobs import group, job, task
from tests.support.wait import eventually

SECONDS = 90


def _processor_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def run():
    services = [service(f"web-{n}", Tags=["${NOMAD_ALLOC_INDEX}", "v1"], Meta={"team": "a"}) for n in range(20)]
    with Sandbox() as box, closing(Cli(box)) as cli:
        box.run_job(job("many", group(tasks=[task(services=services, command=["/bin/sleep", "600"])], count=25)))
        daemon = cli.daemon()
        eventually(lambda: daemon.metric("entries", reason="allocation_live") == 500, "500 live entries")
        eventually(lambda: daemon.metric("pass_duration_seconds_count") > 1, "the pass that its watches cause")
        pids = daemon.pid, box.host.consul.pid
        before = [_processor_seconds(pid) for pid in pids]
        time.sleep(SECONDS)
        cpu, agent_cpu = (100 * (_processor_seconds(pid) - at) / SECONDS for pid, at in zip(pids, before, strict=True))
        memory, agent_memory = map(_peak_megabytes, pids)
    return [
        Row("Idle with 500 entries: memory", "MB", memory, agent_memory, "the Consul agent", "80 MB", memory < 80),
        Row("Idle with 500 entries: share of a core", "%", cpu, agent_cpu, "the Consul agent", "1%", cpu < 1),
    ]
