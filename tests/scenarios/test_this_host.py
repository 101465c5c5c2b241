"""Which agents are this host's. Every host has its own address and the same ports, as in a real fleet."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.scenarios.watching import removals
from tests.support.cli import Result
from tests.support.cluster_scope import wait_dead
from tests.support.needs import needs_containers
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import shaped_job
from tests.support.systemd_agents import NODE_WRITE
from tests.support.wait import eventually

SAME_PORTS = {
    "consul_config": {"ports": {"http": 8500, "serf_lan": 8301}},
    "client_config": {"ports": {"http": 4646}},
}
FORWARDED = 18500
SETUPS_ADDRESSES = """
import asyncio, os, pathlib
from reconciler.clients.agents import connect
from reconciler.config.loading import load_settings
from reconciler.install.setup.addresses import client_and_servers, require_local_agent

async def main():
    async with connect(load_settings(pathlib.Path(os.devnull), {}, os.environ)) as agents:
        await require_local_agent(agents.consul)
        print((await client_and_servers(agents.consul, agents.nomad))[0].url)

asyncio.run(main())
"""
JOB_FILE = """
job "edge" {
  group "g" {
    service {
      name = "edge"
    }
    task "t" {
      driver = "command"
      config {
        running = ["true"]
      }
    }
  }
}
"""


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    needs_containers()
    return new_module_sandbox(containers=True, hosts=2, **SAME_PORTS)


@pytest.fixture(scope="module")
def served(box):
    """The entries of a task that serves on the second host."""
    return box.entries(*box.run_job(shaped_job("raw_exec", host="host2")))


def going_down(host):
    """The variable with which a hook learns from its unit that the host is stopping. No systemd runs here."""
    host.machine.run("sh", "-c", "echo stopping >/run/consul-reconciler.test")
    return {"INVOCATION_ID": "test"}


def may_drain(box):
    return {"NOMAD_TOKEN": box.nomad.create_token(NODE_WRITE).secret}


def setups_addresses(cli, env):
    """Only that step of `setup`, which as a whole needs an installed program. It prints Nomad's first address."""
    argv = [sys.executable, "-P", "-c", SETUPS_ADDRESSES]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = cli.machine.popen(argv, env=cli.environment(env), text=True, **pipes)
    stdout, stderr = process.communicate(timeout=120)
    return Result(process.returncode, stdout, stderr, 0)


@contextmanager
def second_hosts_agent(box, reached):
    """CONSUL_HTTP_ADDR for the first host, whose own agent runs too."""
    here, other = box.hosts[:2]
    with Proxy(other.consul) as tunnel:
        tunnel.listen_inside(here.machine, FORWARDED)
        yield {"CONSUL_HTTP_ADDR": other.consul.url if reached == "directly" else f"http://127.0.0.1:{FORWARDED}"}


each_way = pytest.mark.parametrize("reached", ["directly", "through a forwarded port"])


@each_way
def test_drain_with_another_hosts_consul_agent_drains_no_host(box, new_cli, served, reached):
    with second_hosts_agent(box, reached) as env:
        result = new_cli(box, box.host)("drain", "--drain-deadline", "1s", env=env | may_drain(box))
    assert {host.nomad.node()["SchedulingEligibility"] for host in box.hosts[:2]} == {"eligible"}
    assert result.code == 1 and "no ready Nomad client runs on this host" in result.stderr


@each_way
def test_a_host_that_goes_down_leaves_another_hosts_entries(box, new_cli, served, reached):
    with second_hosts_agent(box, reached) as env:
        result = new_cli(box, box.host)("shutdown", "--json", env=env | going_down(box.host))
    assert served <= box.hosts[1].consul.services().keys() & box.consul.catalog("host2").keys()
    assert result.verdicts(served) == {("keep", "allocation_live")}
    assert "is not on this host" in " ".join(result.json["warnings"])


@each_way
def test_setup_refuses_another_hosts_consul_agent_in_node_scope(box, new_cli, reached):
    with second_hosts_agent(box, reached) as env:
        result = setups_addresses(new_cli(box, box.host), env)
    assert result.code == 1 and "node scope needs this host's Consul agent" in result.stderr


def test_a_worker_that_uses_another_hosts_consul_agent_is_not_that_hosts_client(box, new_cli):
    agent_only = box.add_host("agent-only", nomad=False)
    worker = box.add_host("worker", client_config={"consul": {"address": f"{agent_only.address}:8500"}})
    eventually(agent_only.consul.services, "the worker's client to register itself")
    env = may_drain(box) | {"CONSUL_HTTP_ADDR": agent_only.consul.url, "NOMAD_ADDR": box.nomad.server.url}

    # Whatever listens on Nomad's port there is not the worker's client.
    with Proxy(box.nomad.server) as other_program:
        other_program.listen_inside(agent_only.machine, 4646)
        assert "no ready Nomad client runs" in new_cli(box, agent_only)("drain", "--dry-run", env=env).stderr
    assert worker.nomad.node_id in new_cli(box, worker)("drain", "--dry-run", env=env).stderr


