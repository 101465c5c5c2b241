"""`install-units`, inside a machine whose network has nothing in it."""

import re

import pytest

from tests.support.cli import ROOT
from tests.support.systemd import (
    CONFIG,
    DAEMON,
    DAEMON_ORDER,
    DRAIN,
    HOOKS,
    HOOKS_ORDER,
    PROGRAM,
    Machine,
    needs_systemd,
)
from tests.support.wait import eventually

pytestmark = needs_systemd
UNITS = "/etc/systemd/system"
STATE = "/var/lib/consul-reconciler"
AS_NOBODY = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "disk", private_network=True) as machine:
        yield machine


def install(machine, *arguments, check=True):
    return machine.run(PROGRAM, "install-units", *arguments, check=check)


def traces(machine):
    """Every file and account that bears the product's name."""
    files = machine.run("find", "/etc", "/var/lib", "-path", "*consul-reconciler*").stdout.split()
    return (
        sorted(files) + machine.run("grep", "-h", "consul-rec", "/etc/passwd", "/etc/group", check=False).stdout.split()
    )


def test_systemd_finds_no_fault_in_the_units_and_rates_them_as_hardened(machine):
    install(machine)
    for unit in (DAEMON, HOOKS, DRAIN, "consul-reconciler-credentials.service"):
        verified = machine.run("systemd-analyze", "verify", f"{UNITS}/{unit}")
        assert verified.stdout + verified.stderr == ""
        rating = machine.run("systemd-analyze", "security", "--offline=true", f"{UNITS}/{unit}").stdout
        assert float(re.search(r"Overall exposure level for \S+: ([0-9.]+)", rating)[1]) <= 2.0


def test_the_units_start_at_boot_unprivileged_before_any_token_or_key_exists(machine):
    files = "".join(f'{key} = "/etc/consul-reconciler/{key}"\n' for key in ("token_file", "cert_file", "key_file"))
    machine.install_units(config=f'[consul]\naddress = "https://127.0.0.1:8501"\n{files}[nomad]\n{files}')
    machine.add_unit(f"{HOOKS}.d/quick.conf", '[Service]\nEnvironment="ARGUMENTS=--force --delay 1s --deadline 1s"\n')
    machine.cut_power()
    machine.boot()

    assert [machine.show(unit, "ActiveState") for unit in (DAEMON, HOOKS, DRAIN)] == ["active", "active", "inactive"]
    owner = machine.run("stat", "-c", "%U", f"/proc/{machine.show(DAEMON, 'MainPID')}").stdout
    assert owner.strip() == "consul-reconciler"
    assert "/etc/consul-reconciler/token_file" in machine.log(HOOKS)


@pytest.mark.parametrize("readiness", [False, pytest.param(True, marks=pytest.mark.full)])
def test_nomad_waits_for_no_other_start_than_the_hooks_and_the_units_still_stop_in_order(machine, readiness):
    """Every unit here is a stand-in that says when it stops. tests/boot has the real ones."""
    machine.install_units(config="")

    def stand_in(name, start="/bin/true", pause=0):
        stop = f"ExecStop=\nExecStop=+/bin/sh -c 'sleep {pause}; echo {name} >>/var/log/stopped'"
        return f"[Service]\nType=oneshot\nRemainAfterExit=yes\nRestart=no\nExecStart=\nExecStart={start}\n{stop}\n"

    held = "/bin/sh -c 'until [ -e /run/go ]; do sleep 0.1; done'"
    last = ["consul.service", "docker.service", "podman.service"]
    for name in last:
        machine.add_unit(name, stand_in(name, held), enable=True)
    # Without an order, the units would stop in the opposite one.
    machine.add_unit("nomad.service", stand_in("nomad.service", pause=0.9), enable=True)
    machine.add_unit(f"{DAEMON}.d/stand-in.conf", stand_in(DAEMON, "/bin/true" if readiness else held, pause=0.6))
    if readiness:  # Nomad then waits for the daemon too.
        machine.add_unit(f"{DAEMON}.d/readiness.conf", (ROOT / "deploy/systemd/readiness.conf").read_text())
    machine.add_unit(f"{HOOKS}.d/stand-in.conf", stand_in(HOOKS, pause=0.3))
    machine.cut_power()
    machine.boot(wait=False)
    eventually(lambda: machine.show("nomad.service", "ActiveState") == "active", "Nomad to start")
    assert {machine.show(name, "ActiveState") for name in last} == {"activating"}

    machine.write("/run/go", "")
    machine.systemctl("start", "multi-user.target")
    machine.power_off()
    stopped = (machine.disk / "log/stopped").read_text().split()
    assert stopped[:3] == ["nomad.service", DAEMON, HOOKS] and sorted(stopped[3:]) == last


def test_an_upgrade_starts_the_target_of_a_unit_that_already_runs(machine):
    install(machine)
    machine.systemctl("start", DAEMON)
    machine.systemctl("stop", DAEMON_ORDER, HOOKS_ORDER)
    install(machine)
    assert [machine.show(unit, "ActiveState") for unit in (DAEMON_ORDER, HOOKS_ORDER)] == ["active", "inactive"]
    assert install(machine).stdout == "nothing to change\n"


def test_a_dry_run_shows_the_files_needs_no_root_and_writes_nothing(machine):
    shown = machine.run(*AS_NOBODY, PROGRAM, "install-units", "--dry-run").stdout
    assert f"would write {UNITS}/{HOOKS}" in shown
    assert f"ExecStop={PROGRAM} shutdown" in shown
    refused = machine.run(*AS_NOBODY, PROGRAM, "install-units", check=False)
    assert refused.returncode == 1 and "run it as root" in refused.stderr
    assert traces(machine) == []


