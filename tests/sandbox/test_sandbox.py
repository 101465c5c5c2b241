"""The other tests are only as good as the faults that the sandbox injects."""

import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from reconciler.sandbox import binaries, processes
from reconciler.sandbox.api import ApiError
from reconciler.sandbox.ports import Ports
from reconciler.sandbox.wait import SandboxError
from tests.support.certificates import make_tls
from tests.support.cli import ROOT
from tests.support.observer import Observer
from tests.support.proxy import Proxy, cut, rewrite
from tests.support.sandbox.api import Api
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually


def serves(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def test_a_task_survives_its_agent_but_not_a_later_power_cut(new_sandbox, nomad_version):
    box = new_sandbox(nomad_version=nomad_version)
    entry, _ = box.entries(*box.run_job(web_job()))
    port = Observer(box.host.consul).catalog()[entry]["Port"]
    eventually(lambda: serves(port))

    box.host.nomad.restart(new_port=True)
    assert serves(port)

    box.host.nomad.power_cut()
    assert not serves(port)


@pytest.mark.slow
def test_nothing_outlives_a_killed_owner():
    script = (
        "from tests.support.sandbox.cluster import *; box = Sandbox(Layout(nomad=False)).start();"
        "print(box.folder, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        folder = Path(owner.stdout.readline().decode().strip())
        assert processes.marked(folder)
        owner.kill()
    eventually(lambda: not processes.marked(folder) and not folder.exists())


def test_blocks_of_ports_never_overlap():
    with closing(Ports()) as first, closing(Ports()) as second:
        blocks = [ports.block() for ports in (first, second) for _ in range(20)]
    assert len(set(blocks)) == 40


def test_a_ghost_is_in_the_catalog_alone_and_the_proxy_changes_only_what_it_is_told(new_sandbox):
    box = new_sandbox(nomad=False)
    box.consul.make_ghost(box.host.consul, "ghost", "web")
    observer = Observer(box.host.consul)
    assert "ghost" in observer.catalog().keys() - observer.agent().keys()

    with Proxy(box.host.consul) as proxy:
        api = Api(proxy.url, box.consul.management_token)
        proxy.on("datacenters", rewrite(lambda names: [*names, "dc2"]))
        proxy.on("leader", cut)
        assert api.get("/v1/catalog/datacenters") == ["dc1", "dc2"]
        assert "ghost" in api.get("/v1/catalog/node/host1")["Services"]
        with pytest.raises(ApiError, match="IncompleteRead"):
            api.get("/v1/status/leader")


@pytest.mark.full
@pytest.mark.parametrize("variant", ["tls", "consul_socket", "combined"])
def test_a_job_registers_its_services_in_each_layout(new_sandbox, tmp_path, variant):
    box = new_sandbox(**{variant: make_tls(tmp_path) if variant == "tls" else True})
    assert len(box.entries(*box.run_job(web_job()))) == 2


@pytest.mark.full
def test_a_restored_or_rebuilt_server_has_forgotten_later_jobs(new_sandbox):
    box = new_sandbox(consul=False, hosts=0)
    early, late = web_job(), web_job()
    box.nomad.submit(early)
    snapshot = box.nomad.snapshot()
    box.nomad.submit(late)

    box.nomad.restore(snapshot)
    eventually(lambda: [job["ID"] for job in box.nomad.api.get("/v1/jobs")] == [early["ID"]])
    box.nomad.rebuild()
    assert box.nomad.api.get("/v1/jobs") == []
    assert box.nomad.api.using(box.nomad.reconciler_token).get("/v1/nodes") == []


@pytest.mark.full
def test_a_second_region_shares_the_catalog(new_sandbox):
    box = new_sandbox(hosts=0)
    region = box.add_region()
    box.add_host(region=region)
    assert len(box.entries(*box.run_job(web_job(), region=region))) == 2
    assert box.nomad.api.get("/v1/jobs") == []


def test_a_binary_of_ones_own_is_used_without_fetching(monkeypatch):
    monkeypatch.setenv("SANDBOX_NOMAD", sys.executable)
    assert binaries.fetch("nomad", "0.0.0") == Path(sys.executable)
    monkeypatch.setenv("SANDBOX_NOMAD", "/no/such/nomad")
    with pytest.raises(SandboxError, match="SANDBOX_NOMAD=/no/such/nomad is not a program"):
        binaries.fetch("nomad")


def test_a_missing_demo_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("SANDBOX_CONSUL", raising=False)
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(SandboxError, match=r"consul-reconciler\[demo\]"):
        binaries.fetch("consul")
