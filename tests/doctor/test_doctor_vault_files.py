"""Only the daemon reads Vault's token, and for jobs it usually runs as root."""

import pytest

from tests.doctor.test_doctor_units import diagnose
from tests.support.systemd import PROGRAM, needs_systemd
from tests.support.systemd_agents import ETC, install

pytestmark = [needs_systemd, pytest.mark.full]


def test_its_mode_is_a_fault_only_if_the_daemons_user_may_not_read_it(cluster, machine):
    machine.write(token := f"{ETC}/vault.token", "secret", 0o600)
    machine.run("mkdir", f"{ETC}/jobs")
    install(machine, cluster, f'dry_run = true\njobs = "{ETC}/jobs"\nvault.token_file = "{token}"')
    diagnose(machine).expect("fault", "units", f"may not read {token}")
    machine.run(PROGRAM, "install-units", "--jobs", f"{ETC}/jobs")
    assert token not in diagnose(machine).said("fault", "units")