def test_remove_undoes_an_installation(machine):
    install(machine, "--jobs", "/opt/jobs")
    machine.enable(DRAIN)
    machine.systemctl("start", DRAIN, DAEMON)
    machine.write(foreign := f"{UNITS}/libpod-.scope.d/limits.conf", "")
    before = traces(machine)
    assert f"would delete {UNITS}/{DAEMON}" in install(machine, "--remove", "--dry-run").stdout
    assert traces(machine) == before

    install(machine, "--remove")
    assert traces(machine) == []
    assert {machine.show(unit, "ActiveState") for unit in (DRAIN, DAEMON_ORDER)} == {"inactive"}
    assert machine.path(foreign).exists() and not machine.path(f"{UNITS}/docker-.scope.d").exists()
    assert install(machine, "--remove").stdout == "nothing to change\n"


def test_an_upgrade_and_a_removal_lose_nothing_of_the_operators(machine):
    install(machine)
    assert install(machine).stdout == "nothing to change\n"
    machine.write(CONFIG, "dry_run = true\n")
    machine.write(f"{STATE}/state.db", "the journal")
    machine.run("rm", f"{UNITS}/multi-user.target.wants/{DAEMON}")
    machine.run("ln", "-sf", "/dev/null", f"{UNITS}/{DRAIN}")
    shipped = machine.path(f"{UNITS}/{HOOKS}").read_text()
    machine.write(f"{UNITS}/{HOOKS}", edited := shipped.replace("ARGUMENTS=", "ARGUMENTS=--delay=5s"))

    assert "which was edited" in install(machine).stdout
    assert machine.path(f"{UNITS}/{HOOKS}").read_text() == shipped
    assert machine.path(f"{UNITS}/{HOOKS}.edited").read_text() == edited != shipped
    assert not machine.path(f"{UNITS}/multi-user.target.wants/{DAEMON}").is_symlink()
    assert machine.show(DRAIN, "LoadState") == "masked"

    assert "keep /etc/consul-reconciler/" in install(machine, "--remove").stdout
    assert machine.path(CONFIG).read_text() == "dry_run = true\n"
    assert machine.run("stat", "-c", "%U", STATE).stdout.strip() == "consul-reconciler"
    assert machine.path(f"{STATE}/state.db").read_text() == "the journal"


def test_a_packages_upgrade_changes_nothing_while_a_unit_is_edited(machine):
    install(machine)
    hooks, drain = machine.path(f"{UNITS}/{HOOKS}"), machine.path(f"{UNITS}/{DRAIN}")
    shipped = hooks.read_text()
    hooks.write_text(f"{shipped}# An edit\n")
    drain.unlink()
    before = traces(machine)
    assert "were edited" in install(machine, "--unless-edited").stderr
    assert traces(machine) == before and hooks.read_text() != shipped

    hooks.write_text(shipped)
    assert install(machine, "--unless-edited").stderr == ""
    assert drain.exists()


def test_an_upgrade_to_another_folder_points_the_units_there(machine):
    install(machine)
    machine.run("cp", "-a", "/opt/consul-reconciler", "/opt/next 100%")
    done = machine.run("/opt/next 100%/bin/python", "-m", "reconciler", "install-units")
    assert "edited" not in done.stdout
    assert "path=/opt/next 100%/bin/consul-reconciler " in machine.show(DAEMON, "ExecStart")


def test_an_installation_that_the_units_could_not_run_is_refused(machine):
    machine.run("chmod", "700", "/opt/consul-reconciler")
    refused = install(machine, check=False)
    assert refused.returncode == 1 and "/opt/consul-reconciler is closed to the user" in refused.stderr
    assert traces(machine) == []


@pytest.mark.parametrize("folder", ["/opt/a\nExecStartPre=/bin/false", "/opt/$HOME", '/opt/"', "/etc/passwd"])
def test_a_jobs_folder_that_cannot_work_is_refused_before_anything_is_written(machine, folder):
    refused = install(machine, "--jobs", folder, check=False)
    assert refused.returncode == 2 and refused.stderr.startswith("error: ")
    assert traces(machine) == []


def test_with_jobs_only_the_daemon_is_root_and_the_state_stays_the_hooks(machine):
    machine.install_units("--jobs", "/opt/my jobs 100%", config="")
    assert install(machine).stdout == "nothing to change\n"
    verified = machine.run("systemd-analyze", "verify", f"{UNITS}/{DAEMON}")
    assert verified.stdout + verified.stderr == ""
    machine.systemctl("start", DAEMON)

    process = machine.path(f"/proc/{machine.show(DAEMON, 'MainPID')}")
    assert (process / "cmdline").read_text().endswith("\0run\0--jobs\0/opt/my jobs 100%\0")
    status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines() if ":\t" in line)
    assert (status["Uid"].split()[1], status["Seccomp"], status["NoNewPrivs"]) == ("0", "0", "0")
    assert status["CapEff"] in machine.path("/proc/1/status").read_text()
    assert machine.show(HOOKS, "User") == machine.run("stat", "-c", "%U", STATE).stdout.strip() == "consul-reconciler"


def test_a_closed_pipe_ends_a_dry_run_quietly(machine):
    done = machine.run("sh", "-c", f"{PROGRAM} install-units --dry-run | true")
    assert done.stderr == ""
