"""The .deb on a host that boots under systemd-nspawn. The tests share the host, and the judge watches throughout."""

import json

import pytest

from tests.boot.stories import (
    CONSUL,
    DOCKER,
    NOMAD,
    add_delay,
    assert_stopped_in_order,
    cut_power_with_slow_docker,
    errors_logged,
    reboot_with_slow_docker,
    removals,
    restarts,
)
from tests.support.booted import disks
from tests.support.booted.container import Container
from tests.support.booted.host import BootedHost
from tests.support.needs import needs, needs_containers
from tests.support.systemd import DAEMON, DRAIN, HOOKS, PROGRAM
from tests.support.wait import consistently

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

RELEASED = "cd360e7"
UNITS = "/etc/systemd/system"


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    needs(*Container.NEEDS)
    needs_containers()
    with BootedHost(Container(tmp_path_factory.mktemp("host"))) as host:
        host.run_jobs()
        yield host


@pytest.fixture
def judged(booted):
    yield booted
    print(booted.logs())  # pytest shows it if the test failed.
    assert booted.harmed() == set()


@pytest.fixture
def host(judged, deb):
    """With the product installed and running."""
    if judged.show(HOOKS) != "active":
        judged.install(deb)
    add_delay(judged)
    return judged


def start_scopes(host):
    """Stand-ins for the containers of Podman, and of Docker's systemd cgroup driver. test_vm.py has real ones."""
    scopes = {"libpod-1.scope": "yes", "docker-1.scope": "no"}
    for name, default in scopes.items():
        options = f"--scope --unit={name} --slice=nomad.slice --property=DefaultDependencies={default}"
        host.run("sh", "-c", f"setsid --fork systemd-run {options} sleep infinity >/dev/null 2>&1")
    host.eventually(lambda: all(host.show(name) == "active" for name in scopes), "the scopes to start")
    return list(scopes)


def summaries(host):
    return [line["MESSAGE"] for line in host.journal(f"--unit={DAEMON}") if "after the boot" in line["MESSAGE"]]


def uninstall(host):
    if host.succeeds("test", "-e", "/usr/bin/consul-reconciler"):
        host.run("consul-reconciler", "setup", "--remove", "--yes")
        host.run("dpkg", "--purge", "consul-reconciler")
    host.run("rm", "-rf", f"{UNITS}/{HOOKS}.d", "/etc/consul-reconciler", "/var/lib/consul-reconciler")


def test_after_an_upgrade_the_very_next_shutdown_is_in_order_and_the_next_boot_does_not_wait_for_docker(judged, deb):
    uninstall(host := judged)
    host.install(disks.package_of(RELEASED))
    add_delay(host)
    scopes, hooks = start_scopes(host), host.show(HOOKS, "InvocationID")
    host.install_package(deb)
    assert host.show(HOOKS, "InvocationID") == hooks and removals(host) == set()
    host.run("consul-reconciler", "doctor")
    reboot_with_slow_docker(host, containers=scopes)


def test_a_reboot_takes_the_entries_out_in_time_and_nomad_does_not_wait_for_docker(host):
    reboot_with_slow_docker(host, containers=start_scopes(host))
    assert errors_logged(host) == []


def test_after_a_power_cut_the_dead_entries_go_and_nomad_starts_while_docker_is_slow(host):
    cut_power_with_slow_docker(host)
    assert errors_logged(host) == []


def test_an_ordinary_boot_after_a_power_cut_logs_no_error_and_one_summary(host):
    host.wait_until_serving()
    host.cut_power()
    host.boot()
    host.wait_until_serving()
    [summary] = host.eventually(lambda: summaries(host), "the line after the boot")
    assert "removed=6 back=6 moved=0 not_back=0" in summary
    assert errors_logged(host) == [] and restarts(host) == {"0"}


