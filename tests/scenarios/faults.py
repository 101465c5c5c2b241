"""Jobs and faults that several scenarios share."""

from uuid import uuid4

from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually, retry_unless

SLEEP = ["/bin/sleep", "3600"]


def portless_job(name=None, **fields):
    """No port can speak for it. A batch job, since a deployment would move Nomad's index at a time of its own."""
    name = name or f"portless-{uuid4().hex[:8]}"
    sleeper = task(services=[service(name, None)], command=SLEEP)
    return job(name, group(tasks=[sleeper], ports=()), Type="batch", **fields)


def disarm_nomad(box, host):
    """From now on this Nomad client cannot tidy Consul, so whatever goes was removed by the reconciler."""
    box.consul.revoke(host.nomad.consul_token)


def snapshot_that_stops_no_task(box, host):
    """Restored servers that know an old allocation of a client send it an older index, so it ignores their list."""
    box.run_job(job("older", group(tasks=[task(command=SLEEP)], ports=()), host=host.name, Type="batch"))
    return box.nomad.snapshot()


def wait_status(box, allocations, *statuses):
    ids = {allocation["ID"] for allocation in allocations}

    def reached():
        found = {a["ClientStatus"] for a in box.nomad.api.get("/v1/allocations") if a["ID"] in ids}
        retry_unless(found and found <= set(statuses), found)
        return True

    eventually(reached, f"the allocations to be {' or '.join(statuses)}", timeout=120, interval=0.25)
