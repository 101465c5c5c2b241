"""What the commands and the daemon say of traffic, and jobs whose faults a test can switch."""

import json
import socket
from contextlib import closing

from reconciler.model.finding import NO_TRAFFIC
from tests.support.sandbox.jobs import SECOND
from tests.support.wait import eventually, retry_unless

NO_DEPLOYMENT = {"MaxParallel": 0}
PATIENCE = 120


def reported(result):
    """By service, of `plan --json` or `explain --json`."""
    found = (*result.json["findings"], *result.json["leftovers"])
    return {finding["service"]: finding for finding in found if finding["reason"] in NO_TRAFFIC}


def on_the_page(daemon):
    document = json.loads(daemon.get("/v1/status?limit=1000")[1])
    rows = (*document["findings"]["rows"], *document["leftovers"]["rows"])
    return {row["service"]: row for row in rows if row["reason"] in NO_TRAFFIC}


def reasons(findings):
    return {name: finding["reason"] for name, finding in findings.items()}


def planned(cli, expected, *flags):
    """Waits until `plan` gives exactly these reasons, and returns the findings."""

    def matches():
        result = cli("plan", "--json", *flags)
        assert result.code != 2, result
        retry_unless(result.code == 0 and reasons(reported(result)) == expected, reported(result) or result)
        return [reported(result)]

    return eventually(matches, f"plan to report {expected}", timeout=PATIENCE, interval=1)[0]


def shown(daemon, expected):
    def matches():
        found = on_the_page(daemon)
        retry_unless(reasons(found) == expected, found)
        return [found]

    return eventually(matches, f"the daemon to report {expected}", timeout=PATIENCE)[0]


def steps(cli, service, *flags):
    """The steps of the service's only instance, by name."""
    [instance] = cli("explain", service, "--json", *flags).json["instances"]
    return {step["step"]: step for step in instance["steps"]}


def takes_traffic(cli, service):
    def all_do():
        result = cli("explain", service, "--json")
        retry_unless(result.json["taking_traffic"] == len(result.json["instances"]) > 0, result.json["instances"])
        return True

    return eventually(all_do, f"{service} to take traffic", timeout=PATIENCE, interval=1)


def check(name, kind="tcp", **fields):
    return {"Name": name, "Type": kind, "Interval": SECOND, "Timeout": SECOND, **fields}


def port_of(box, allocation, label):
    ports = box.nomad.api.get(f"/v1/allocation/{allocation['ID']}")["AllocatedResources"]["Shared"]["Ports"]
    return next(port["Value"] for port in ports if port["Label"] == label)


def listening(port):
    """Makes a TCP check of that port pass."""
    return closing(socket.create_server(("127.0.0.1", port), backlog=1024))


def replace_allocation(box, job):
    """`nomad alloc stop`."""
    [old] = box.nomad.allocations(job, "running")
    box.nomad.api.put(f"/v1/allocation/{old['ID']}/stop")
    eventually(lambda: [a for a in box.nomad.allocations(job, "running") if a["ID"] != old["ID"]], timeout=PATIENCE)
