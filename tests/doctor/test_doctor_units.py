"""`doctor` under a real systemd, with the agents as units."""

import json

import pytest

from tests.doctor.diagnosis import Diagnosis
from tests.support.policies import policy
from tests.support.systemd import DAEMON, DRAIN, HOOKS, HOOKS_ORDER, Machine, needs_systemd
from tests.support.systemd_agents import ETC, install, start_agents, write_secret

pytestmark = needs_systemd


def diagnose(machine, **env):
    done = machine.run("consul-reconciler", "doctor", "--json", check=False, env=env)
    assert done.stdout, done.stderr
    return Diagnosis(done.returncode, json.loads(done.stdout))


@pytest.mark.full
def test_units_that_are_missing_unarmed_or_out_of_order_are_found(new_sandbox, tmp_path):
    drain = {"client": {"drain_on_shutdown": {"deadline": "1m"}}, "leave_on_terminate": True}
    box = new_sandbox(start=False, client_config=drain)
    with Machine(tmp_path / "disk") as machine:
        start_agents(machine, box)
        token = box.nomad.create_token(policy("nomad-drain", "nomad-doctor")).secret
        found = diagnose(machine, **box.environment() | {"NOMAD_TOKEN": token})
        found.expect("warning", "units", "install-units")
        found.expect(
            "fault", "drain_on_shutdown", "stops Nomad with SIGINT", "leave_on_interrupt", "After=consul.service"
        )
        found.expect("warning", "drain_on_shutdown", "kills Nomad after 20s", "TimeoutStopSec=75")

        machine.add_unit("nomad.service.d/stop.conf", "[Service]\nKillSignal=SIGTERM\nTimeoutStopSec=75\n")
        found = diagnose(machine, **box.environment() | {"NOMAD_TOKEN": token})
        assert "never runs" not in repr(found) and "kills Nomad" not in repr(found)

        install(machine, box)
        assert not diagnose(machine).expect("ok", "units").faults
        assert not diagnose(machine).said("warning", "host")
        machine.systemctl("stop", HOOKS_ORDER)
        diagnose(machine).expect("fault", "units", f"systemctl start {HOOKS_ORDER}")
        machine.systemctl("start", HOOKS_ORDER)
        machine.add_unit(f"{HOOKS}.d/docker.conf", "[Unit]\nAfter=docker.service\n")
        diagnose(machine).expect("warning", "units", "Nomad waits for docker.service", HOOKS_ORDER)
        machine.add_unit(f"{HOOKS}.d/docker.conf", "")
        machine.add_unit(f"{DAEMON}.d/hidden.conf", "[Service]\nProtectProc=invisible\n")
        diagnose(machine).expect("warning", "host", f"ProtectProc= hides the tasks' processes from {DAEMON}")
        machine.path(f"/etc/systemd/system/multi-user.target.wants/{DAEMON}").unlink()
        machine.systemctl("daemon-reload")
        diagnose(machine).expect("warning", "units", f"{DAEMON} will not start at the next boot")

        write_secret(machine, "nomad.token", token)
        machine.run("chmod", "600", f"{ETC}/consul.token")
        machine.systemctl("stop", DAEMON, HOOKS)
        # The same agents under other names, which the shipped ordering does not know.
        for old, new in (("consul", "discovery"), ("nomad", "nomad-client")):
            unit = machine.path(f"/etc/systemd/system/{old}.service")
            text = unit.read_text()
            machine.systemctl("stop", f"{old}.service")
            unit.unlink()
            machine.add_unit(f"{new}.service", text)
            machine.systemctl("start", f"{new}.service")
        for agent in box.host.agents:
            agent.wait_ready()
        machine.enable(DRAIN)
        machine.systemctl("daemon-reload")
        found = diagnose(machine).expect("warning", "units", f"{DAEMON} is not active")
        found.expect("fault", "units", "will not drain at shutdown", "may stop before the drain has ended")
        found.expect("fault", "units", "the shutdown hook will not run", f"may not read {ETC}/consul.token")
        found.expect("fault", "units", "After=discovery.service", "Before=nomad-client.service", HOOKS_ORDER)

        machine.run("install", "-m", "600", f"{ETC}/consul.token", own := f"{ETC}/operator.token")
        found = diagnose(machine, NOMAD_TOKEN=box.nomad.reconciler_token, CONSUL_HTTP_TOKEN_FILE=own)
        assert own not in found.said("fault", "units")
        found.expect("fault", "nomad rights", "cannot drain this node")

        machine.add_unit(f"{HOOKS}.d/order.conf", "[Unit]\nBefore=nomad-client.service\n")
        machine.add_unit(f"{HOOKS_ORDER}.d/order.conf", "[Unit]\nAfter=discovery.service\n")
        assert "systemctl edit consul-reconciler-hooks" not in diagnose(machine).said("fault", "units")
        machine.add_unit("discovery.service.d/order.conf", "[Unit]\nAfter=nomad-client.service\n")
        diagnose(machine).expect("fault", "units", "in a cycle", "discovery.service")
