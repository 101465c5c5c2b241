"""What `doctor --jobs` says of the right to signal and restart."""

import pytest

from tests.doctor.diagnosis import diagnose, unique
from tests.jobs.templates.declaring import declare, hup, template
from tests.support.policies import policy, without
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import group, job, task
from tests.support.wait import eventually

NEEDED = 'namespace "default" { capabilities = ["read-job", "alloc-lifecycle"] }'


@pytest.fixture
def running(cluster, tmp_path):
    """A task that writes down its workload identity, and a declared job that would signal it."""
    name, identity = unique("sleeper"), tmp_path / "identity"
    script = f'printf %s "$NOMAD_TOKEN" >{identity}.new && mv {identity}.new {identity} && exec sleep 600'
    spec = job(name, group(tasks=[task(command=["/bin/sh", "-c", script], Identity={"Env": True})]))
    [allocation] = cluster.run_job(spec)
    eventually(identity.exists, "the task to start")
    (tmp_path / "out").write_text("old")
    declare(tmp_path / "jobs", "edge", "nomad", {"job": name, "task": "server"}, hup(tmp_path / "out", data="new"))
    yield name
    # The servers learn of events late, but in order: once they show the stop, they show any signal before it.
    cluster.nomad.stop_job(spec)
    cluster.nomad.wait_for(spec, "complete", 1)
    events = cluster.nomad.api.get(f"/v1/allocation/{allocation['ID']}")["TaskStates"]["server"]["Events"]
    assert not {"Signaling", "Restart Signaled"} & {event["Type"] for event in events}


def test_a_token_that_cannot_signal_is_a_fault_whose_fix_is_enough(cluster, cli, running, tmp_path):
    with Proxy(cluster.host.nomad) as proxy:
        found = diagnose(cli, "--jobs", tmp_path / "jobs", NOMAD_ADDR=proxy.url)
        found.expect("fault", "signals", "cannot signal and restart edge/g/t", f"add to its policy: {NEEDED}")
        assert found.expect("fault", "edits", 'path "consul-reconciler/rollouts/*"').faults == {"signals", "edits"}

        others = without(
            'namespace "*" { capabilities = ["read-job", "alloc-lifecycle"] }', "nomad-read", "nomad-edits"
        )
        token = cluster.nomad.create_token(others + NEEDED).secret
        found = diagnose(cli, "--jobs", tmp_path / "jobs", NOMAD_ADDR=proxy.url, NOMAD_TOKEN=token)
        assert not found.expect("ok", "signals", "edge/g/t").faults
        assert proxy.count("/signal") == proxy.count("/restart") == 0
    refused = cli("render", "--jobs", tmp_path / "jobs")
    assert f"the Nomad token may not signal the task; add to its policy: {NEEDED}" in refused.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    "rules",
    [
        'namespace "*" { policy = "write" }',
        'namespace "*" { policy = "write" }\nnamespace "default" { policy = "read" }',
        'namespace "*" { policy = "write" }\nnamespace "def*" { policy = "read" }',
        'namespace "d*" { policy = "read" }\nnamespace "*fault" { policy = "write" }',
        'namespace "default*" { policy = "write" }\nnamespace "default" { policy = "read" }',
        'namespace "other" { policy = "write" }',
    ],
)
def test_doctor_reads_a_policy_as_nomad_does(cluster, cli, running, tmp_path, rules):
    token = cluster.nomad.create_token(policy("nomad-read") + rules).secret
    [allocation] = cluster.nomad.api.get(f"/v1/job/{running}/allocations")
    with pytest.raises(Exception, match=r"Permission denied|Task not found") as answer:
        path = f"/v1/client/allocation/{allocation['ID']}/signal"
        cluster.nomad.api.using(token).put(path, {"Task": "absent", "Signal": "SIGHUP"})
    status = "fault" if "denied" in str(answer.value) else "ok"
    diagnose(cli, "--jobs", tmp_path / "jobs", NOMAD_TOKEN=token).expect(status, "signals")


def test_a_workload_identity_is_tried_on_a_task_that_cannot_exist(cluster, cli, running, tmp_path):
    def with_rules(rules):
        attached = {"Name": running, "Rules": rules, "JobACL": {"Namespace": "default", "JobID": running}}
        cluster.nomad.api.put(f"/v1/acl/policy/{running}", attached)
        return lambda: diagnose(cli, "--jobs", tmp_path / "jobs", NOMAD_TOKEN=(tmp_path / "identity").read_text())

    with_rules(policy("nomad-read"))().expect("fault", "signals", NEEDED)
    allowed = with_rules(policy("nomad-read") + NEEDED)
    eventually(lambda: allowed().expect("ok", "signals"), "the client to learn of the policy")


@pytest.mark.full
def test_a_missing_command_is_a_fault_and_a_template_that_signals_nothing_needs_no_right(cli, tmp_path):
    jobs, ran = tmp_path / "jobs", tmp_path / "ran"
    declare(jobs, "a", "command", {"running": ["true"], "signal": ["no-such-program"]}, hup(tmp_path / "a", data="x"))
    declare(jobs, "b", "command", {"running": ["true"], "signal": ["touch", str(ran)]}, hup(tmp_path / "b", data="x"))
    declare(jobs, "c", "nomad", {"job": "absent", "task": "t"}, template(tmp_path / "c", data="x"))
    found = diagnose(cli, "--jobs", jobs).expect("skipped", "signals", "b/g/t")
    assert found.said("fault", "signals").startswith("a/g/t: no-such-program cannot be run")
    assert "c/g/t" not in found.said("fault", "signals") and not ran.exists()
