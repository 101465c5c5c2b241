"""One machine is Consul's server and Nomad's server and client, with ACLs, TLS and `drain_on_shutdown`."""

import time

import pytest

from tests.support.certificates import make_tls
from tests.support.observer import Observer
from tests.support.sandbox.jobs import web_job
from tests.support.systemd import DAEMON, needs_systemd
from tests.support.systemd_agents import booted_up_to_nomad, install, start_agents
from tests.support.wait import eventually

pytestmark = [needs_systemd, pytest.mark.full]


def test_a_reboot_and_a_power_cut_leave_no_stale_entry_and_the_jobs_return(
    new_sandbox, machine, tmp_path, nomad_version
):
    # The deadline outlasts Nomad 1.6.3, which then comes back to a drain that is still running.
    drain = {"deadline": "1h" if nomad_version == "1.6.3" else "2s"}
    box = new_sandbox(
        start=False,
        combined=True,
        nomad_version=nomad_version,
        tls=make_tls(tmp_path / "tls"),
        client_config={"leave_on_interrupt": True, "client": {"drain_on_shutdown": drain}},
    )
    start_agents(machine, box)
    web, nomad = web_job(count=2), box.host.nomad
    box.run_job(web)
    install(machine, box, 'restore_eligibility = true\ninterval = "1h"')  # Only events can wake it.
    eventually(lambda: "following this node" in machine.log(DAEMON))

    for go_down in (machine.power_off, machine.cut_power):
        with booted_up_to_nomad(machine, go_down):
            assert not [entry for entry in Observer(box.host.consul).anywhere() if entry.startswith("_nomad-task-")]
        nomad.wait_ready()
        ready = time.monotonic()
        eventually(lambda: nomad.node()["SchedulingEligibility"] == "eligible")
        print(f"{nomad_version}, {go_down.__name__}: eligible {time.monotonic() - ready:.2f} s after ready")
        eventually(lambda: serving(box, web), "both allocations to serve, and no other entry", timeout=120)
    assert machine.log(DAEMON).count("node made eligible") == 1


def serving(box, web):
    entries = {entry for entry in box.consul.catalog(box.host.name) if entry.startswith("_nomad-task-")}
    passing = box.consul.api.get(f"/v1/health/service/{web['ID']}", passing=True)
    return len(passing) == 2 and entries == box.entries(*box.nomad.allocations(web, "running"))
