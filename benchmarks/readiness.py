"""How long Consul offers a dead service that has no check, after a power cut.

The host boots under systemd-nspawn, with three jobs: `exec`, Docker with mapped ports, and Docker in bridge mode. Each
has a group service with no check. A witness on the host compares what Consul offers with what answers, four times a
second. A figure is the total for the service that fared worst in one boot.

A plain boot is the median of three. It favours Nomad alone: this host's Consul is the only server, and the tasks often
start before it has elected itself. In the other boot, Docker starts 10 seconds after that election.

At some boots, Nomad's server checks its client's identity before it has a leader, and refuses it. The `exec` task then
starts 15 to 30 seconds late, with or without the package. So the figures without readiness checks vary widely.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.table import Row
from tests.support.booted import disks
from tests.support.booted.container import Container
from tests.support.booted.host import BootedHost

BOOTS = 3
DOCKER_LATE = 10
TARGET = 2.0


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        deb = disks.current_package(Path(name))
        with BootedHost(Container(Path(name, "host"))) as host:
            host.run_jobs()
            alone = _measure(host)
            host.install(deb)
            off = _measure(host)
            host.run("consul-reconciler", "setup", "--yes", "--readiness-checks")
            on = _measure(host)
            assert not host.harmed(), "a live service left the catalog"
    rows = []
    for boot, baseline in alone.items():
        what, met = f"A dead service with no check is offered after {boot}", on[boot] < TARGET
        rows += [
            Row(f"{what}: by default", "s", off[boot], baseline, "Nomad alone"),
            Row(f"{what}: readiness checks", "s", on[boot], baseline, "Nomad alone", f"under {TARGET:g} s", met),
        ]
    return rows


def _measure(host: BootedHost) -> dict[str, float]:
    return {"a power cut": median(_plain_boot(host) for _ in range(BOOTS)), "one with Docker late": _docker_late(host)}


def _plain_boot(host: BootedHost) -> float:
    host.cut_power()
    host.boot()
    return _offered_dead(host)


def _docker_late(host: BootedHost) -> float:
    def catalog_answers() -> bool:
        return any(sample.listed is not None for sample in host.record().of_boot(host.boot_id).samples)

    with host.slow("docker"):
        host.cut_power()
        host.boot()
        host.eventually(catalog_answers, "Consul's election")
        time.sleep(DOCKER_LATE)
    return _offered_dead(host)


def _offered_dead(host: BootedHost) -> float:
    host.wait_until_serving()
    seconds = host.record().of_boot(host.boot_id).seconds_offered_dead()
    return max((total for entry, total in seconds.items() if entry.endswith("-group-http")), default=0.0)
