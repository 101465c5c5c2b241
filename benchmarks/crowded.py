"""The daemon on a host with 5,000 processes: its idle cost, and the time from the kill of a task to gone.

The job, the measurement and the targets are those of `idle`. The host has containers, so that its process table holds
nothing else, and the daemon is unprivileged. The other processes sleep, and end with the host.

Then the Nomad client is killed, and the daemon's processor time is measured for 30 seconds more. Last, the 25 tasks are
killed at random moments, as in `deaths`. Each has 20 entries, and the time runs until the last has left the catalog.
"""

import subprocess
from contextlib import closing

from benchmarks.idle import idle_rows, percent_of_a_core, start_idle_daemon
from benchmarks.measure import scaled
from benchmarks.table import Row
from benchmarks.task_deaths import at_random_moments, kill_and_time, percentile
from tests.support.cli import Cli
from tests.support.sandbox.cluster import Layout, Sandbox

PROCESSES = 5000
SECONDS_WITHOUT_CLIENT = 30


def _start_sleepers(machine, count):
    script = f"for _ in $(seq {count}); do sleep infinity >/dev/null & done"
    machine.popen(["sh", "-c", script], stdin=subprocess.DEVNULL).wait()
    assert len(machine.pids()) > count, "the host could not start that many processes"


def run():
    count = scaled(PROCESSES)
    among = f"among {count:,} processes"
    with Sandbox(Layout(containers=True, heartbeat="1h")) as box, closing(Cli(box, box.host)) as cli:
        host = box.host
        _start_sleepers(host.machine, count)
        daemon = start_idle_daemon(box, cli)
        rows = idle_rows(f"Idle with 500 entries, {among}", daemon, host)
        tasks = host.tasks()
        host.nomad.kill()
        cpu, agent_cpu = percent_of_a_core([daemon.pid, host.consul.pid], SECONDS_WITHOUT_CLIENT)
        seconds, taken_alive = kill_and_time(box, host, tasks, at_random_moments(tasks))
    assert not taken_alive, f"entries of running tasks were removed: {taken_alive}"
    times, what = list(seconds.values()), f"From the kill to 20 entries gone, {among}"
    return [
        *rows,
        Row(f"With the client down, {among}: share of a core", "%", cpu, agent_cpu, "the Consul agent"),
        Row(f"{what}: median of {len(times)}", "s", percentile(times, 50), None, ""),
        Row(f"{what}: slowest of {len(times)}", "s", max(times), None, ""),
    ]
