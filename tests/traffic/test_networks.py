"""Faults between an advertised address and its task, on a host with Docker and CNI. Each ends with its cure."""

import json
import re
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.sandbox import docker
from tests.support.sandbox.jobs import INNER_PORT, SECOND, group, job, service, shaped_job, task
from tests.support.wait import eventually
from tests.traffic.reports import (
    NO_DEPLOYMENT,
    PATIENCE,
    check,
    planned,
    replace_allocation,
    reported,
    shown,
    steps,
    takes_traffic,
)

pytestmark = pytest.mark.full

OLD, NEW, STATIC = "10.88.0.5", "10.88.0.6", 8099


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    client = {"client": {"host_network": [{"dhcp": [{"cidr": "10.88.0.0/24"}]}]}}
    box = new_module_sandbox(start=False, containers=True, consul_acls=False, client_config=client)
    box.host.consul.config["ports"]["grpc"] = 8502
    box.host.nomad.config["client"]["alloc_dir"] = str(box.folder / "a")  # A sidecar's socket needs a short path.
    box.host.boot()
    box.host.machine.run("ip", "address", "add", f"{OLD}/24", "dev", "eth0")
    return box.start()


@pytest.fixture
def cli(box, new_cli):
    return new_cli(box, box.host)


@pytest.fixture
def run(box):
    jobs = []

    def run(job):
        job["TaskGroups"][0]["Update"] = NO_DEPLOYMENT
        jobs.append(job)
        return box.run_job(job)

    yield run
    for each in jobs:
        box.nomad.stop_job(each)
    eventually(lambda: not any(box.nomad.allocations(each, "running") for each in jobs), timeout=PATIENCE)


def as_root(cli, *args):
    argv, pipe = [cli.python, "-P", "-m", "reconciler", *args], subprocess.PIPE
    process = cli.machine.popen(argv, env=cli.environment(), stdout=pipe, text=True)
    return SimpleNamespace(json=json.loads(process.communicate(timeout=PATIENCE)[0]))


def test_an_address_that_the_host_has_lost(box, cli, run):
    networks = [{"DynamicPorts": [{"Label": "http", "HostNetwork": "dhcp"}]}]
    run(web := job("web", group(tasks=[task(services=[service("web")])], Networks=networks)))
    takes_traffic(cli, "web")
    daemon = cli.daemon("--interval", "2s", env={"CONSUL_RECONCILER_STATUS_PAGE": "true"})
    box.host.machine.run("ip", "address", "del", f"{OLD}/24", "dev", "eth0")
    box.host.machine.run("ip", "address", "add", f"{NEW}/24", "dev", "eth0")
    assert f"{OLD}, an address that this host no longer has" in planned(cli, {"web": "address_gone"})["web"]["detail"]
    shown(daemon, {"web": "address_gone"})

    box.host.nomad.restart()
    eventually(lambda: NEW in json.dumps(box.host.nomad.node()["NodeResources"]), "Nomad to find the new address")
    replace_allocation(box, web)
    takes_traffic(cli, "web")
    shown(daemon, {})


def test_a_saved_nat_rule_of_an_ended_allocation(box, cli, run):
    port = {"Label": "http", "Value": STATIC, "To": INNER_PORT}
    shop, machine = shaped_job("bridge", "shop"), box.host.machine
    inside = check("inside", AddressMode="alloc", PortLabel=str(INNER_PORT))
    shop["TaskGroups"][0] |= {
        "Networks": [{"Mode": "bridge", "ReservedPorts": [port]}],
        "Services": [service("shop", Checks=[inside])],
    }
    [old] = run(shop)
    takes_traffic(cli, "shop")
    saved = machine.run("iptables-save", "-t", "nat").splitlines()
    replace_allocation(box, shop)
    takes_traffic(cli, "shop")
    [chain] = {name for line in saved for name in re.findall(r"CNI-DN-\w+", line)}
    rules = [line.replace("-A CNI-HOSTPORT-DNAT", "-I CNI-HOSTPORT-DNAT") for line in saved if chain in line]
    (file := cli.folder / "rules").write_text("\n".join(["*nat", *rules, "COMMIT\n"]))
    machine.run("iptables-restore", "--noflush", str(file))
    before = machine.run("iptables", "-t", "nat", "-S")

    found = planned(cli, {"shop": "port_closed"})["shop"]["detail"]
    assert f":{STATIC} does not answer, although its task listens" in found and "as root" in found
    assert steps(cli, "shop")["checks"]["detail"] == "1 check passes"
    found = reported(as_root(cli, "plan", "--json"))["shop"]
    assert found["reason"] == "stale_nat_rule" and old["ID"] in found["detail"]
    assert machine.run("iptables", "-t", "nat", "-S") == before

    machine.run(*re.search("`(iptables .*?)`", found["detail"])[1].split())
    takes_traffic(cli, "shop")
    assert not reported(as_root(cli, "plan", "--json"))


