"""`explain` of a service that Consul does not have."""

from uuid import uuid4

import pytest

from tests.support.sandbox.jobs import SECOND, group, job, service, task
from tests.support.wait import eventually, retry_unless
from tests.traffic.reports import NO_DEPLOYMENT, planned

pytestmark = pytest.mark.full


def test_the_cause_is_named_and_so_is_a_slip(new_sandbox, new_cli):
    box = new_sandbox()
    cli, once = new_cli(box), {"Attempts": 0, "Mode": "fail"}
    crashing = task(services=[service("crash")], command=["/bin/sh", "-c", "exit 3"])
    later = {"Unlimited": True, "Delay": 3600 * SECOND, "DelayFunction": "constant"}
    box.nomad.submit(
        job("crash", group(tasks=[crashing], RestartPolicy=once, ReschedulePolicy=later, Update=NO_DEPLOYMENT))
    )
    nowhere = [{"LTarget": "${attr.kernel.name}", "Operand": "=", "RTarget": "plan9"}]
    box.nomad.submit(job("unplaced", group(services=[service("unplaced")], Constraints=nowhere)))
    template = {"DestPath": "local/go", "EmbeddedTmpl": '{{ with nomadVar "nomad/jobs/waiting" }}{{ end }}'}
    box.nomad.submit(job("waiting", group(tasks=[task(services=[service("waiting")], Templates=[template])])))
    box.run_job(job("shop", group(services=[service("shop")])))

    def names_the_exit():
        result = cli("explain", "crash")
        retry_unless('is not replaced yet, and Nomad said "Exit Code: 3"' in result.stderr, result)
        return True

    eventually(names_the_exit)
    assert "cannot be placed: 1 node fails the constraint" in cli("explain", "unplaced").stderr
    for slip in ("shpo", "Shop", "shop.service.consul"):
        assert "did you mean the service 'shop'?" in cli("explain", slip).stderr

    allocation = planned(cli, {"waiting": "task_waiting"})["waiting"]["allocation"]
    assert "Missing: nomad.var" in cli("explain", allocation[:8]).stdout
    refused = cli("explain", "waiting", env={"NOMAD_TOKEN": str(uuid4())})
    assert refused.code == 1 and "token" in refused.stderr
