"""What a container and a virtual machine are both put through."""

import json
from itertools import pairwise

from tests.support.systemd import DAEMON, DRAIN, HOOKS

NOMAD, CONSUL, DOCKER = "nomad.service", "consul.service", "docker.service"
# The released manual's example, shortened. In the delay, the witness sees the catalog just before Consul stops.
DELAY = '[Service]\nEnvironment="ARGUMENTS=--delay {}s --deadline {}s"\n'


def add_delay(host):
    slowness = host.machine.slowness
    host.write(f"/etc/systemd/system/{HOOKS}.d/delay.conf", DELAY.format(2 * slowness, 30 * slowness))
    host.run("systemctl", "daemon-reload")


def removals(host):
    records = json.loads(host.run("consul-reconciler", "history", "--json", "--limit=0"))["records"]
    return {(record["id"], record["reason"]) for record in records}


def assert_stopped_in_order(host, boot, *steps):
    """Every unit of a step had stopped before any of the next began to."""
    jobs = [(entry["UNIT"], "JOB_RESULT" in entry) for entry in host.journal("JOB_TYPE=stop", boot=boot)]
    last = {job: position for position, job in enumerate(jobs)}
    for earlier, later in pairwise(steps):
        assert max(last[unit, True] for unit in earlier) < min(last[unit, False] for unit in later), jobs


def reboot_with_slow_docker(host, *, containers=()):
    """`containers` are scopes that must outlast the shutdown hook."""
    entries, boot = host.wait_until_serving(), host.boot_id
    with host.slow("docker"):
        host.shut_down()
        host.boot()
        wait_for_nomad_alone(host)
    readable = [sample for sample in host.record().of_boot(boot).samples if sample.listed is not None]
    assert readable[-1].listed == set()
    assert any(not sample.listed and sample.answering == entries for sample in readable), "they went too late"
    assert_stopped_in_order(host, boot, [NOMAD], [DAEMON], [HOOKS], [CONSUL, DOCKER, "containerd.service", *containers])
    host.wait_until_serving()


def cut_power_with_slow_docker(host):
    entries = host.wait_until_serving()
    with host.slow("docker"):
        host.cut_power()
        host.boot()
        wait_for_nomad_alone(host)
        host.eventually(
            lambda: any(sample.listed == set() for sample in host.record().of_boot(host.boot_id).samples),
            "the witness to have seen a catalog without the dead entries",
        )
        # Only that reason shows that the units see the boot ID of this host, and not of one around it.
        assert {(entry, "host_rebooted") for entry in entries} <= removals(host)
        logged = [entry["MESSAGE"] for entry in host.journal(f"_SYSTEMD_UNIT={HOOKS}")]
        assert all(any(entry in line for line in logged) for entry in entries), "the hook did not remove them"
    host.wait_until_serving()


def wait_for_nomad_alone(host):
    host.eventually(lambda: host.show(NOMAD) == "active", "Nomad to start")
    assert (host.show(DOCKER), host.show(HOOKS)) == ("activating", "active")


def errors_logged(host):
    """By our units in this boot, or by systemd about them."""
    return [entry["MESSAGE"] for entry in host.journal("--priority=err", "--unit=consul-reconciler*")]


def restarts(host):
    return {host.show(unit, "NRestarts") for unit in (DAEMON, HOOKS, DRAIN, "consul-reconciler-credentials")}
