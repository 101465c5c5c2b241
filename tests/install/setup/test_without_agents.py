"""`policy`, `copy-credentials`, and what `setup` says before it has reached an agent."""

import os
import uuid

import pytest
from click.testing import CliRunner

from reconciler.cli.main import cli
from reconciler.config.settings import Settings
from reconciler.doctor.host.systemd import Unit, Units
from reconciler.doctor.host.units import check_units
from reconciler.install import credentials
from reconciler.model.read import Found
from tests.support.needs import needs
from tests.support.policies import FOLDER
from tests.support.systemd import DAEMON, DRAIN, HOOKS, PROGRAM, Machine, needs_systemd

KEY = "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n".format


def test_policy_prints_each_shipped_policy_and_no_other_file():
    names = CliRunner().invoke(cli, ["policy"]).stdout.split()
    assert {name: CliRunner().invoke(cli, ["policy", name]).stdout for name in names} == {
        path.stem: path.read_text() for path in FOLDER.iterdir()
    }
    assert "use one of consul-cluster" in str(CliRunner().invoke(cli, ["policy", "../nomad/haproxy.nomad"]).exception)


@needs_systemd
def test_setup_says_when_sudo_has_dropped_the_variables_and_never_repeats_a_token(tmp_path):
    with Machine(tmp_path / "disk", private_network=True) as machine:

        def error(*argv, **variables):
            return machine.run(*argv, env=variables, check=False).stderr

        assert "sudo seems to have dropped" in error(PROGRAM, "setup", SUDO_USER="ops")
        kept = error(PROGRAM, "setup", SUDO_USER="ops", CONSUL_HTTP_ADDR="127.0.0.1:1")
        assert "cannot be reached" in kept and "sudo" not in kept
        assert "needs root" in error("setpriv", "--reuid=nobody", PROGRAM, "setup")
        refused = error(PROGRAM, "setup", "--nomad-token-file", token := str(uuid.uuid4()))
        assert "takes the path" in refused and token not in refused


def test_units_that_only_wait_to_be_started_are_no_fault_of_setup():
    """The units are values here: in the test machine, only root can ask systemd."""
    idle = {name: Unit(name, False, True, frozenset(), "", "", 0, "", False) for name in (HOOKS, DAEMON, DRAIN)}
    checks = check_units(Found(Units(idle)), Settings())
    assert len(checks) == 3
    checks = check_units(Found(Units(idle)), Settings(), before_start=True)
    assert [check.fix for check in checks] == [f"systemctl enable --now {DRAIN}"]


@pytest.fixture
def original(tmp_path, monkeypatch):
    """A key that has been copied once."""
    for name in ("COPIES", "ORIGINALS"):
        monkeypatch.setattr(credentials, name, tmp_path / name)
        (tmp_path / name).mkdir()
    (path := tmp_path / "key.pem").write_text(KEY("old"))
    (credentials.ORIGINALS / "key.pem").symlink_to(path)
    assert credentials.refresh_copies()[1] == []
    path.unlink()
    return path


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda path: None, id="missing"),
        pytest.param(lambda path: path.touch(), id="empty"),
        pytest.param(lambda path: path.write_text(KEY("new")[:32]), id="half"),
        pytest.param(lambda path: path.write_text(KEY("x" * 2**20)), id="huge"),
        pytest.param(os.mkfifo, id="pipe"),
        pytest.param(lambda path: path.symlink_to(path), id="circle"),
    ],
)
def test_a_bad_original_is_named_and_leaves_the_last_copy(original, spoil):
    spoil(original)
    copied, [problem] = credentials.refresh_copies()
    assert copied == [] and problem.startswith(f"{original} cannot be copied: ")
    assert (credentials.COPIES / "key.pem").read_text() == KEY("old")


def test_a_users_link_is_followed_only_to_that_users_file(original):
    needs("root")
    (target := original.with_name("other.pem")).write_text(KEY("new"))
    original.symlink_to(target.name)
    os.lchown(original, 1, 1)
    assert "belongs neither to root" in credentials.refresh_copies()[1][0]
    os.chown(target, 1, 1)
    credentials.refresh_copies()
    assert (credentials.COPIES / "key.pem").read_text() == KEY("new")


def test_of_a_folder_only_the_certificates_are_copied(original):
    original.mkdir()
    certificate = KEY("ca").replace("PRIVATE KEY", "CERTIFICATE")
    (original / "both.pem").write_text(KEY("new") + certificate)
    credentials.refresh_copies()
    assert (credentials.COPIES / "key.pem").read_text() == certificate


def test_a_file_in_a_temporary_folder_is_copied_and_not_followed(original, monkeypatch):
    monkeypatch.setattr(credentials, "_TEMPORARY", (original.parent,))
    credentials.COPIES.chmod(0o2750)
    original.write_text(KEY("new"))
    for step in list(credentials.copy_steps("key.pem", original)):
        step.apply()
    assert (credentials.COPIES / "key.pem").read_text() == KEY("new")
    assert credentials.originals() == {}
