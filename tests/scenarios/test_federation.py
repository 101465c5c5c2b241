"""Two federated regions share a Consul, so `nomad.service.consul` names the servers of both.

A proxy that hands each request to either region's server stands for that name.
"""

import random
from types import SimpleNamespace

import pytest

from tests.scenarios.faults import portless_job
from tests.scenarios.watching import LIVE, Watcher, removals
from tests.support.cluster_scope import CLUSTER, QUICK, config, finished_allocation, fleet_env, more_passes
from tests.support.proxy import Proxy
from tests.support.wait import eventually

pytestmark = pytest.mark.full

SYNC = ("sync", "--json", "--grace", "0")
OTHER = ("keep", "other_cluster")
STARTS = 8


class EitherServer:
    """Not strictly in turn: then a pass might always put the same question to the same server."""

    def __init__(self, servers):
        self._servers, self._random = servers, random.Random(0)
        self.shared = servers[0].shared

    @property
    def api(self):
        return self._random.choice(self._servers).api


@pytest.fixture(scope="module")
def world(new_module_sandbox):
    box = new_module_sandbox(nomad_acls=False, separate_consul_server=True)
    east = box.add_region()
    east.server.wipe()
    east.server.config["region"] = "east"
    east.server.start()
    abroad = box.add_host(region=east, client_config={"region": "east"})
    serf = f"127.0.0.1:{box.nomad.server.config['ports']['serf']}"
    east.api.put("/v1/agent/join", address=serf)
    for region in box.regions:
        eventually(lambda region=region: region.api.get("/v1/regions") == ["east", "global"], "the regions to join")
    # A watcher that mixed the two regions' indexes would see one go back.
    finished_allocation(box)
    entries = {
        "global": box.entries(*box.run_job(portless_job())),
        "east": box.entries(*box.run_job(portless_job(), region=east)),
    }
    with Proxy(EitherServer([box.nomad.server, east.server])) as proxy:
        yield SimpleNamespace(box=box, hosts={"global": box.host, "east": abroad}, entries=entries, proxy=proxy)


@pytest.mark.parametrize("region", ["global", "east"])
def test_node_scope_finds_its_own_region_at_every_start(world, new_cli, region):
    for _ in range(STARTS):
        cli = new_cli(world.box, world.hosts[region], env={"NOMAD_ADDR": world.proxy.url})
        result = cli(*SYNC)
        assert (result.code, result.verdicts(world.entries[region]), result.json["breaker"]) == (0, {LIVE}, None)


def test_cluster_scope_speaks_only_for_the_configured_region(world, new_cli):
    cli = new_cli(world.box, env=fleet_env(world.box) | {"NOMAD_ADDR": world.proxy.url, "NOMAD_REGION": "east"})
    for _ in range(STARTS // 2):
        result = cli(*SYNC, *CLUSTER)
        assert (result.verdicts(world.entries["east"]), result.verdicts(world.entries["global"])) == ({LIVE}, {OTHER})
        assert (result.code, result.json["breaker"]) == (0, None)


def test_cluster_scope_with_no_configured_region_keeps_to_one_in_each_run(world, new_cli):
    # One state folder throughout: what a run remembers of one region must not count against the other.
    cli = new_cli(world.box, env=fleet_env(world.box) | {"NOMAD_ADDR": world.proxy.url})
    for _ in range(STARTS):
        result = cli(*SYNC, *CLUSTER)
        assert sorted(sorted(result.verdicts(entries)) for entries in world.entries.values()) == [[LIVE], [OTHER]]
        assert (result.code, result.json["breaker"]) == (0, None)


def test_a_cluster_daemon_keeps_to_one_region_with_no_breaker(world, new_cli):
    cli = new_cli(world.box, env=fleet_env(world.box) | {"NOMAD_ADDR": world.proxy.url})
    watcher = Watcher(cli, (*CLUSTER, *config(cli, QUICK)), grace=0)
    seen = set()
    for _ in range(STARTS):
        more_passes(watcher.daemon, 1)
        seen.add(tuple(frozenset(watcher.verdicts(entries)) for entries in world.entries.values()))
        assert watcher.daemon.metric("breaker_open") == 0
    assert [set(verdicts) for verdicts in seen] == [{frozenset([LIVE]), frozenset([OTHER])}]
    assert not removals(cli)


def test_as_a_fallback_address_it_neither_removes_nor_opens_the_breaker(world, new_cli):
    host, entries = world.hosts["global"], world.entries["global"]
    cli = new_cli(world.box, host, env={"NOMAD_ADDR": None})
    addresses = f'[nomad]\naddresses = ["{host.nomad.url}", "{world.proxy.url}"]'
    watcher = Watcher(cli, config(cli, addresses), grace=0)

    def keeps_them():
        watcher.wait_for(entries, LIVE)
        for _ in range(STARTS):
            more_passes(watcher.daemon, 1)
            assert (watcher.verdicts(entries), watcher.daemon.metric("breaker_open")) == ({LIVE}, 0)

    host.nomad.kill()
    try:
        more_passes(watcher.daemon)
        keeps_them()
    finally:
        host.nomad.start()
    keeps_them()
    assert not removals(cli)