def test_a_host_behind_nat_whose_client_advertises_a_name_is_recognised(box, new_cli):
    public = "10.78.0.1"
    host = box.add_host(
        "nat",
        consul_config={"advertise_addr": public, "bind_addr": "0.0.0.0"},
        client_config={"advertise": {"http": "nat.invalid:4646"}},
        start=False,
    )
    host.boot()
    chain = "chain in { type nat hook prerouting priority -150; ip daddr %s dnat to %s; }"
    host.machine.run("nft", f"table ip public {{ {chain % (public, host.address)}; }}")
    route = ("ip", "route", "add", public, "via", host.address)
    subprocess.run(route, check=True)  # This thread is in the sandbox's network.
    for other in box.hosts[:-1]:
        other.machine.run(*route)
    box.give_nomad_tokens()
    host.start()
    entries, cli = box.entries(*box.run_job(shaped_job("raw_exec", host="nat"))), new_cli(box, host)

    for flags in ((), ("--no-consul",)):
        drain = cli("drain", "--dry-run", *flags, env=may_drain(box) | {"NOMAD_ADDR": box.nomad.server.url})
        assert drain.code == 0 and host.nomad.node_id in drain.stderr
    setup = setups_addresses(cli, {})
    assert setup.stdout.strip() == host.nomad.local_url, setup.stderr
    assert cli("shutdown", "--json", env=going_down(host)).verdicts(entries) == {("remove", "host_stopping")}


@pytest.mark.full
def test_a_clone_with_the_same_node_name_and_id_leaves_the_originals_entries_and_names_the_clash(box, new_cli):
    original = box.add_host("original")
    entries = box.entries(*box.run_job(shaped_job("raw_exec", host="original")))
    on_original = new_cli(box, original)
    assert on_original("sync").code == 0
    identity = {"node_name": "original", "node_id": original.consul.api.get("/v1/agent/self")["Config"]["NodeID"]}
    clone = box.add_host("clone", nomad=False, consul_config=identity, start=False)
    clone.boot()
    cli = new_cli(box, clone, state_dir=on_original.state_dir)  # As on a copy of its disk.
    (jobs := cli.folder / "jobs").mkdir()
    (jobs / "edge.hcl").write_text(JOB_FILE)
    assert cli("validate", jobs).code == 0

    def refused(*command, env=None):
        result = cli(*command, env=env)
        assert entries <= box.consul.catalog("original").keys()
        assert not clone.consul.services()
        assert result.code == 1 and "node name original" in result.stdout + result.stderr, result

    with cli.popen("startup", "--deadline", "30s", stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as hook:
        clone.consul.start(wait=False)
        output = hook.communicate()[0]
    assert entries <= box.consul.catalog("original").keys()
    assert hook.returncode == 1 and "node name original" in output

    # The catalog has whichever address was written last, and so cannot tell the two apart.
    for address in (clone.address, original.address):
        node = {"Node": "original", "ID": identity["node_id"], "Address": address}
        box.consul.api.put("/v1/catalog/register", node)
        refused("shutdown", env=going_down(clone))
        refused("shutdown", "--force")
    box.consul.api.put("/v1/catalog/register", node | {"Address": clone.address})
    refused("sync", "--grace", "0", "--jobs", jobs)
    refused("remove", min(entries), "--yes", "--force")
    assert not removals(cli)

    clone.power_cut()
    box.consul.api.put("/v1/catalog/register", node)  # As Consul's leader does within a minute.
    assert on_original("sync").code == 0


@pytest.mark.full
def test_a_host_that_boots_with_another_address_clears_its_last_boots_entries(box, new_cli):
    host = box.add_host("moved")
    entries, cli = box.entries(*box.run_job(shaped_job("raw_exec", host="moved"))), new_cli(box, host)
    assert cli("sync").code == 0
    host.power_cut()
    wait_dead(box, host)
    host.machine.address = host.consul.address = box.network.new_address()
    host.consul.config |= dict.fromkeys(("bind_addr", "advertise_addr"), host.address)
    host.boot()

    with cli.popen("startup", "--deadline", "60s", stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as hook:
        host.consul.start(wait=False)
        output = hook.communicate()[0]
    assert hook.returncode == 0, output
    assert not entries & (host.consul.services().keys() | box.consul.catalog("moved").keys())
