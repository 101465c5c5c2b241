"""Checks that no daemon goes on saying "no traffic" of an instance that serves. Faults cause true findings too."""

import contextlib
import time
from dataclasses import replace

from reconciler.model.finding import NO_TRAFFIC
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.wait import SandboxError
from tests.chaos.servers import read
from tests.chaos.truth import living_tasks
from tests.support.sandbox import docker
from tests.support.sandbox.api import Api

PATIENCE = 40  # A daemon that a fault has just let go needs a pass, and then a look.


class FalseAlarms:
    def __init__(self, world):
        self._world = world
        self.found = []
        self.reported = set()  # True or not.

    def check(self):
        """It waits only while there is a suspect."""
        suspects, ends = self._suspects(), time.monotonic() + PATIENCE
        while suspects and time.monotonic() < ends:
            time.sleep(2)
            suspects = {key: detail for key, detail in self._suspects().items() if key in suspects}
        self.found += [f"{name} says of {entry}: {detail}" for (name, entry), detail in suspects.items()]

    def _suspects(self):
        suspects = {}
        for name, daemon in self._world.daemons.items():
            with contextlib.suppress(ApiError, SandboxError):
                status = Api(f"http://{daemon.address}", timeout=5).get("/v1/status", limit=1000)
                rows = [row for part in ("findings", "leftovers") for row in status[part]["rows"]]
                for row in (row for row in rows if row["reason"] in NO_TRAFFIC):
                    self.reported.add((row["id"], row["reason"]))
                    if self._serves(row):
                        suspects[name, row["id"]] = row["detail"]
        return suspects

    def _serves(self, row):
        sandbox, host = self._world.sandbox, self._world.hosts.get(row["node"])
        if host is None or row["allocation"] not in living_tasks(sandbox):
            return False
        if row["kind"] == "service":
            listed = sandbox.consul.catalog(host.name).get(row["id"])
            on_agent = replace(host.consul.api, timeout=3).get("/v1/agent/checks").values()
            both = (on_agent, read(sandbox.consul, f"/v1/health/node/{host.name}"))
            own = [{(c["CheckID"], c["Status"]) for c in checks if c["ServiceID"] == row["id"]} for checks in both]
            statuses = {c["Status"] for c in both[1] if c["ServiceID"] in ("", row["id"])}
            if own[0] != own[1] or statuses != {"passing"} or (row["reason"] == "check_missing" and not own[0]):
                return False
        else:
            listed = next(
                (r for r in read(sandbox.nomad, f"/v1/service/{row['service']}") if r["ID"] == row["id"]), None
            )
        if not listed or not listed["Port"] or row["service"].startswith("udp"):
            return bool(listed)
        url = f"http://{listed['Address']}:{listed['Port']}/"
        with contextlib.suppress(SandboxError):
            return host.machine.run("timeout", "3", docker.BUSYBOX, "wget", "-qO-", url) == row["allocation"]
        return False
