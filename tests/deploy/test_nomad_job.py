"""deploy/nomad/consul-reconciler.nomad.hcl, under `raw_exec`. test_image.py runs it under Docker."""

import json
import subprocess
import sys
from pathlib import Path

from reconciler.sandbox import processes
from tests.support.catalog import stale
from tests.support.cli import ROOT
from tests.support.cluster_scope import LOCK, finished_allocation, fleet_env
from tests.support.sandbox.api import Api
from tests.support.wait import eventually

JOB = {"ID": "consul-reconciler"}


def nomad(box, *args):
    env = processes.clean_environment() | {
        "NOMAD_ADDR": box.nomad.server.url,
        "NOMAD_TOKEN": box.nomad.management_token,
    }
    argv = [box.nomad.binary, *args]
    done = subprocess.run(argv, env=env, input="", capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def nomad_job(box, *args, **variables):
    flags = [f"-var={name}={value}" for name, value in variables.items()]
    return nomad(box, "job", *args, *flags, ROOT / "deploy/nomad/consul-reconciler.nomad.hcl")


def test_two_replicas_clean_up_hand_over_and_leave_nothing_behind(new_sandbox, nomad_version):
    box = new_sandbox(hosts=2, nomad_version=nomad_version)
    [task] = json.loads(nomad_job(box, "run", "-output"))["Job"]["TaskGroups"][0]["Tasks"]
    assert (task["Driver"], task["Config"]["image"]) == ("docker", "consul-reconciler:local")
    assert "Job validation successful" in nomad_job(box, "validate")

    env, finished = fleet_env(box), finished_allocation(box)
    tokens = {"consul_token": env["CONSUL_HTTP_TOKEN"], "nomad_token": env["NOMAD_TOKEN"]}
    box.nomad.api.put("/v1/var/nomad/jobs/consul-reconciler", {"Items": tokens})
    first, command = stale(box, finished, "web"), Path(sys.executable).with_name("consul-reconciler")
    nomad_job(
        box,
        "run",
        "-detach",
        driver="raw_exec",
        command=command,
        consul_address=env["CONSUL_HTTP_ADDR"],
        nomad_address=env["NOMAD_ADDR"],
        settings='exclude = { services = ["legacy-*"] }',
    )

    def replicas():
        """Whether each is on standby, by allocation."""
        services = [row["Service"] for row in box.consul.api.get("/v1/health/service/consul-reconciler")]
        return {s["ID"][12:48]: Api(f"http://127.0.0.1:{s['Port']}").get("/health")["standby"] for s in services}

    eventually(lambda: sorted(replicas().values()) == [False, True], "a leader and a standby")
    eventually(lambda: not box.consul.catalog("rack1"), "the leader to remove the entry")
    assert len({allocation["NodeID"] for allocation in box.nomad.wait_for(JOB, "running", 2)}) == 2
    assert not any(token in json.dumps(box.nomad.api.get("/v1/job/consul-reconciler")) for token in tokens.values())

    leader, standby = sorted(roles := replicas(), key=roles.get)
    history = json.loads(nomad(box, "alloc", "exec", leader, command, "history", "--json"))
    assert [record["id"] for record in history["records"]] == [first]
    box.nomad.api.put(f"/v1/allocation/{leader}/stop")
    eventually(lambda: replicas().get(standby) is False, "the standby to take over")
    excluded = stale(box, finished, "legacy-web")
    stale(box, finished, "web")
    eventually(lambda: set(box.consul.catalog("rack1")) == {excluded}, "the new leader to remove the entry")

    box.nomad.stop_job(JOB)
    eventually(lambda: not replicas() and not box.consul.api.get("/v1/session/list"), "services and sessions to go")
    assert not any(key.startswith(LOCK) for key in box.consul.api.get("/v1/kv/", keys=True))
