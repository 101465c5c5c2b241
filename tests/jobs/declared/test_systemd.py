"""Declared jobs under a real systemd, with the units as `install-units --jobs` writes them."""

import pytest

from tests.jobs.declared.declared_host import job, script, service
from tests.support.systemd import DAEMON, HOOKS, Machine, needs_systemd
from tests.support.systemd_agents import ETC, write_secret
from tests.support.wait import eventually

pytestmark = needs_systemd
JOBS = f"{ETC}/jobs"


def unit_task(name, *body):
    return "\n".join([f'task "{name}" {{', 'driver = "systemd"', f'config {{ unit = "{name}.service" }}', *body, "}"])


def start_unit(machine, name, settings="", shell="exec sleep 600"):
    machine.add_unit(f"{name}.service", f"[Service]\nExecStart=/bin/sh -c '{shell}'\n{settings}\n")
    machine.systemctl("start", f"{name}.service")


@pytest.fixture
def machine(declared_host):
    with Machine(declared_host.folder / "disk") as machine:
        config = f'listen = "127.0.0.1:{declared_host.box.ports.one()}"\nno_nomad = true\ninterval = "10m"\n'
        config += f'[consul]\naddress = "{declared_host.api.url}"\ntoken_file = "{ETC}/consul.token"\n'
        machine.install_units("--jobs", JOBS, config=config)
        write_secret(machine, "consul.token", declared_host.box.consul.reconciler_token)
        machine.systemctl("start", HOOKS, DAEMON)
        yield machine


def test_a_failing_group_check_restarts_the_group_after_the_limit_and_the_hooks_keep_the_state(declared_host, machine):
    for name in ("one", "two"):
        start_unit(machine, name, shell=f"date +%%s.%%N >> /run/{name}.starts; exec sleep 600")
    rule = 'task = "one"\ncheck_restart {\nlimit = 4\ngrace = "0s"\n}'
    probe = script(
        "probe", "test -e /run/sick || exit 0; date +%s.%N >> /run/failures; exit 2", interval="1s", more=rule
    )
    body = ["restart { attempts = 1 }", service("web", probe), unit_task("one"), unit_task("two", service("two"))]
    machine.write(f"{JOBS}/a.hcl", job("a", *body))
    declared_host.wait_for_statuses(probe="passing")

    def times(name):
        return [float(line) for line in machine.path(f"/run/{name}").read_text().split()]

    machine.write("/run/sick", "")
    eventually(lambda: len(times("one.starts")) == len(times("two.starts")) == 2, "both tasks to restart")
    assert min(times("one.starts")[1], times("two.starts")[1]) - times("failures")[0] >= 3

    machine.systemctl("stop", "two.service")
    declared_host.wait_for_services("web")
    machine.power_off()
    assert not declared_host.observer.anywhere() - {"consul"}
    machine.boot()
    history = machine.run("runuser", "-u", "consul-reconciler", "--", "consul-reconciler", "history", "--json")
    assert "host_stopping" in history.stdout and "task_stopped" in history.stdout
    assert "state file" not in machine.log(HOOKS)


def test_a_script_runs_in_its_tasks_namespaces_as_its_user(declared_host, machine):
    private = "TemporaryFileSystem=/srv:mode=1777\nPrivateNetwork=yes\nWorkingDirectory=/srv"
    start_unit(machine, "one", f"{private}\nUser=nobody\nSupplementaryGroups=daemon", "echo mine > x; exec sleep 600")
    # systemd calls the unit started once it has forked, before the process has its namespaces and its user.
    process = f"/proc/{machine.show('one.service', 'MainPID')}"
    eventually(lambda: machine.path(f"{process}/comm").read_text() == "sleep\n", "the task to write its file")
    look = script("look", "cat /srv/x ./x; id -un; id -Gn; readlink /proc/self/ns/net; grep CapEff /proc/self/status")
    hang = script("hang", "sleep 601 & sleep 601", timeout="1s", interval="1h")
    machine.write(f"{JOBS}/a.hcl", job("a", unit_task("one", service("web", look, hang))))

    network = machine.run("readlink", f"{process}/ns/net").stdout
    wanted = f"mine\nmine\nnobody\nnogroup daemon\n{network}CapEff:\t{0:016}\n"
    declared_host.wait_for_statuses(look="passing", hang="critical")
    eventually(lambda: declared_host.checks()["hang"]["Output"])
    assert declared_host.checks()["look"]["Output"] == wanted
    assert not machine.path("/srv/x").exists() and machine.run("readlink", "/proc/1/ns/net").stdout != network
    eventually(lambda: "sleep 601" not in machine.run("ps", "-eo", "args").stdout, "the hung script to be killed")


@pytest.mark.full
def test_a_tasks_user_replaces_that_of_its_main_process(declared_host, machine):
    start_unit(machine, "one", "SupplementaryGroups=daemon")
    look = script("look", "id -un; id -Gn; grep CapEff /proc/self/status")
    machine.write(f"{JOBS}/a.hcl", job("a", unit_task("one", 'user = "nobody"', service("web", look))))
    declared_host.wait_for_statuses(look="passing")
    assert declared_host.checks()["look"]["Output"] == f"nobody\nnogroup\nCapEff:\t{0:016}\n"


@pytest.mark.full
def test_a_unit_that_systemd_does_not_know_is_unknown_and_a_signal_reaches_only_the_main_process(
    declared_host, machine
):
    start_unit(machine, "one", shell='trap "touch /run/told" HUP; sleep 600 & while wait; [ -d /proc/$$! ]; do :; done')
    template = 'template {\ndata = "x"\ndestination = "/run/x"\nsplay = "0s"\n'
    template += 'change_mode = "signal"\nchange_signal = "SIGHUP"\n}'
    machine.write("/run/x", "old")
    machine.write(f"{JOBS}/a.hcl", job("a", unit_task("one", template), unit_task("typo", service("web"))))
    eventually(machine.path("/run/told").exists, "the signal")
    assert "sleep 600" in machine.run("ps", "-eo", "args").stdout.splitlines()
    result = machine.run("consul-reconciler", "plan", "--jobs", JOBS, check=False)
    assert result.returncode == 1 and "systemd has no unit typo.service" in result.stdout