def test_a_restart_of_an_agent_or_of_our_units_removes_nothing(host):
    entries, before = host.wait_until_serving(), removals(host)
    for unit, ready in ((CONSUL, "consul catalog nodes"), (NOMAD, "nomad node status -self"), (HOOKS, "true")):
        host.run("systemctl", "restart", unit)
        host.eventually(lambda ready=ready: host.succeeds(*ready.split()), f"{unit} to answer")
    host.run("systemctl", "restart", DAEMON)
    assert host.wait_until_serving() == entries and removals(host) == before
    assert errors_logged(host) == []


def test_a_starved_daemon_is_not_restarted(host):
    """It gets no processor time for 35 s of its start, and then for 65 s of its run."""
    pause = f"ExecStart=\nExecStart=/bin/sh -c 'sleep 35; exec {PROGRAM} run'"
    host.write(drop_in := f"/run/systemd/system/{DAEMON}.d/starved.conf", f"[Service]\n{pause}\n")
    host.run("systemctl", "daemon-reload")
    host.run("systemctl", "restart", DAEMON)
    host.run("systemctl", "kill", "--signal=STOP", DAEMON)
    consistently(lambda: host.show(DAEMON) == "active", "the daemon's unit is active", seconds=65, interval=1)
    host.run("systemctl", "kill", "--signal=CONT", DAEMON)
    assert restarts(host) == {"0"}
    host.run("rm", drop_in)
    host.run("systemctl", "daemon-reload")


def test_a_consul_that_outlasts_the_hook_s_deadline_does_not_hold_nomad_back(host):
    """It leaves an error in this boot's journal, so a test that reboots comes next."""
    host.wait_until_serving()
    with host.slow("consul"):
        host.cut_power()
        host.boot()
        host.eventually(lambda: host.show(NOMAD) == host.show(DAEMON) == "active", "Nomad and the daemon to start")
        assert (host.show(CONSUL), host.show(HOOKS)) == ("activating", "active")
        said = [line["MESSAGE"] for line in host.journal("--priority=err", f"_SYSTEMD_UNIT={HOOKS}")]
        assert any("Consul" in line for line in said), "the hook did not end by itself and say why"
    host.wait_until_serving()
    assert restarts(host) == {"0"}


def test_with_the_drain_the_tasks_stop_before_nomad_and_the_jobs_return(host):
    host.run("consul-reconciler", "setup", "--drain", "--yes")
    entries, boot, scopes = host.wait_until_serving(), host.boot_id, start_scopes(host)
    host.shut_down()
    host.boot()
    assert not entries & host.wait_until_serving()
    assert_stopped_in_order(host, boot, [DRAIN], [NOMAD], [HOOKS], [CONSUL, DOCKER, *scopes])
    last = [sample for sample in host.record().of_boot(boot).samples if not sample.nomad_gone][-1]
    assert last.listed == last.answering == set()
    assert errors_logged(host) == []
    host.run("systemctl", "disable", "--now", DRAIN)


@pytest.mark.parametrize("command", ["consul-reconciler setup --remove --yes", "dpkg --remove consul-reconciler"])
def test_a_removal_leaves_no_unit_and_takes_out_no_service(host, command):
    entries = host.wait_until_serving()
    host.run("rm", "-r", f"{UNITS}/{HOOKS}.d")
    host.run(*command.split())
    assert host.run("find", UNITS, "-name", "consul-reconciler*", "-o", "-name", "*.scope.d") == ""
    assert host.run("systemctl", "list-units", "--state=active", "--no-legend", "consul-reconciler*") == ""
    assert host.wait_until_serving() == entries
    assert json.loads(host.run("nomad", "node", "status", "-self", "-json"))["SchedulingEligibility"] == "eligible"


def test_the_judge_notices_a_removal_that_harms(booted):
    """Last, because it spoils the record."""
    entry = min(booted.wait_until_serving())
    booted.run("systemctl", "stop", NOMAD)  # It would put the entry back.
    booted.run("consul", "services", "deregister", f"-id={entry}")
    booted.eventually(lambda: booted.harmed() == {entry}, "the judge to notice")
