"""The drain at shutdown, however it was turned on. The agents are units of the machine; their servers are outside."""

import pytest

from tests.doctor.test_doctor_units import diagnose
from tests.install.setup.shell import ETC, Shell
from tests.support.sandbox.jobs import web_job
from tests.support.systemd import CONFIG, DAEMON, DRAIN, needs_systemd
from tests.support.systemd_agents import install, start_agents, write_secret
from tests.support.wait import consistently, eventually

pytestmark = [needs_systemd, pytest.mark.full]


@pytest.fixture
def host(new_sandbox, machine):
    box = new_sandbox(start=False, separate_consul_server=True, consul_config={"leave_on_terminate": False})
    start_agents(machine, box)
    machine.add_unit(f"{DRAIN}.d/quick.conf", '[Service]\nEnvironment="ARGUMENTS=--drain-deadline 1s"\n')
    return box


def node(box):
    return f"/v1/node/{box.host.nomad.node_id}"


def eligible(box):
    return box.nomad.api.get(node(box))["SchedulingEligibility"] == "eligible"


def reboot(machine, box):
    machine.power_off()
    assert not eligible(box)
    machine.boot()
    box.host.nomad.wait_ready()


def test_after_setup_with_drain_a_reboot_drains_and_the_jobs_come_back(host, machine):
    shell = Shell(machine, host)
    host.run_job(web := web_job(count=2))
    assert shell.setup("--yes", "--drain", "--no-units", check=False).returncode == 2
    done = shell.setup("--yes", "--drain")
    assert shell.policies("nomad") == {"consul-reconciler-drain"} and "restore_eligibility" not in shell.config()
    assert 'lacks agent { policy = "read" }' in done.stdout
    assert shell.setup("--drain").stdout.startswith("Nothing to change.")
    shell.start_units()
    assert eligible(host) and not diagnose(machine).faults
    diagnose(machine, NOMAD_TOKEN=host.nomad.management_token).expect("ok", "drain_on_shutdown", "not used")

    reboot(machine, host)
    assert len(host.nomad.allocations(web, "complete")) == 2
    host.nomad.wait_for(web, "running", 2)

    machine.write(CONFIG, f"restore_eligibility = false\n{shell.read(CONFIG)}")
    assert "restore_eligibility is false" in shell.setup("--drain").stderr


def test_with_the_unit_alone_the_jobs_come_back_unless_an_operator_said_no(host, machine):
    host.run_job(web := web_job(count=2))
    install(machine, host)
    machine.enable(DRAIN)
    machine.systemctl("start", DRAIN)
    reboot(machine, host)
    assert len(host.nomad.allocations(web, "complete")) == 2
    host.nomad.wait_for(web, "running", 2)

    host.nomad.api.put(f"{node(host)}/eligibility", {"Eligibility": "ineligible"})
    reboot(machine, host)
    eventually(lambda: "it was marked ineligible" in machine.log(DAEMON))
    assert not eligible(host)

    host.nomad.api.put(f"{node(host)}/eligibility", {"Eligibility": "eligible"})
    config = machine.path(CONFIG).read_text()
    machine.write(CONFIG, f"restore_eligibility = false\n{config}")
    reboot(machine, host)
    diagnose(machine).expect("warning", "drain", "restore_eligibility is false")
    consistently(lambda: not eligible(host), seconds=2)

    machine.write(CONFIG, config)
    token = machine.path(f"{ETC}/nomad.token").read_text()
    write_secret(machine, "nomad.token", host.nomad.reconciler_token)
    machine.systemctl("restart", DAEMON)
    eventually(lambda: "eligibility cannot be restored" in machine.log(DAEMON))
    machine.run("rm", f"/etc/systemd/system/multi-user.target.wants/{DAEMON}")
    machine.systemctl("daemon-reload")
    found = diagnose(machine).expect("fault", "nomad rights", "restore its eligibility", 'node { policy = "write" }')
    found.expect("fault", "drain", f"{DAEMON} is not enabled")
    write_secret(machine, "nomad.token", token)
    eventually(lambda: eligible(host))
