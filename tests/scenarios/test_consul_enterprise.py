"""Network segments, and a token of another namespace.

Consul Enterprise cannot run here. The agents are real; a proxy stands in for the segments and the namespaces, with the
answers that Consul's open source and its manual describe.
"""

import pytest

from tests.support.cluster_scope import CLUSTER, entry_id, finished_allocation, fleet_env
from tests.support.ghosts import make_nomad_ghost
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.wait import eventually

PAUSED = "/v1/kv/consul-reconciler/paused"
OWN_TOKEN = "^GET /v1/acl/token/self"


@pytest.fixture
def enterprise(cluster):
    with Proxy(cluster.host.consul) as proxy:
        proxy.on("/v1/agent/self", rewrite(lambda me: me | {"Config": me["Config"] | {"Version": "1.21.3+ent"}}))
        yield proxy


@pytest.fixture
def stale(cluster):
    entry = make_nomad_ghost(cluster, entry_id(finished_allocation(cluster)), "web")
    yield entry
    cluster.consul.api.delete(PAUSED)
    cluster.consul.api.put("/v1/catalog/deregister", {"Node": cluster.host.name, "ServiceID": entry})


def test_nothing_goes_unless_the_token_is_known_to_read_the_default_namespaces_pause_key(
    cluster, cli, enterprise, stale
):
    cli.env["CONSUL_HTTP_ADDR"] = enterprise.url
    cluster.consul.api.put(PAUSED, b"")
    # A request that names no namespace gets the token's, which has no such key.
    enterprise.on(PAUSED, respond(404, "", {"X-Consul-Index": "7"}))

    def refused(cause, *argv):
        result = cli(*argv)
        assert stale in cluster.consul.catalog(cluster.host.name)
        assert result.code == 1 and cause in result.stderr, result

    enterprise.on(OWN_TOKEN, rewrite(lambda token: token | {"Namespace": "team"}))
    for argv in (["sync"], ["sync", *CLUSTER], ["remove", "--force", stale]):
        refused("token is of the namespace 'team'", *argv)
    enterprise.on(OWN_TOKEN, rewrite(lambda token: token | {"Namespace": "default", "Partition": "east"}))
    refused("token is of the partition 'east'", "sync")
    enterprise.on(OWN_TOKEN, respond(403, "Permission denied"))
    refused("/v1/acl/token/self", "sync")
    enterprise.on(OWN_TOKEN, respond(500, "No cluster leader"))
    refused("No cluster leader", "sync")

    enterprise.on(OWN_TOKEN, rewrite(lambda token: token | {"Namespace": "default", "Partition": "default"}))
    assert cli("sync").code == 0 and stale not in cluster.consul.catalog(cluster.host.name)


@pytest.mark.full
@pytest.mark.parametrize("answer", [respond(401, "ACL support disabled"), respond(403, "ACL not found")])
def test_with_no_token_the_namespace_is_the_default_one(new_sandbox, new_cli, answer):
    box = new_sandbox(consul_acls=False)
    with Proxy(box.host.consul) as proxy:
        proxy.on("/v1/agent/self", rewrite(lambda me: me | {"Config": me["Config"] | {"Version": "1.21.3+ent"}}))
        proxy.on(OWN_TOKEN, answer)
        assert new_cli(box)("sync", env={"CONSUL_HTTP_ADDR": proxy.url}).code == 0 and proxy.count(OWN_TOKEN)


def as_segments(proxy, *, asked, in_alpha):
    """`asked` is the segment of the client agent that answers, or None for a server. Servers are in every segment."""

    def tagged(member, segment):
        listeners = {"sl_alpha": "127.0.0.1:8303"} if member["Tags"]["role"] == "consul" and not segment else {}
        return member | {"Tags": member["Tags"] | {"segment": segment} | listeners}

    def pool(members, segment):
        inside = (m for m in members if m["Tags"]["role"] == "consul" or (m["Name"] in in_alpha) == bool(segment))
        return [tagged(member, segment) for member in inside]

    def every_pool(members):
        return [tagged(member, "alpha" if member["Name"] in in_alpha else "") for member in members]

    unnamed = respond(500, 'segment "" not found') if asked else rewrite(lambda members: pool(members, ""))
    proxy.on("^GET /v1/agent/members", unnamed)
    named = every_pool if asked is None else lambda members: pool(members, asked)
    proxy.on("^GET /v1/agent/members.*segment=_all", rewrite(named))


@pytest.mark.full
def test_a_host_in_another_segment_is_not_taken_for_dead(new_sandbox, new_cli):
    """Its Nomad client is down, and its agent lives. Only the member list says so, since it has no `serfHealth`."""
    box = new_sandbox(hosts=2, heartbeat="2s", separate_consul_server=True)
    host, other = box.hosts
    node_id, cli = host.nomad.node_id, new_cli(box, env=fleet_env(box))
    host.nomad.kill()
    eventually(lambda: box.nomad.api.get(f"/v1/node/{node_id}")["Status"] == "down", "the node to be down")
    [client_entry] = box.consul.catalog(host.name)

    with Proxy(box.consul.server) as proxy:
        proxy.on(f"^GET /v1/health/node/{host.name}", respond(200, []))

        def judged(**segments):
            as_segments(proxy, **segments)
            result = cli("plan", *CLUSTER, "--json", "--grace", "0", env={"CONSUL_HTTP_ADDR": proxy.url})
            return result.verdicts([client_entry]), "only one network segment" in "".join(result.json["warnings"])

        alive, warned = judged(asked=None, in_alpha={host.name})
        assert not warned and not any(verdict == "remove" for verdict, _ in alive)
        assert judged(asked="", in_alpha={host.name}) == (alive, True)
        assert judged(asked="alpha", in_alpha={other.name}) == (alive, True)

        # What a list without the host leads to, if nothing says that it is short.
        proxy.on("^GET /v1/agent/members", rewrite(lambda members: [m for m in members if m["Name"] != host.name]))
        result = cli("plan", *CLUSTER, "--json", "--grace", "0", env={"CONSUL_HTTP_ADDR": proxy.url})
        assert result.verdicts([client_entry]) == {("remove", "host_dead")}
