"""The shipped units under a real systemd, beside real agents. Consul's server is outside, and watches the machine."""

import sqlite3
from contextlib import closing

import pytest

from reconciler.sandbox.consul import RECONCILER_POLICY
from tests.support.sandbox.jobs import web_job
from tests.support.systemd import CONFIG, DAEMON, DRAIN, HOOKS, PROGRAM, needs_systemd
from tests.support.systemd_agents import booted_up_to_nomad, install, start_agents, write_secret
from tests.support.wait import eventually

pytestmark = needs_systemd
STATE = "/var/lib/consul-reconciler"


@pytest.fixture
def box(new_sandbox, machine):
    # An agent that leaves would empty the catalog by itself.
    box = new_sandbox(start=False, separate_consul_server=True, consul_config={"leave_on_terminate": False})
    start_agents(machine, box)
    return box


@pytest.fixture
def web(box):
    return web_job(count=2)


@pytest.fixture
def live(box, machine, web):
    """The entries of a running job, which the installed units have seen."""
    entries = box.entries(*box.run_job(web))
    install(machine, box, "restore_eligibility = true")
    return entries


def catalog(box):
    return box.consul.catalog(box.host.name).keys()


def journal(machine):
    with closing(sqlite3.connect(machine.disk / STATE[1:] / "state.db")) as database:
        return set(database.execute("SELECT id, reason, outcome FROM journal"))


def test_restarts_remove_nothing_and_a_power_off_with_a_rotated_token_leaves_nothing(box, machine, live):
    box.host.consul.register("billing-1", "billing")
    machine.enable(DRAIN)
    machine.systemctl("start", DRAIN)
    old = box.consul.create_token(RECONCILER_POLICY)
    write_secret(machine, "consul.token", old.secret)

    # With Nomad stopped, nothing would put a wrongly removed entry back.
    machine.systemctl("restart", DRAIN)
    machine.systemctl("stop", "nomad.service")
    for unit in (HOOKS, DAEMON, DRAIN, "consul.service"):
        machine.systemctl("restart", unit)
    machine.systemctl("reload", DAEMON)
    eventually(lambda: "configuration reloaded" in machine.log(DAEMON), "the daemon to act on the signal")
    box.host.consul.wait_ready()
    assert live <= box.host.consul.services().keys()
    machine.systemctl("start", "nomad.service")
    box.host.nomad.wait_ready()
    assert box.host.nomad.node()["LastDrain"] is None
    assert journal(machine) == set()
    assert "not going down" in machine.log(HOOKS) and "not going down" in machine.log(DRAIN)
    assert machine.show(DAEMON, "NRestarts") == "0"

    machine.systemctl("stop", DRAIN)
    write_secret(machine, "consul.token", box.consul.create_token(RECONCILER_POLICY).secret)
    box.consul.revoke(old)
    eventually(lambda: live <= catalog(box))
    machine.power_off()
    assert not live & catalog(box) and "billing-1" in catalog(box)
    assert journal(machine) == {(entry, "host_stopping", "removed") for entry in live}


def test_after_a_power_cut_consul_is_clean_before_nomad_starts_and_the_jobs_return(box, machine, live):
    machine.run("rm", f"/etc/systemd/system/multi-user.target.wants/{DAEMON}")  # It would do the same.
    with booted_up_to_nomad(machine, machine.cut_power):
        assert not live & (catalog(box) | box.host.consul.services().keys())
        assert journal(machine) == {(entry, "host_rebooted", "removed") for entry in live}
    eventually(lambda: live <= catalog(box), "Nomad to register what it restored")


@pytest.mark.full
def test_a_failed_startup_stops_no_nomad_and_a_read_only_state_stops_no_shutdown(box, machine, live):
    good = machine.path(CONFIG).read_text()
    machine.write(CONFIG, "this is not TOML")
    machine.cut_power()
    machine.boot()
    assert f"error: {CONFIG}" in machine.log(HOOKS)
    assert machine.show("nomad.service", "ActiveState") == "active"
    box.host.consul.wait_ready()
    eventually(lambda: live <= catalog(box))

    machine.systemctl("stop", DAEMON)
    machine.write(CONFIG, good)
    machine.run("mount", "--bind", "-o", "ro", STATE, STATE)
    machine.power_off()
    assert not live & catalog(box)
    assert "cannot be written" in machine.log(HOOKS)


@pytest.mark.full
def test_a_shutdown_drain_stops_the_tasks_and_the_node_is_eligible_after_the_boot(box, machine, live, web):
    machine.add_unit(f"{DRAIN}.d/quick.conf", '[Service]\nEnvironment="ARGUMENTS=--drain-deadline 1s"\n')
    machine.enable(DRAIN)
    machine.systemctl("start", DRAIN)
    machine.power_off()
    node = f"/v1/node/{box.host.nomad.node_id}"
    assert len(box.nomad.allocations(web, "complete")) == 2 and not live & catalog(box)
    assert box.nomad.api.get(node)["SchedulingEligibility"] == "ineligible"

    machine.boot()
    box.nomad.wait_for(web, "running", 2)
    assert machine.log(DAEMON).count("node made eligible") == 1


@pytest.mark.full
def test_a_hung_consul_does_not_block_the_power_off_and_the_next_boot_cleans_up(box, machine, live):
    machine.add_unit("consul.service.d/quick.conf", "[Service]\nExecStop=/bin/kill -KILL $MAINPID\n")
    machine.systemctl("kill", "--signal=STOP", "consul.service")
    machine.power_off()
    assert "did not answer in time" in machine.log(HOOKS)
    assert live <= catalog(box)

    machine.boot()
    assert journal(machine) == {(entry, "host_rebooted", "removed") for entry in live}


def test_a_process_that_cannot_ask_systemd_says_so_and_removes_nothing(machine, cluster, run_job, observer):
    entries = cluster.entries(*run_job(web_job()))
    as_nobody = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", PROGRAM)
    # The answer that another invocation of a unit got.
    machine.write("/run/consul-reconciler.0123", "stopping\n")
    env = cluster.environment() | {"INVOCATION_ID": "4567"}
    hook = machine.run(*as_nobody, "shutdown", env=env)
    drain = machine.run(*as_nobody, "drain", "--if-host-stopping", env=env, check=False)
    assert drain.returncode == 1
    assert all("whether the host is going down" in done.stderr for done in (hook, drain))
    assert "ordinary pass" in machine.run(PROGRAM, "shutdown", env=env).stderr
    assert entries <= observer.everywhere() and "removed" not in hook.stdout
