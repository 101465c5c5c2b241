"""Hosts that are machines of their own, with Docker, CNI bridges and `exec`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from reconciler.sandbox import processes
from tests.support.cli import ROOT
from tests.support.needs import needs_containers
from tests.support.observer import Observer
from tests.support.proxy import Proxy
from tests.support.sandbox import cgroups
from tests.support.sandbox.jobs import SHAPES, shaped_job
from tests.support.unprivileged import BOOT_ID
from tests.support.wait import eventually


def answer(host, service):
    url = f"http://{service['Address']}:{service['Port']}/"
    return host.machine.run("busybox", "wget", "-q", "-O", "-", url)


def leftovers(folder):
    groups = [path for own in cgroups.hierarchies().values() for path in own.glob(f"{folder.name}-*")]
    return [*groups, *processes.marked(folder), *filter(Path.exists, [folder])]


@pytest.mark.full
def test_every_shape_serves_outlives_its_client_and_dies_in_a_power_cut(new_sandbox, new_cli, nomad_version):
    outside = Path("/proc/thread-self/ns/net").readlink()
    box = new_sandbox(containers=True, nomad_version=nomad_version)
    host, jobs = box.host, {shape: shaped_job(shape) for shape in SHAPES}
    for job in jobs.values():
        box.nomad.submit(job)
    allocations = {shape: box.run_job(job)[0] for shape, job in jobs.items()}
    services = Observer(host.consul).agent()
    for shape, allocation in allocations.items():
        first, _ = box.entries(allocation)
        if shape != "no_port":
            eventually(lambda a=allocation, e=first: answer(host, services[e]) == a["ID"], f"{shape} to serve")
    ids = {allocation["ID"] for allocation in allocations.values()}
    assert host.tasks().keys() == ids

    daemon = new_cli(box, host).daemon()
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    assert re.search(r"Uid:\t[1-9]", status) and "CapEff:\t0000000000000000" in status
    with Proxy(host.consul) as proxy:
        plan = new_cli(box, host, hidepid=True)("plan", "--json", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert plan.findings.keys() >= box.entries(*allocations.values())

    node_id, boot_id = host.nomad.node_id, host.machine.run("cat", BOOT_ID)
    host.nomad.forget()
    host.kill_tasks(allocations["bridge"]["ID"])
    host.nomad.start()
    assert host.nomad.node_id != node_id
    assert host.tasks().keys() == ids - {allocations["bridge"]["ID"]}

    box.nomad.purge_node(node_id)  # Or the next job might be placed there.
    host.power_cut()
    assert not host.tasks() and not daemon.running
    host.start()
    assert host.machine.run("cat", BOOT_ID) != boot_id
    assert int(host.machine.run("sh", "-c", "echo $$")) > 10_000
    box.run_job(shaped_job("bridge"))

    box.close()
    assert not leftovers(box.folder)
    assert Path("/proc/thread-self/ns/net").readlink() == outside


@pytest.mark.full
def test_a_client_that_is_cut_off_goes_down_and_comes_back(new_sandbox):
    box, job = new_sandbox(containers=True, heartbeat="2s"), shaped_job("docker_ports")
    (allocation,) = box.run_job(job)

    box.nomad.cut_off(box.host.nomad)
    box.nomad.wait_for(job, "lost")
    assert allocation["ID"] in box.host.tasks()

    box.nomad.reconnect(box.host.nomad)
    eventually(lambda: allocation["ID"] not in box.host.tasks())


def test_no_machine_outlives_a_killed_owner():
    needs_containers()
    script = (
        "from tests.support.sandbox.cluster import *; box = Sandbox(Layout(containers=True)); box.host.boot();"
        "box.host.machine.run('docker', 'run', '--detach', 'pause:sandbox');"
        "print(box.folder, *box.host.machine.pids(), flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        folder, *pids = owner.stdout.readline().decode().split()
        assert leftovers(Path(folder))
        owner.kill()
    eventually(lambda: not leftovers(Path(folder)) and not any(Path("/proc", pid).exists() for pid in pids))
