"""One edit of HAProxy's rules on three clients, by `apply` and by `nomad job run`.

The job is deploy/nomad/haproxy.nomad.hcl as shipped, under Docker, with Consul, workload identity and ACLs. Both ways
follow its `update` block: one client at a time, and 5 s of health after each. The clock runs from the command's start
until the last client answers with the new rule, polling every 20 ms. Meanwhile two threads send each client a request
every 10 ms, straight to its port. Needs root.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack

from benchmarks.table import Row
from reconciler.sandbox.wait import until
from tests.jobs.apply.haproxy import PORT, SPEC, Haproxy
from tests.jobs.templates.traffic import Traffic
from tests.support.sandbox.cluster import Layout, Sandbox

EDITS = 3


def timed(haproxy: Haproxy, version: str, edit: Callable[[ExitStack], object]) -> tuple[float, int]:
    """Returns the seconds, and the requests that failed."""
    with ExitStack() as stack:
        streams = [stack.enter_context(Traffic(PORT, host.address, may_fail=True)) for host in haproxy.box.hosts]
        started = time.monotonic()
        edit(stack)
        until(
            lambda: set(haproxy.versions()) == {version},
            "the last client",
            timeout=300,
            interval=0.02,
            tolerate=(OSError,),
        )
        seconds = time.monotonic() - started
    return seconds, sum(len(stream.failures) for stream in streams)


def run() -> list[Row]:
    with Sandbox(Layout(hosts=3, containers=True, workload_identity=True)) as box, ExitStack() as outer:
        haproxy = Haproxy(box, outer)
        operator = haproxy.operator

        def deployment_ends() -> None:
            path = f"/v1/job/{SPEC['ID']}/deployment"
            until(lambda: box.nomad.api.get(path)["Status"] == "successful", "the deployment", timeout=300)

        def by_nomad(version: str) -> tuple[float, int]:
            result = timed(haproxy, version, lambda _: operator.nomad("job", "run", "-detach", haproxy.write(version)))
            deployment_ends()
            return result

        def by_apply(version: str) -> tuple[float, int]:
            with (box.folder / "apply.log").open("w") as log:
                file = haproxy.write(version)
                return timed(haproxy, version, lambda stack: stack.enter_context(operator.start_applying(file, log)))

        haproxy.run_backends(1)
        haproxy.run("first")
        deployment_ends()
        theirs = [by_nomad(f"nomad{number}") for number in range(EDITS)]
        for host in box.hosts:
            haproxy.start_daemon(host)
        until(lambda: operator.apply(haproxy.file, "--yes").code == 0, "the daemons")
        ours = [by_apply(f"apply{number}") for number in range(EDITS)]

    own, other = (statistics.median(seconds for seconds, _ in each) for each in (ours, theirs))
    own_failed, other_failed = (sum(failed for _, failed in each) for each in (ours, theirs))
    what, nomad = f"From `apply` to the last of three allocations reloaded, median of {EDITS}", "nomad job run"
    return [
        Row(what, "s", own, other, nomad, "ratio under 1", own < other),
        Row(f"Requests that failed in those {EDITS} edits", "", own_failed, other_failed, nomad, "0", own_failed == 0),
    ]
