"""How much later Nomad starts with the package installed.

The host boots under systemd-nspawn. Its Consul is the only server, so it must elect itself at each boot. Three jobs
run, and each boot follows a power cut, so the hook has six entries to remove. The times are those of systemd's and
Consul's lines in the journal, from systemd's start. Each figure is a median.

Without the package, Nomad waits for nothing. With it, Nomad waits for Consul's election, and then for the clean-up.
"""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.table import Row
from tests.support.booted import disks
from tests.support.booted.container import Container
from tests.support.booted.host import BootedHost

BOOTS = 3
TARGET = 2.0


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        deb = disks.current_package(Path(name))
        with BootedHost(Container(Path(name, "host"))) as host:
            host.run_jobs()
            without = median(_boot(host)[1] for _ in range(BOOTS))
            host.install(deb)
            boots = [_boot(host) for _ in range(BOOTS)]
    ours, leader = median(nomad for _, nomad in boots), median(leader for leader, _ in boots)
    added = median(nomad - max(leader, without) for leader, nomad in boots)
    return [
        Row("From boot until Nomad starts", "s", ours, without, "without the package"),
        Row("From boot until Consul has a leader", "s", leader, None, ""),
        Row("Nomad's wait once Consul has a leader", "s", added, None, "", f"under {TARGET:g} s", added < TARGET),
    ]


def _boot(host: BootedHost) -> tuple[float, float]:
    """The seconds until Consul had a leader, and until Nomad started."""
    host.cut_power()
    host.boot()
    host.wait_until_serving()
    began = int(host.show("init.scope", "ActiveEnterTimestampMonotonic"))
    elected = next(line for line in host.journal("--unit=consul") if "cluster leadership acquired" in line["MESSAGE"])
    nomad = int(host.show("nomad.service", "ExecMainStartTimestampMonotonic"))
    return (int(elected["__MONOTONIC_TIMESTAMP"]) - began) / 1e6, (nomad - began) / 1e6
