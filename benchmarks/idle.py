"""Memory and processor time of the daemon while nothing changes, beside the Consul agent that it watches.

One real host runs 25 allocations with 20 services each. Once they are healthy, and after its first passes, the daemon
is measured at default settings for 90 seconds, which take in three passes on its timer. Memory is the peak resident
size of its whole life.
"""

import time
from contextlib import closing

from benchmarks.measure import peak_megabytes, processor_seconds, settle
from benchmarks.table import Row
from tests.support.cli import Cli
from tests.support.sandbox.cluster import Sandbox
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually

SECONDS = 90


def start_idle_daemon(box, cli):
    services = [service(f"web-{n}", Tags=["${NOMAD_ALLOC_INDEX}", "v1"], Meta={"team": "a"}) for n in range(20)]
    box.run_job(job("many", group(tasks=[task(services=services)], count=25)))
    daemon = cli.daemon()
    eventually(lambda: daemon.metric("entries", reason="allocation_live") == 500, "500 live entries")
    # Nomad marks them healthy after 10 seconds, which is a change.
    eventually(lambda: all(a["DeploymentStatus"] for a in box.nomad.api.get("/v1/allocations")), "their health")
    settle(daemon)
    return daemon


def percent_of_a_core(pids, seconds):
    before = [processor_seconds(pid) for pid in pids]
    time.sleep(seconds)
    return [100 * (processor_seconds(pid) - at) / seconds for pid, at in zip(pids, before, strict=True)]


def idle_rows(what, daemon, host):
    pids = daemon.pid, host.consul.pid
    cpu, agent_cpu = percent_of_a_core(pids, SECONDS)
    memory, agent_memory = map(peak_megabytes, pids)
    return [
        Row(f"{what}: memory", "MB", memory, agent_memory, "the Consul agent", "80 MB", memory < 80),
        Row(f"{what}: share of a core", "%", cpu, agent_cpu, "the Consul agent", "1%", cpu < 1),
    ]


def run():
    with Sandbox() as box, closing(Cli(box)) as cli:
        return idle_rows("Idle with 500 entries", start_idle_daemon(box, cli), box.host)
