"""The jobs, and what their operators and their bugs do to them."""

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace

from reconciler.sandbox import processes
from reconciler.sandbox.jobs import SECOND, group, job, service, task
from tests.chaos.truth import living_tasks

HOSTS = ("host1", "host2", "host3")
JOBS = ("web", "canary", "udp", "lingering", "edge", "system")
_SOON = {"MaxParallel": 3, "HealthCheck": "task_states", "MinHealthyTime": SECOND}


@dataclass
class Spec:
    name: str
    count: int = 3
    version: int = 0
    service_version: int = 0

    def job(self, nomad_version):
        name, udp = self.name, self.name == "udp"
        server = task(
            services=[service(f"{name}-v{self.service_version}", check=None if udp else "tcp")],
            tcp=[] if udp else ["http"],
            udp=["http"] if udp else [],
            Env={"VERSION": str(self.version)},
            ShutdownDelay=2 * SECOND if name == "lingering" else 0,
        )
        restarts = {"Attempts": 1, "Delay": SECOND, "Interval": 60 * SECOND, "Mode": "fail"}
        app = group(tasks=[server], services=[service(f"{name}-group")], RestartPolicy=restarts)
        if name == "system":
            return job(name, app, Type="system")
        app |= {"Count": self.count, "Update": _SOON, "Migrate": _SOON}
        app["Spreads"] = [{"Attribute": "${node.unique.name}", "Weight": 100}]
        app["ReschedulePolicy"] = {"Delay": 5 * SECOND, "DelayFunction": "constant", "Unlimited": True}
        if name == "canary":
            app["Update"] = _SOON | {"Canary": 1, "AutoPromote": True}
        # Its allocations become `unknown`, not `lost`.
        if name == "edge" and nomad_version >= (1, 8):
            app["Disconnect"] = {"LostAfter": 60 * SECOND}
        elif name == "edge":
            app["MaxClientDisconnect"] = 60 * SECOND
        return job(name, app)


class Workload:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.specs = {name: Spec(name) for name in JOBS}
        # An operator gives up quickly on a Nomad that does not answer.
        self.api = replace(sandbox.nomad.api, timeout=2)

    def job(self, name):
        return self.specs[name].job(self.sandbox.nomad.version)

    def submit(self, name):
        self.api.put("/v1/jobs", {"Job": self.job(name)})

    def deploy(self, name, rng):
        self.specs[name].version += 1
        self.submit(name)

    def scale(self, name, rng):
        self.specs[name].count = rng.randint(1, 5)
        self.submit(name)

    def rename_service(self, name, rng):
        self.specs[name].service_version += 1
        self.submit(name)

    def stop(self, name, rng):
        self.api.delete(f"/v1/job/{name}", purge=rng.random() < 0.5)

    def crash(self, name, rng):
        pids = {task.pid for task in living_tasks(self.sandbox).values() if task.job == name}
        processes.send(pids, signal.SIGKILL)

    def drain(self, name, rng):
        node = self.sandbox.hosts[HOSTS.index(name)].nomad.node_id
        self.api.put(f"/v1/node/{node}/drain", {"DrainSpec": {"Deadline": 4 * SECOND}})

    def end_drains(self):
        api = self.sandbox.nomad.api
        for node in api.get("/v1/nodes"):
            if node["Drain"]:
                api.put(f"/v1/node/{node['ID']}/drain", {"DrainSpec": None, "MarkEligible": True})
            elif node["SchedulingEligibility"] != "eligible":
                api.put(f"/v1/node/{node['ID']}/eligibility", {"Eligibility": "eligible"})

    def submit_all(self):
        for name in JOBS:
            self.sandbox.nomad.submit(self.job(name))


@dataclass(frozen=True)
class Change:
    act: Callable
    targets: tuple[str, ...] = JOBS


CHANGES = {
    "deploy": Change(Workload.deploy),
    "scale": Change(Workload.scale),
    "rename_service": Change(Workload.rename_service),
    "stop": Change(Workload.stop),
    "crash": Change(Workload.crash),
    "drain": Change(Workload.drain, HOSTS),
}
