"""A host leaves one Nomad cluster for another on the same Consul, with the same address and the same node ID."""

import shutil

import pytest

from tests.support.certificates import make_tls
from tests.support.cluster_scope import CLUSTER, entry_id, fleet_env, put_in_catalog, wait_dead
from tests.support.proxy import Proxy, respond
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually

EVERYTHING = ("sync", *CLUSTER, "--json", "--grace", "0", "--prune-nodes", "1s", "--revoke-tokens")


def take_over(box, old, region, consul, **config):
    """Configures a client of that region on the old one's ports."""
    client = region.add_client(
        consul.name, consul, {"ports": old.config["ports"], **box.identity_config(region), **config}
    )
    box.give_nomad_tokens()
    return client


def wait_down(box, node_id):
    eventually(lambda: box.nomad.api.get(f"/v1/node/{node_id}")["Status"] == "down", "the node to be down")


def test_the_first_cluster_leaves_alone_what_the_second_runs_there(new_sandbox, new_cli):
    box = new_sandbox(heartbeat="2s", separate_consul_server=True, workload_identity=True)
    host, old, second, node_id = box.host, box.host.nomad, box.add_region(), box.host.nomad.node_id
    own = eventually(lambda: set(box.consul.catalog(host.name)), "the client's entry")
    token = box.identity().login(node_id=node_id).accessor
    env = fleet_env(box, "consul-prune-nodes", "consul-revoke-tokens")
    first_install, asleep, watching, never_saw_it = (new_cli(box, env=env) for _ in range(4))
    on_host = new_cli(box, env={"NOMAD_ADDR": box.nomad.server.url})
    for cli in (asleep, watching, never_saw_it):
        assert cli(*EVERYTHING).code == 0
    old.power_cut()
    new = take_over(box, old, second, host.consul)
    (new.data_dir / "client").mkdir(parents=True)
    shutil.copy(old.data_dir / "client" / "client-id", new.data_dir / "client")
    new.start()
    theirs = box.entries(*box.run_job(web_job(), region=second))
    wait_down(box, node_id)
    assert set(box.consul.catalog(host.name)) == own | theirs

    def leaves_it_alone(cli):
        result = cli(*EVERYTHING)
        assert set(box.consul.catalog(host.name)) == own | theirs
        assert result.verdicts(theirs) == {("keep", "other_cluster")} and not result.json["leftovers"]
        [held] = [found for found in result.json["tokens"] if found["id"] == token]
        assert held["verdict"] == "hold" and "may be another cluster's" in held["detail"]

    with Proxy(box.nomad.server) as servers:
        servers.on("^GET /v1/status/peers", respond(500, "no answer"))
        unread = never_saw_it(*EVERYTHING, env={"NOMAD_ADDR": servers.url})
    # It keeps its link, as the last line shows.
    assert unread.code == 1 and unread.verdicts(theirs) == {("hold", "nomad_unavailable")}

    assert on_host("sync", "--json", "--grace", "0").verdicts(theirs) == {("hold", "node_unlinked")}
    leaves_it_alone(watching)
    host.consul.kill()
    wait_dead(box, host)
    leaves_it_alone(first_install)
    box.nomad.purge_node(node_id)
    leaves_it_alone(asleep)
    new.power_cut()
    leaves_it_alone(watching)

    # To this one it is its own host, dead and purged.
    assert never_saw_it(*EVERYTHING).verdicts(theirs) == {("remove", "host_dead")}


@pytest.mark.full
def test_a_dead_host_is_cleaned_though_another_clusters_host_has_its_address(new_sandbox, new_cli):
    box = new_sandbox(heartbeat="2s", separate_consul_server=True)
    dead, node_id, web = box.host, box.host.nomad.node_id, web_job()
    stale = box.entries(*box.run_job(web))
    dead.power_cut()
    box.nomad.stop_job(web, purge=True)
    take_over(box, dead.nomad, box.add_region(), box.add_host("heir", nomad=False).consul).start()
    wait_dead(box, dead)
    wait_down(box, node_id)
    result = new_cli(box, env=fleet_env(box))("sync", *CLUSTER, "--json", "--grace", "0")
    assert result.verdicts(stale) == {("remove", "host_dead")}


@pytest.mark.full
def test_a_client_that_does_not_share_the_regions_tls_is_another_clusters(new_sandbox, new_cli, tmp_path):
    box = new_sandbox(heartbeat="2s", separate_consul_server=True)
    host, node_id, tls = box.host, box.host.nomad.node_id, make_tls(tmp_path)
    host.power_cut()
    files = {"ca_file": str(tls.ca_file), "cert_file": str(tls.cert_file), "key_file": str(tls.key_file)}
    new = take_over(box, host.nomad, box.add_region(), host.consul, tls={"http": True, **files})
    new.start(wait=False)
    eventually(lambda: "Nomad agent started" in new.log, "the new client")
    wait_dead(box, host)
    wait_down(box, node_id)
    theirs = put_in_catalog(box, host.name, entry_id())
    result = new_cli(box, env=fleet_env(box))("sync", *CLUSTER, "--json", "--grace", "0")
    assert result.verdicts([theirs]) == {("keep", "other_cluster")}
