"""The jobs, and what their operators and their bugs do to them."""

import contextlib
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from reconciler.sandbox import processes
from tests.chaos.truth import living_tasks
from tests.support.sandbox.jobs import SECOND, group, job, service, shaped_group, task

HOSTS = ("host1", "host2", "host3")
# Each job's shape. "udp" is raw_exec with a UDP port and no check. "native" is in Nomad's own registry.
SHAPES = {
    "web": "docker_ports",
    "canary": "exec",
    "udp": "udp",
    "lingering": "bridge",
    "mesh": "alloc_address",
    "edge": "no_port",
    "system": "raw_exec",
    "native": "exec",
}
JOBS = tuple(SHAPES)
_SOON = {"MaxParallel": 3, "HealthCheck": "task_states", "MinHealthyTime": SECOND}


def _most(name):
    """Starting a container takes several times the CPU of starting a process."""
    return 3 if SHAPES[name] in ("exec", "udp") else 2


def _group(name):
    if name == "native":
        app = shaped_group(SHAPES[name], name)
        for registered in (*app["Services"], *app["Tasks"][0]["Services"]):
            registered["Provider"] = "nomad"
        return app
    if SHAPES[name] != "udp":
        return shaped_group(SHAPES[name], name)
    return group(tasks=[task(services=[service(name)], tcp=[], udp=["http"])], services=[service(f"{name}-group")])


@dataclass
class Spec:
    name: str
    count: int
    version: int = 0
    service_version: int = 0

    def job(self, nomad_version):
        name, app = self.name, _group(self.name)
        (server,) = app["Tasks"]
        server["Env"] = {"VERSION": str(self.version)}
        # In bridge mode the group has all the services.
        owner = server if server["Services"] else app
        owner["Services"][0]["Name"] = f"{name}-v{self.service_version}"
        if name == "lingering":
            owner["ShutdownDelay"] = 2 * SECOND
        app["RestartPolicy"] = {"Attempts": 1, "Delay": SECOND, "Interval": 60 * SECOND, "Mode": "fail"}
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
        self.specs = {name: Spec(name, _most(name) - 1) for name in JOBS}

    @property
    def api(self):
        """An operator gives up quickly on a Nomad that does not answer."""
        nomad = self.sandbox.nomad
        return replace((nomad.reachable or nomad.servers)[0].api, timeout=2)

    def job(self, name):
        return self.specs[name].job(self.sandbox.nomad.version)

    def submit(self, name):
        self.api.put("/v1/jobs", {"Job": self.job(name)})

    def deploy(self, name, rng):
        self.specs[name].version += 1
        self.submit(name)

    def scale(self, name, rng):
        self.specs[name].count = rng.randint(1, _most(name))
        self.submit(name)

    def rename_service(self, name, rng):
        self.specs[name].service_version += 1
        self.submit(name)

    def stop(self, name, rng):
        self.api.delete(f"/v1/job/{name}", purge=rng.random() < 0.5)

    def crash(self, name, rng):
        for pid in set().union(*living_tasks(self.sandbox).values()):
            with contextlib.suppress(OSError):
                if f"NOMAD_JOB_NAME={name}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    processes.send({pid}, signal.SIGKILL)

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
        api = self.sandbox.nomad.api
        for name in JOBS:
            api.put("/v1/jobs", {"Job": self.job(name)})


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