def test_udp_in_a_bridge_is_no_fault_whether_or_not_its_sockets_can_be_seen(box, cli, new_cli, run):
    networks = [{"Mode": "bridge", "DynamicPorts": [{"Label": "dns", "To": 5353}]}]
    listen = "import socket, time; s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('', 5353)); time.sleep(600)"
    server = task(command=[cli.python, "-I", "-S", "-c", listen])
    run(job("names", group(tasks=[server], services=[service("names", "dns")], Networks=networks)))
    takes_traffic(cli, "names")
    assert "UDP socket" in steps(cli, "names")["network"]["detail"]
    assert steps(new_cli(box, box.host, hidepid=True), "names")["network"]["state"] == "not checked"


def test_a_sidecar_that_does_not_listen(box, cli, run):
    """Envoy cannot be had here. A busybox stands in for it, as the task that Nomad runs for the sidecar."""
    (programs := box.folder / "programs").mkdir()
    (programs / "consul").symlink_to(box.consul.binary)  # Nomad has it write Envoy's configuration.
    box.host.machine.run("mount", "-t", "overlay", "-o", f"lowerdir={programs}:/usr/sbin", "overlay", "/usr/sbin")

    def mesh(script):
        shaped = shaped_job("bridge", "mesh")
        app = shaped["TaskGroups"][0]
        proxy = task("connect-proxy-mesh", command=[docker.BUSYBOX, "sh", "-c", script], Kind="connect-proxy:mesh")
        app["Tasks"].append(proxy | {"Lifecycle": {"Hook": "prestart", "Sidecar": True}})
        app["Services"] = [service("mesh", str(INNER_PORT), Connect={"SidecarService": {}})]
        return shaped

    stuck = mesh("exec sleep 600")
    box.nomad.run(stuck)
    found = planned(cli, {"mesh": "sidecar_down"})["mesh"]["detail"]
    assert "its sidecar mesh-sidecar-proxy" in found and "Connect Sidecar Listening" in found
    assert steps(cli, "mesh")["sidecar"]["state"] == "fails"

    box.nomad.submit(listens := mesh(f"exec {docker.BUSYBOX} httpd -f -p $NOMAD_PORT_connect_proxy_mesh"))
    takes_traffic(cli, "mesh")
    planned(cli, {})
    box.nomad.stop_job(listens)
    eventually(lambda: not box.nomad.allocations(listens, "running"), timeout=PATIENCE)


def restarting(shaped, delay):
    shaped["TaskGroups"][0]["RestartPolicy"] = {
        "Attempts": 5,
        "Delay": delay * SECOND,
        "Interval": 1800 * SECOND,
        "Mode": "fail",
    }
    return shaped


def test_a_bridge_that_is_lost_when_docker_restarts(box, cli, run):
    machine, bridged = box.host.machine, restarting(shaped_job("bridge", "bridged"), 5)
    run(bridged)
    takes_traffic(cli, "bridged")
    machine.restart_docker()
    lost = planned(cli, dict.fromkeys(["bridged", "bridged-group"], "network_lost"))["bridged"]
    assert "only 'lo'" in lost["detail"] and "nomad alloc stop" in lost["detail"]

    replace_allocation(box, bridged)
    takes_traffic(cli, "bridged")
    planned(cli, {})


def test_after_a_power_cut_a_service_with_no_check_is_offered_with_no_task(box, cli, run):
    def plain(**check):
        shaped = restarting(shaped_job("docker_ports", "plain"), 25)
        shaped["TaskGroups"][0] |= {"Services": [service("plain", **check)], "Update": NO_DEPLOYMENT}
        shaped["TaskGroups"][0]["Tasks"][0]["Services"] = []
        return shaped

    run(plain())
    box.host.power_cut()
    box.host.start()
    offered = planned(cli, {"plain": "offered_without_task"})["plain"]["detail"]
    assert "task server is restarting" in offered and "add a check" in offered

    box.nomad.submit(plain(check="tcp"))
    eventually(lambda: box.consul.api.get("/v1/health/checks/plain"), "the check to be registered", timeout=PATIENCE)
    assert steps(cli, "plain")["task"]["reason"] in {"task_restarting", None}
    takes_traffic(cli, "plain")
    planned(cli, {})
