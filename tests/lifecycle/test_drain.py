"""`drain` on real agents. There is one client, so only Nomad's deadline ends the drain of a job with several."""

import contextlib
import os
import pty
import signal
import subprocess

import pytest

from reconciler.sandbox.consul import NOMAD_POLICY
from tests.support.observer import Observer
from tests.support.sandbox.jobs import SECOND, web_job
from tests.support.systemd_agents import NODE_WRITE
from tests.support.wait import eventually


@pytest.fixture(scope="module")
def box(new_module_sandbox, nomad_version):
    return new_module_sandbox(nomad_version=nomad_version)


@pytest.fixture
def drain(box, new_cli):
    return new_cli(box, env={"NOMAD_TOKEN": box.nomad.create_token(NODE_WRITE).secret})


@pytest.fixture
def seen(box):
    return Observer(box.host.consul)


@pytest.fixture
def run(box):
    """Runs a job and gives its entries. Afterwards the node is empty and eligible."""
    jobs = []

    def run(job):
        jobs.append(job)
        if job["Type"] == "service":  # Nomad would move nothing until it had been healthy for 10 seconds.
            soon = {"MinHealthyTime": 0, "HealthCheck": "task_states"}
            job["TaskGroups"][0] |= {"Update": soon, "Migrate": soon}
        return box.entries(*box.run_job(job))

    yield run
    for job in jobs:
        box.nomad.stop_job(job)
    set_drain(box, None, MarkEligible=True)
    set_nomads_rights(box, NOMAD_POLICY)
    eventually(lambda: not any(box.nomad.allocations(job, "running") for job in jobs))


def set_drain(box, spec, **fields):
    box.nomad.api.put(f"/v1/node/{box.host.nomad.node_id}/drain", {"DrainSpec": spec, **fields})


def set_nomads_rights(box, rules):
    path = f"/v1/acl/policy/{box.host.nomad.consul_token.policy}"
    box.consul.api.put(path, {"Name": box.consul.api.get(path)["Name"], "Rules": rules})


def stop_nomad_from_deregistering(box):
    set_nomads_rights(
        box, NOMAD_POLICY.replace('service_prefix "" { policy = "write"', 'service_prefix "" { policy = "read"')
    )


def test_drain_waits_out_the_shutdown_delay_and_removes_what_nomad_leaves(box, drain, run, seen):
    web, system = web_job(), web_job(Type="system")
    web["TaskGroups"][0]["ShutdownDelay"] = 2 * SECOND
    entries = run(web) | run(system)
    stop_nomad_from_deregistering(box)

    result = drain("drain", "--json")
    assert result.code == 0 and result.verdicts(entries) == {("remove", "allocation_finished")}
    assert not entries & seen.anywhere()
    assert [len(box.nomad.allocations(job, "complete")) for job in (web, system)] == [1, 1]
    assert result.seconds >= 2 and "ended=2 allocations=2" in result.stderr
    assert box.host.nomad.node()["SchedulingEligibility"] == "ineligible"


def test_ignore_system_leaves_system_jobs_and_a_terminal_gets_a_bar(box, drain, run, seen):
    going, staying = run(web_job(count=2)), run(web_job(Type="system"))
    master, terminal = pty.openpty()
    arguments = ("drain", "--ignore-system", "--drain-deadline", "1s")
    with drain.popen(*arguments, env={"TERM": "xterm"}, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(master, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while data := screen.read(4096):
                shown += data
    assert process.returncode == 0 and b"Draining" in shown and b"2/2" in shown
    assert not going & seen.anywhere() and staying <= seen.everywhere()


def test_a_running_drain_is_followed_not_replaced_and_outlives_the_command(box, drain, run, seen):
    entries = run(web_job(count=2))
    set_drain(box, {"Deadline": 3600 * SECOND}, Meta={"message": "kernel upgrade"})
    before = box.host.nomad.node()

    late = drain("drain", "--drain-deadline", "1s", "--deadline", "3s", env={"NOMAD_TOKEN": box.nomad.reconciler_token})
    assert late.code == 1 and "the drain goes on in Nomad" in late.stderr
    with following(drain) as process:
        process.send_signal(signal.SIGINT)
        assert "a drain goes on in Nomad" in process.stderr.read() and process.wait() == 1
    after = box.host.nomad.node()
    assert (after["DrainStrategy"], after["LastDrain"]) == (before["DrainStrategy"], before["LastDrain"])

    with following(drain) as process:
        set_drain(box, None)
        assert "the drain was cancelled" in process.stderr.read() and process.wait() == 1
    assert entries & seen.everywhere()


@contextlib.contextmanager
def following(drain):
    with drain.popen("drain", stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            assert any("draining" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


def test_nothing_is_drained_in_a_dry_run_without_the_right_or_from_another_host(box, drain, run, seen):
    entries = run(web_job())
    dry = drain("drain", "--dry-run")
    assert dry.code == 0 and "would be drained" in dry.stderr and "allocations=1" in dry.stderr
    denied = drain("drain", env={"NOMAD_TOKEN": box.nomad.reconciler_token})
    assert denied.code == 1 and 'node { policy = "write" }' in denied.stderr

    # NOMAD_ADDR names a client, but not one of the host whose Consul agent this is.
    elsewhere = drain("drain", env={"CONSUL_HTTP_ADDR": box.add_host(nomad=False).consul.url})
    assert elsewhere.code == 1 and "no ready Nomad client runs on this host" in elsewhere.stderr
    assert box.host.nomad.node()["SchedulingEligibility"] == "eligible" and entries <= seen.everywhere()


def test_a_node_is_drained_while_its_consul_is_down_but_that_is_no_success(box, drain, run):
    run(web := web_job())
    result = drain("drain", env={"CONSUL_HTTP_ADDR": f"127.0.0.1:{box.ports.one()}"})
    assert result.code == 1 and "connection refused" in result.stderr
    assert box.nomad.allocations(web, "complete")


def test_the_daemon_cleans_up_after_a_drain_that_someone_else_starts(box, drain, run, seen):
    entries = run(web_job())
    daemon = drain.daemon("--interval", "1h")
    stop_nomad_from_deregistering(box)
    set_drain(box, {"Deadline": -1})
    eventually(lambda: all(f"id={entry} reason=allocation_finished" in daemon.log for entry in entries))
    assert not entries & seen.anywhere()
