"""The Dockerfile's image on a real Docker, alone and as the Nomad job, by the commands of docs/containers.md.

Debian with its own Python stands in for the base image, and a folder of wheels for PyPI.
"""

import json
import shutil
from contextlib import closing

import pytest

from tests.support.catalog import stale
from tests.support.certificates import NAMES, make_tls
from tests.support.cli import ROOT
from tests.support.cluster_scope import finished_allocation
from tests.support.ghosts import make_nomad_ghost
from tests.support.manual import examples, run_script
from tests.support.needs import needs, needs_containers
from tests.support.policies import policy
from tests.support.sandbox import images, network
from tests.support.sandbox.api import Api
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.sandbox.jobs import shaped_job
from tests.support.wait import eventually

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

IMAGE = "consul-reconciler:local"
JOB = {"ID": "consul-reconciler"}
BUILD, PLAN = examples("containers.md", "Image")[0].splitlines()
# The examples use the agents' usual ports, which is safe in a sandbox with a network of its own.
NOMAD_PORT = {"ports": {"http": 4646}}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    needs_containers()
    needs("debootstrap")
    images.download()
    path = tmp_path_factory.mktemp("image") / "image.tar"
    with closing(Sandbox(Layout(containers=True, consul=False, nomad=False))) as box:
        box.host.boot()
        images.import_python(box.host.machine)
        run_script(box.host.machine, f"{BUILD}\ndocker save --output {path} {IMAGE}")
    yield path
    path.unlink()


def test_the_image_plans_and_its_daemon_removes_only_the_stale_entry(archive, new_sandbox):
    box = new_sandbox(containers=True, consul_config={"ports": {"http": 8500}}, client_config=NOMAD_PORT)
    machine = box.host.machine
    machine.run("docker", "load", "--input", str(archive))
    live = box.entries(*box.run_job(shaped_job("docker_ports")))
    ghost = make_nomad_ghost(box, f"_nomad-task-{finished_allocation(box)}-server-old-http", "old")
    env = {
        "CONSUL_HTTP_TOKEN": box.consul.create_token(policy("consul-node")).secret,
        "NOMAD_TOKEN": box.nomad.create_token(policy("nomad-read")).secret,
    }
    assert "allocation_finished" in run_script(machine, PLAN, env=env, codes=[3])

    run_script(machine, PLAN.replace("--rm", "--detach --name daemon").removesuffix(" plan"), env=env)
    daemon = Api(f"http://{machine.address}:9746")
    eventually(lambda: daemon.get("/health")["status"] == "ok" and ghost not in box.consul.catalog("host1"))
    assert live <= box.consul.catalog("host1").keys()
    assert machine.run("docker", "exec", "daemon", "id", "-u") == "10001\n"

    machine.run("docker", "stop", "--time=60", "daemon")
    assert machine.run("docker", "wait", "daemon") == "0\n"
    history = machine.run("docker", "run", "--volumes-from=daemon", IMAGE, "history", "--json")
    assert [(record["id"], record["outcome"]) for record in json.loads(history)["records"]] == [(ghost, "removed")]


def test_the_nomad_job_works_under_docker_with_mutual_tls(archive, new_sandbox, tmp_path):
    tls = make_tls(tmp_path / "tls", names=(*NAMES, *network.ADDRESSES))
    ports = {"consul_config": {"ports": {"https": 8501}}, "client_config": NOMAD_PORT}
    box = new_sandbox(hosts=2, containers=True, tls=tls, **ports)
    for host in box.hosts:
        host.machine.run("docker", "load", "--input", str(archive))
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    (tmp_path / "nomad").symlink_to(box.nomad.binary)
    for agent in ("consul", "nomad"):
        for name in ("ca", "cert", "key"):
            shutil.copy(getattr(tls, f"{name}_file"), tmp_path / f"{agent}-{name}.pem")
    operator = box.environment() | {"NOMAD_TOKEN": box.nomad.management_token}
    operator["PATH"] = f"{tmp_path}:{box.host.machine.environment['PATH']}"

    def run(script, **options):
        return run_script(box.host.machine, script, cwd=tmp_path, env=operator, **options)

    def issue_tokens():
        consul, nomad = box.consul.create_token(policy("consul-cluster")), box.nomad.create_token(policy("nomad-read"))
        (tmp_path / "consul.token").write_text(f"{consul.secret}\n")
        (tmp_path / "nomad.token").write_text(f"{nomad.secret}\n")
        return consul, nomad

    def replicas():
        return [allocation["ID"] for allocation in box.nomad.allocations(JOB, "running")]

    def removed():
        answers = (run(f"{history} --json".replace("ALLOCATION", replica)) for replica in replicas())
        return {record["id"] for answer in answers for record in json.loads(answer)["records"]}

    put, start = examples("containers.md", "With TLS")[0].replace("\\\n", "").replace("IMAGE", IMAGE).splitlines()
    history, plan = examples("containers.md", "Commands in a replica")[0].splitlines()
    old_tokens, finished = issue_tokens(), finished_allocation(box)
    first = stale(box, finished, "web")
    run(f"{put}\n{start}")  # Returns once both replicas pass their check.
    eventually(lambda: not box.consul.catalog("rack1"), "the leader to remove the entry")
    assert removed() == {first}

    # An update replaces the allocations, which take the state along.
    before = replicas()
    run(start.replace("-var", """-var 'settings=exclude = { services = ["legacy-*"] }' -var""", 1))
    assert len(replicas()) == 2 and not set(before) & set(replicas())
    excluded = stale(box, finished, "legacy-web")
    report = json.loads(run(f"{plan} --json".replace("ALLOCATION", replicas()[0]), codes=[0, 3]))
    reasons = {finding["id"]: finding["reason"] for finding in report["findings"]}
    assert (report["scope"], report["complete"], reasons[excluded]) == ("cluster", True, "excluded")

    issue_tokens()
    run(put.replace(" put ", " put -force "))
    box.consul.revoke(old_tokens[0])
    box.nomad.revoke(old_tokens[1])
    second = stale(box, finished, "web")
    eventually(lambda: set(box.consul.catalog("rack1")) == {excluded}, "a removal with the new tokens", timeout=120)
    assert removed() == {first, second}
    states = [allocation["TaskStates"]["reconciler"] for allocation in box.nomad.allocations(JOB, "running")]
    assert [state["Restarts"] for state in states] == [0, 0]
    assert len(box.consul.api.get("/v1/health/service/consul-reconciler")) == 2
